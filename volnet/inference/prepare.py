"""Decide a job's blocks and scalings: as the ledger has them, or afresh."""

import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from volnet.affinities.layouts import OBJECTS
from volnet.errors import InputError
from volnet.geometry import Box, Triple, format_shape, triple
from volnet.inference.empty import is_noise
from volnet.inference.images.gate import scale_input
from volnet.inference.images.repairable import is_repaired
from volnet.inference.images.scaling import Scaling
from volnet.inference.images.statistics import seconds_to_measure
from volnet.inference.layout import Layout, hull, regrid
from volnet.inference.loaded import LoadedModel
from volnet.inference.memory import check_tensors, default_memory, plan_memory
from volnet.inference.plan import Plan, best_plan, given_plan
from volnet.inference.predict import Predictor
from volnet.inference.results import Result
from volnet.inference.sources import Sources
from volnet.inference.stated_patch import PatchLayout
from volnet.jobs.cluster import PLAN
from volnet.jobs.job import Job
from volnet.jobs.sharing import deferred, parts_of, together
from volnet.jobs.stages import Stage
from volnet.jobs.tiling import Tiling
from volnet.jobs.volume_output import VolumeOutput
from volnet.machine import format_bytes
from volnet.network.model import Model
from volnet.progress import Progress
from volnet.spec.graph import Graph
from volnet.volumes import Volume
from volnet.volumes.cutting import piece_shape

# In a larger region, finding the mask's bounds costs more than skipping its empty blocks one by one.
_LARGEST_SEARCHED = 1 << 32
_FIXED_BLOCK = (128, 256, 256)

log = logging.getLogger(__name__)


class Planner:
    """Plans the `results` of a job, and makes a predictor that computes as any other run of it would."""

    def __init__(self, loaded: LoadedModel, sources: Sources, results: Sequence[Result], job: Job) -> None:
        self.loaded, self.sources, self.results, self.job = loaded, sources, results, job
        self.options, self.outputs = sources.options, [result.node for result in results]
        runtime = self.options.runtime
        if job.cluster.scheduler and not job.is_worker and not torch.cuda.is_available():
            runtime = replace(runtime, device="cpu")  # this process only plans, and may lack the workers' GPU
        self.network = loaded.network(runtime)
        self.layout = PatchLayout.of(replace(sources.layout, graph=self.network.graph))
        self.limit = job.memory_limit(self.options.memory)
        default = default_memory(self.network, job.cluster, runtime.device)
        self.memory = min(job.memory(self.options.memory, default), self.limit)

    def needs(self, plan: Plan) -> int:
        return self.loaded.once(
            ("needs", self.layout.turns, self.outputs, plan),
            lambda: plan_memory(self.network, self.layout, self.outputs, plan),
        )

    def blocks(self, grain: Triple | None = None, workers: int = 1) -> Plan:
        """A new plan, or a refusal if it does not fit."""
        plan = self._blocks(replace(self.layout, grain=grain), workers)
        if (needed := self.needs(plan)) > self.limit:
            smaller = "" if self.layout.graph.patch else "a smaller --block, or "
            raise InputError(
                f"A block of {format_shape(plan.tiling.block)} needs {format_bytes(needed)} of memory, and "
                f"there is {format_bytes(self.limit)}. Give {smaller}more --memory."
            )
        check_tensors(self.network, plan)
        return plan

    def _blocks(self, layout: Layout, workers: int) -> Plan:
        if isinstance(layout, PatchLayout):
            return layout.plan()
        if layout.graph.block_dependent:
            return _fixed_plan(self.sources.model, self.layout, self.options.block)
        # Voxels that no block writes stay 0, which in a boundary map is an object.
        if self.sources.mask and not any(each.nothing.any() for each in self.results):
            layout = _within_mask(layout, self.sources.mask)
        if self.options.block:
            return given_plan(layout, self.options.block)
        return self.loaded.once(
            ("plan", layout.region, layout.turns, layout.grain, self.outputs, self.memory, workers),
            lambda: best_plan(layout, self.memory, self.needs, workers),
        )

    def scalings(self, plan: Plan, progress: Progress) -> dict[str, Scaling] | None:
        """Each input's, or None if they show nothing. A dry run only notes how long measuring would take."""
        if not self.job.dry_run and self._shows_nothing():
            log.info(f"{self.sources.first.name} shows only noise, and has no objects.")
            return None
        model, options, layout, scalings = self.sources.model, self.options, self.layout, {}
        corners = [Box.of(plan.tiling.block, plan.tiling[index].start) for index in (0, len(plan.tiling) - 1)]
        for node, volume in self.sources.volumes.items():
            measured = options.normalize == "model" and model.normalization[node].measured
            if not self.job.dry_run:
                read = hull(layout.context(block, plan.patch)[node] for block in corners)
                read = read.relative_to(layout.volumes[node])
                scalings[node] = scale_input(self.sources, node, read, progress)
            elif measured or is_repaired(model, node, volume, options):
                workers = self.job.workers if self._measures_on_workers else 1
                self.job.seconds_to_plan += seconds_to_measure(volume) / workers
        return scalings

    def _shows_nothing(self) -> bool:
        """Only an image of objects on a background can be empty."""
        model, options = self.sources.model, self.options
        finds_objects = all(model.outputs.get(node, {}).get("layout") == OBJECTS for node in self.outputs)
        is_scaled = options.normalize == "model" and all(
            each.measured for each in model.normalization.values()
        )
        if not (finds_objects and is_scaled) or options.defects == "keep":
            return False
        return all(map(is_noise, self.sources.as_stored))

    def decide(self, outputs: Mapping[Result, VolumeOutput]) -> dict[str, Any]:
        """What the job's ledger is to store. `outputs` are the volumes that the blocks are written into."""
        for result, output in outputs.items():
            output.fit_files(functools.partial(self._fits, result))
        plan = self.blocks(_grain(self.layout.graph, outputs, self.job), self.job.workers)
        if self._measures_on_workers and not self.job.dry_run:
            return {"blocks": plan.to_json()}
        return {"blocks": plan.to_json(), "scalings": self.scalings(plan, self.job.progress)}

    @property
    def _measures_on_workers(self) -> bool:
        is_large = any(parts_of(2, each.info.box.size)[1:] for each in self.sources.volumes.values())
        return is_large and (self.job.parallel or self.job.cluster.stage == PLAN)

    def _fits(self, result: Result, files: Triple) -> bool:
        """Whether blocks can be whole files of this shape."""
        if isinstance(self.layout, PatchLayout) or self.layout.graph.block_dependent:
            block = self._blocks(self.layout, 1).tiling.block
            return not np.mod(block, _on_first_grid(self.layout.graph, result, files)).any()
        layout = replace(self.layout, grain=_on_first_grid(self.layout.graph, result, files))
        limit = self.limit if self.options.block else self.memory
        return self.needs(given_plan(layout, self.options.block or (1, 1, 1))) <= limit

    def following(self, stored: Mapping[str, Any], stage: Callable[[Predictor], Stage]) -> Stage:
        """The `stage` of the predictor for what `decide` gave, now or in an earlier run.

        Where that left out the scalings, the processes measure them together before their first blocks.
        """
        plan = Plan.from_json(stored["blocks"])
        if not self.job.planned_here and self.needs(plan) > self.memory and not self.options.block:
            log.warning(
                f"The unfinished output keeps its blocks, which need {format_bytes(self.needs(plan))}. "
                f"To start again with smaller ones, delete {self.job.pending[0].folder}."
            )
        if not self.job.dry_run:
            _log_plan(self.layout, plan, self.needs(plan))

        def scaled(scalings: Mapping[str, Any] | None) -> Stage:
            exact = scalings and {node: Scaling.from_json(each) for node, each in scalings.items()}
            return stage(self.predictor(plan, exact))

        if "scalings" in stored:
            return scaled(stored["scalings"])
        measure = functools.partial(self.scalings, plan, self.job.progress)
        return deferred(scaled({}), lambda: scaled(together(self.job, "scalings", measure)))

    def predictor(self, plan: Plan, scalings: Mapping[str, Scaling] | None) -> Predictor:
        planned = replace(self.layout, region=self.layout.region.intersect(plan.tiling.box))
        volumes, is_empty = self.sources.volumes, scalings is None
        return Predictor(self.network, planned, volumes, scalings or {}, self.outputs, plan, is_empty)


def _fixed_plan(model: Model, layout: Layout, block: Triple | None) -> Plan:
    """For a net that sees its whole block: blocks that follow neither the memory nor the workers."""
    if not model.images:
        return given_plan(layout, block or _FIXED_BLOCK)
    # Its norms then see about as much as in training, and a region gets the whole volume's blocks.
    whole = replace(layout, region=layout.whole(layout.graph.outputs[0]))
    plan = given_plan(whole, block or model.spec.train.patch or _FIXED_BLOCK)
    before = np.mod(layout.region.relative_to(plan.tiling.box).start, plan.tiling.block)
    return replace(plan, tiling=replace(plan.tiling, box=layout.region.grow(before, 0)))


def _grain(graph: Graph, outputs: Mapping[Result, VolumeOutput], job: Job) -> Triple | None:
    """Blocks keep to the outputs' files where several processes write them, or where those are large."""
    if not (job.parallel or any(output.writer.is_sharded for output in outputs.values())):
        return None
    grain = (1, 1, 1)
    for result, output in outputs.items():
        grain = triple(map(math.lcm, grain, _on_first_grid(graph, result, output.chunks)))
    return None if grain == (1, 1, 1) else grain


def _on_first_grid(graph: Graph, result: Result, files: Triple) -> Triple:
    """The least block of the first output whose share of `result` is whole files."""
    axes = zip(files, graph.patches.scale(result.node), graph.patches.scale(graph.outputs[0]), strict=True)
    return triple((size * own / first).numerator for size, own, first in axes)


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
