"""Decide a job's blocks and scalings: as the ledger has them, or afresh."""

import functools
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, Triple, format_shape, triple
from volnet.inference.images.gate import is_repaired, scale_input
from volnet.inference.images.scaling import Scaling
from volnet.inference.images.statistics import seconds_to_measure
from volnet.inference.layout import Layout, hull, regrid
from volnet.inference.memory import check_tensors, default_memory, plan_memory
from volnet.inference.plan import Plan, best_plan, given_plan
from volnet.inference.predict import Predictor
from volnet.inference.results import Result
from volnet.inference.sources import Sources
from volnet.inference.unpadded import unpadded
from volnet.jobs.job import Job
from volnet.jobs.tiling import Tiling
from volnet.machine import format_bytes
from volnet.network.model import Model
from volnet.spec.graph import Graph
from volnet.volumes import Volume
from volnet.volumes.cutting import piece_shape

# In a larger region, finding the mask's bounds costs more than skipping its empty blocks one by one.
_LARGEST_SEARCHED = 1 << 32
_FIXED_BLOCK = (128, 256, 256)

log = logging.getLogger(__name__)


def prepare(sources: Sources, results: Sequence[Result], job: Job) -> Predictor:
    """A predictor that computes each block exactly as any other run of this job would."""
    model, options, outputs = sources.model, sources.options, [result.node for result in results]
    layout = replace(sources.layout, graph=unpadded(model.spec.graph))
    network = replace(model, spec=replace(model.spec, graph=layout.graph)).network(options.runtime)
    needs = functools.partial(plan_memory, network, layout, outputs)
    limit = job.memory_limit(options.memory)
    default = default_memory(network, job.cluster, options.runtime.device)
    memory = min(job.memory(options.memory, default), limit)

    def new_plan() -> Plan:
        if layout.graph.block_dependent:
            return _fixed_plan(model, layout, options.block)
        tiled = replace(layout, grain=_grain(layout.graph, outputs, job))
        # Voxels that no block writes stay 0, which in a boundary map is an object.
        if sources.mask and not any(each.nothing.any() for each in results):
            tiled = _within_mask(tiled, sources.mask)
        if options.block:
            return given_plan(tiled, options.block)
        return best_plan(tiled, memory, needs, job.workers)

    def decide() -> dict[str, Any]:
        plan, scalings = new_plan(), {}
        if (needed := needs(plan)) > limit:
            raise InputError(
                f"A block of {format_shape(plan.tiling.block)} needs {format_bytes(needed)} of memory, and "
                f"there is {format_bytes(limit)}. Give a smaller --block, or more --memory."
            )
        check_tensors(network, plan)
        corners = [Box.of(plan.tiling.block, plan.tiling[index].start) for index in (0, len(plan.tiling) - 1)]
        for node, volume in sources.volumes.items():
            measured = options.normalize == "model" and model.normalization[node].measured
            if not job.dry_run:
                read = hull(layout.context(block, plan.patch)[node] for block in corners)
                read = read.relative_to(layout.volumes[node])
                scalings[node] = scale_input(sources, node, read, job.progress)
            elif measured or is_repaired(model, node, volume, options):
                job.seconds_to_plan += seconds_to_measure(volume)
        return {"blocks": plan.to_json(), "scalings": scalings}

    stored = job.plan(decide)
    plan = Plan.from_json(stored["blocks"])
    if not job.planned_here and needs(plan) > memory and not options.block:
        log.warning(
            f"The unfinished output keeps its blocks, which need {format_bytes(needs(plan))}. "
            f"To start again with smaller ones, delete {job.pending[0].folder}."
        )
    if not job.dry_run:
        _log_plan(layout, plan, needs(plan))
    planned = replace(layout, region=layout.region.intersect(plan.tiling.box))
    scalings = {node: Scaling.from_json(each) for node, each in stored["scalings"].items()}
    return Predictor(network, planned, sources.volumes, scalings, outputs, plan)


def _fixed_plan(model: Model, layout: Layout, block: Triple | None) -> Plan:
    """For a net that sees its whole block: blocks that follow neither the memory nor the workers."""
    if not model.images:
        return given_plan(layout, block or _FIXED_BLOCK)
    # Its norms then see about as much as in training, and a region gets the whole volume's blocks.
    whole = replace(layout, region=layout.whole(layout.graph.outputs[0]))
    plan = given_plan(whole, block or model.spec.train.patch or _FIXED_BLOCK)
    before = np.mod(layout.region.relative_to(plan.tiling.box).start, plan.tiling.block)
    return replace(plan, tiling=replace(plan.tiling, box=layout.region.grow(before, 0)))


def _grain(graph: Graph, outputs: Sequence[str], job: Job) -> Triple | None:
    """Blocks keep to the outputs' files where several processes write them, or where those are large."""
    if not (job.parallel or any(output.options.zarr_shards for output in job.pending)):
        return None
    grain, scale = (1, 1, 1), graph.patches.scale
    for node, output in zip(outputs, job.pending, strict=True):
        axes = zip(output.chunks, scale(node), scale(graph.outputs[0]), strict=True)
        grain = triple(map(math.lcm, grain, ((size * own / first).numerator for size, own, first in axes)))
    return None if grain == (1, 1, 1) else grain


def _within_mask(layout: Layout, mask: Volume) -> Layout:
    """The layout, with its region drawn in to the mask, so that no block is planned around emptiness."""
    graph, region, found = layout.graph, layout.region, []
    if region.size > _LARGEST_SEARCHED:
        return layout
    for piece in Tiling(region, piece_shape(region.shape, 4, (1, 1, 1))):
        for node in graph.outputs:
            box = graph.patches.on_grid(piece, node)
            if (inside := layout.read_mask(mask, node, box)).any():
                hits = [np.flatnonzero(inside.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
                marked = Box(triple(at[0] for at in hits), triple(at[-1] + 1 for at in hits))
                found.append(regrid(graph, marked.shift(box.start), node, graph.outputs[0]))
    if not found:
        log.warning(f"The mask {mask.name} is 0 throughout the region, so the output is too.")
    bounds = hull(found).intersect(region) if found else Box.of((1, 1, 1), region.start)
    within, grain = bounds.relative_to(region), layout.grain or (1, 1, 1)
    bounds = bounds.grow(np.mod(within.start, grain), np.mod(np.negative(within.stop), grain))
    return replace(layout, region=bounds.intersect(region))


def _log_plan(layout: Layout, plan: Plan, needed: int) -> None:
    count, turns = len(plan.tiling), len(layout.turns)
    block = format_shape(map(min, plan.tiling.block, layout.region.shape))
    averaged = f", each averaged over {turns} flips and transposes" if turns > 1 else ""
    log.info(f"{count} block{'s' * (count > 1)} of {block}, in about {format_bytes(needed)}{averaged}.")
    for node, size in layout.graph.patches.input_sizes(plan.patch).items():
        log.debug('Each pass reads %s of "%s".', format_shape(size), node)
