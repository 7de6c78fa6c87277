"""Decide a job's blocks and scalings: as the ledger has them, or afresh."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, Triple, format_shape, triple
from volnet.inference.costs import check_tensors, default_memory, plan_memory
from volnet.inference.images.gate import is_repaired, scale_input
from volnet.inference.images.scaling import Scaling
from volnet.inference.images.statistics import seconds_to_measure
from volnet.inference.layout import Layout, hull
from volnet.inference.options import PredictionOptions
from volnet.inference.plan import UNSHARED, Plan, Sharing, best_plan, given_plan
from volnet.inference.predictor import Predictor
from volnet.inference.results import Result
from volnet.inference.sources import Sources
from volnet.inference.unpadded import unpadded
from volnet.jobs.job import Job
from volnet.machine import format_bytes
from volnet.network.model import Model
from volnet.progress import Progress

# In a larger region, finding the mask's bounds costs more than skipping its empty blocks one by one.
_LARGEST_SEARCHED = 1 << 32
_FIXED_BLOCK = (128, 256, 256)

log = logging.getLogger(__name__)


def prepare(
    model: Model, sources: Sources, results: Sequence[Result], options: PredictionOptions, job: Job
) -> Predictor:
    """A predictor that computes each block exactly as any other run of this job would."""
    graph, outputs = unpadded(model.spec.graph), [result.node for result in results]
    network = replace(model, spec=replace(model.spec, graph=graph)).network(options.runtime)
    sources = replace(sources, layout=replace(sources.layout, graph=graph))
    needs = functools.partial(plan_memory, network, sources.layout, outputs)
    limit = job.memory_limit(options.memory)
    default = default_memory(network, job.cluster, options.runtime.device)
    memory = min(job.memory(options.memory, default), limit)

    def decide() -> dict[str, Any]:
        sharing = _sharing(sources.layout, results, job)
        if graph.block_dependent:
            plan = _checked(_fixed_plan(model, sources.layout, options.block), needs, limit)
        else:
            # Voxels that no block writes stay 0, which in a boundary map is an object.
            whole = any(each.nothing.any() for each in results)
            layout = sources.layout if whole else _within_mask(sources, sharing)
            if options.block:
                plan = _checked(given_plan(layout, options.block, sharing), needs, limit)
            else:
                plan = best_plan(layout, memory, needs, sharing)
        check_tensors(network, plan)
        scalings = {}
        for node, volume in sources.volumes.items():
            measured = options.normalize == "model" and model.normalization[node].measured
            if not job.dry_run:
                scalings[node] = _scaling(model, options, sources, node, plan, job.progress)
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
        _log_plan(sources.layout, plan, needs(plan))
    layout = replace(sources.layout, region=sources.layout.region.intersect(plan.tiling.box))
    scalings = {node: Scaling.from_json(each) for node, each in stored["scalings"].items()}
    return Predictor(network, layout, sources.volumes, scalings, outputs, plan)


def _fixed_plan(model: Model, layout: Layout, block: Triple | None) -> Plan:
    """For a net that sees its whole block: blocks that follow neither the memory nor the workers."""
    if not model.images:
        return given_plan(layout, block or _FIXED_BLOCK)
    # Its norms then see about as much as in training, and a region gets the whole volume's blocks.
    whole = replace(layout, region=layout.whole(layout.graph.outputs[0]))
    plan = given_plan(whole, block or model.spec.train.patch or _FIXED_BLOCK)
    before = np.mod(layout.region.relative_to(plan.tiling.box).start, plan.tiling.block)
    return replace(plan, tiling=replace(plan.tiling, box=layout.region.grow(before, 0)))


def _sharing(layout: Layout, results: Sequence[Result], job: Job) -> Sharing:
    """Blocks keep to the outputs' files where several processes write them, or where those are large."""
    if not (job.parallel or any(output.options.zarr_shards for output in job.pending)):
        return UNSHARED
    graph, grain = layout.graph, (1, 1, 1)
    for result, output in zip(results, job.pending, strict=True):
        scales = zip(graph.patches.scale(result.node), graph.patches.scale(graph.outputs[0]), strict=True)
        spans = [
            (size * own / first).numerator for size, (own, first) in zip(output.chunks, scales, strict=True)
        ]
        grain = triple(map(math.lcm, grain, spans))
    return Sharing(job.workers, None if grain == (1, 1, 1) else grain)


def _within_mask(sources: Sources, sharing: Sharing) -> Layout:
    """The layout, with its region drawn in to the mask, so that no block is planned around emptiness."""
    layout = sources.layout
    if sources.mask is None or layout.region.size > _LARGEST_SEARCHED:
        return layout
    if (bounds := sources.mask.bounds()) is None:
        log.warning(f"The mask {sources.mask.volume.name} is 0 throughout the region, so the output is too.")
    bounds = bounds or Box.of((1, 1, 1), layout.region.start)
    inside, grain = bounds.relative_to(layout.region), sharing.grain or (1, 1, 1)
    bounds = bounds.grow(np.mod(inside.start, grain), np.mod(np.negative(inside.stop), grain))
    return replace(layout, region=bounds.intersect(layout.region))


def _checked(plan: Plan, needs: Callable[[Plan], int], limit: int) -> Plan:
    if (needed := needs(plan)) > limit:
        raise InputError(
            f"A block of {format_shape(plan.tiling.block)} needs {format_bytes(needed)} of memory, and "
            f"there is {format_bytes(limit)}. Give a smaller --block, or more --memory."
        )
    return plan


def _scaling(
    model: Model, options: PredictionOptions, sources: Sources, node: str, plan: Plan, progress: Progress
) -> Scaling:
    layout, tiling = sources.layout, plan.tiling
    corners = [Box.of(tiling.block, tiling[index].start) for index in (0, len(tiling) - 1)]
    needed = hull(placed[node] for block in corners for _, placed in layout.passes(block, plan.patch))
    mask = sources.mask.of_input(node) if sources.mask else None
    needed = needed.relative_to(layout.volumes[node])
    return scale_input(model, node, sources.volumes[node], options, mask, needed, progress)


def _log_plan(layout: Layout, plan: Plan, needed: int) -> None:
    count, turns = len(plan.tiling), len(layout.turns)
    block = format_shape(map(min, plan.tiling.block, layout.region.shape))
    averaged = f", each averaged over {turns} flips and transposes" if turns > 1 else ""
    log.info(f"{count} block{'s' * (count > 1)} of {block}, in about {format_bytes(needed)}{averaged}.")
    sizes = layout.graph.patches.input_sizes(plan.patch)
    log.debug(
        "Each pass reads %s.", ", ".join(f'{format_shape(size)} of "{node}"' for node, size in sizes.items())
    )
