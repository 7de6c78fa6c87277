"""The stages of a job in blocks: that of `infer`, and then those of `segment`."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, triple
from volnet.inference.job import predict_stage
from volnet.inference.labels.opened import Labelling
from volnet.inference.labels.stack import Stack
from volnet.inference.labels.stores import InMemory
from volnet.inference.sources import Inputs
from volnet.jobs.executors.local import run_stage
from volnet.jobs.job import TemporaryJob
from volnet.jobs.stages import Stage
from volnet.jobs.tiling import Tiling
from volnet.segmentation import budget
from volnet.segmentation.cuts import FRAGMENTS
from volnet.segmentation.joining import Records
from volnet.segmentation.source import Source
from volnet.segmentation.stages import Segmentation
from volnet.volumes import View, Volume, crop, read_padded

_SAMPLE = (48, 96, 96)
_UNCHECKED: dict[str, Any] = {"defects": "keep", "contrast": "same", "ignore_voxel_size": True}
_IN_ONE_PASS: dict[str, Any] = {
    "edge": "mirror",
    "tta": False,
    "block": None,
    "region": None,
    "region_of": None,
}


def plan_blocks(work: Labelling) -> dict[str, Any]:
    options, stack, grain = work.options, work.stack, work.job.grain
    source, own = stack.source(stack.unpredicted), (1, 1, 1) if stack.resampling else grain
    block = budget.plan_block(source, options.block, options.memory, work.memory, own, work.job.workers)
    written = np.array(block)
    if stack.resampling:  # no more voxels than a block has, on either grid
        written = np.ceil(written * np.minimum(stack.resampling.steps, 1)).astype(int)
    rounded = np.minimum(-(-written // grain) * grain, stack.info.shape)
    fits = math.prod(rounded) * budget.WRITTEN_BYTES <= budget.spare(work.memory)
    return work.planner.decide(work.saved) | {"block": block, "written": rounded if fits else written}


def block_stages(work: Labelling, plan: Mapping[str, Any]) -> list[Stage]:
    job, stack, predictor = work.job, work.stack, work.planner.following(plan)
    store = stack.files(predictor.plan, job)
    predicting = work.predicting(stack, predictor, store, job)
    if not work.segments:
        return [predicting]
    tiling = Tiling(store.info.box, triple(plan["block"]))
    written = Tiling(stack.info.box, triple(plan["written"]))

    def segmenting(source: Source) -> list[Stage]:
        memory = work.options.memory
        return _Segmentation(
            job, source, tiling, written, work.labels, work.graph, None, memory, stack
        ).stages()

    if job.dry_run:
        cost = replace(predicting.cost(), disk=store.info.nbytes, files=predicting.count)
        return [replace(predicting, cost=lambda: cost), *segmenting(stack.surveyed(_sampled(work)))]

    @functools.cache
    def surveyed() -> list[Stage]:
        try:
            return segmenting(stack.surveyed(store))
        except InputError:  # its remedy makes another job, which this one would only block
            for output in () if job.parallel else job.pending:
                output.abandon()
            raise

    stages = enumerate(segmenting(stack.source(store)))
    return [predicting, *(_deferred(stage, surveyed, position) for position, stage in stages)]


def _deferred(stage: Stage, stages: Callable[[], list[Stage]], position: int) -> Stage:
    """`stage` with the tasks of its twin among `stages`, which can be made only when their turn has come."""
    return replace(
        stage,
        read=lambda index: stages()[position].read(index),
        compute=lambda index, data: stages()[position].compute(index, data),
        write=lambda index, result: stages()[position].write(index, result),
    )


def _sampled(work: Labelling) -> Volume:
    """For a dry run: the prediction for the middle of the image, mirrored to the size of the whole."""
    images, region, _ = work.stack.inputs
    shape = np.minimum(_SAMPLE, region.shape)
    middle = crop(images[work.node], Box.of(shape, region.start + (region.shape - shape) // 2))
    inputs = Inputs({**images, work.node: middle}, middle.info.box, None)
    sample = Stack(work.loaded, inputs, replace(work.options, **_UNCHECKED, **_IN_ONE_PASS))
    store = InMemory(sample.name, sample.result.info)
    with TemporaryJob() as job:
        planner = sample.planner(job)
        plan = planner.blocks()
        predictor = planner.predictor(plan, planner.scalings(plan, job.progress))
        run_stage(predict_stage(sample.sources, predictor, {sample.result: [store.write]}, job))
    return View(store, work.stack.result.info, functools.partial(read_padded, store))


@dataclass(frozen=True)
class _Segmentation(Segmentation):
    stack: Stack

    def _paint(self, box: Box) -> None:
        for key, output in self.outputs.items():
            level = FRAGMENTS if self.source.method.merges else float(key)
            starts, ids = self._load(f"starts-{level}"), self._load(f"ids-{key}")
            records = Records(self.job, self.tiling, level)
            read = functools.partial(records.read, starts=starts, ids=ids, dtype=output.info.dtype)
            labels = View(self.source.first, self.stack.segmented, read)
            output.write(box, self.stack.returned(labels).read(box))
