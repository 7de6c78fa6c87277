"""The stages of a job in blocks: that of `infer`, and then those of `segment`."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, triple
from volnet.inference.labels.opened import Labelling
from volnet.inference.labels.slabs import count_slabs, in_slabs
from volnet.inference.labels.stack import Stack
from volnet.inference.plan import Plan
from volnet.inference.sources import Inputs
from volnet.inference.stage import predict_stage
from volnet.jobs.executors.local import run_stage
from volnet.jobs.job import TemporaryJob
from volnet.jobs.sharing import deferred, once, together
from volnet.jobs.stages import Stage
from volnet.jobs.stores import InMemory
from volnet.jobs.tiling import Tiling
from volnet.jobs.volume_output import fit_files
from volnet.segmentation import budget
from volnet.segmentation.sharded.planning import plan_work
from volnet.segmentation.source import Source
from volnet.segmentation.stages import Segmentation, written_block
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
    options, stack = work.options, work.stack
    fit_files(work.labels.values(), budget.spare(work.memory), budget.WRITTEN_BYTES)
    grain = work.job.grain
    source, own = stack.source(stack.kept), (1, 1, 1) if stack.resampling else grain
    file = options.save_graph if work.graph else None
    block, tree = plan_work(work.job, source, options.block, options.memory, own, (), file).values()
    # No more voxels than a block has, on either grid.
    finer = np.minimum(stack.resampling.steps, 1) if stack.resampling else np.ones(3)
    written = written_block(triple(np.ceil(finer * block).astype(int)), grain, stack.info.shape, work.memory)
    plan = work.planner.decide(work.saved)
    slabs = count_slabs(Plan.from_json(plan["blocks"]).tiling, stack.kept.info.nbytes, work.job.workers)
    return plan | {"block": block, "written": written, "slabs": slabs, "tree": tree}


def block_stages(work: Labelling, plan: Mapping[str, Any]) -> list[Stage]:
    job, stack, blocks = work.job, work.stack, Plan.from_json(plan["blocks"])
    store = stack.files(blocks, job)
    predicting = work.planner.following(plan, lambda predictor: work.predicting(stack, predictor, store, job))
    if not work.segments:
        return [predicting]
    tiling = Tiling(store.info.box, triple(plan["block"]))
    written = Tiling(stack.info.box, triple(plan["written"]))

    def segmenting(source: Source) -> list[Stage]:
        outputs, memory = (work.labels, work.graph), work.options.memory
        last = stack.returned, work.options.dropping
        return Segmentation(
            job, source, tiling, written, *outputs, None, memory, *last, tree=plan["tree"]
        ).stages()

    def survey() -> tuple[bool, float | None]:
        try:
            return False, stack.surveyed(store).method.background
        except InputError:  # its remedy makes another job, which this one would only block
            for output in () if job.parallel else job.pending:
                output.abandon()
            raise

    if job.dry_run:
        predicting = replace(predicting, cost=functools.cache(predicting.cost))
        stages = segmenting(stack.surveyed(_sampled(work)))
    else:  # the survey is stored, since the blocks that it reads are deleted
        twins = once(lambda: segmenting(stack.source(store).with_survey(*together(job, "survey", survey))))
        unsurveyed = enumerate(segmenting(stack.source(store)))
        stages = [deferred(stage, functools.partial(_at, twins, at)) for at, stage in unsurveyed]
    return [*in_slabs(predicting, stages[0], plan["slabs"], stack, blocks, store, tiling), *stages[1:]]


def _at(stages: Callable[[], list[Stage]], position: int) -> Stage:
    return stages()[position]


def _sampled(work: Labelling) -> Volume:
    """For a dry run: the prediction for the middle of the image, mirrored to the size of the whole."""
    images, region, _ = work.stack.inputs
    shape = np.minimum(_SAMPLE, region.shape)
    middle = crop(images[work.node], Box.of(shape, region.start + (region.shape - shape) // 2))
    inputs = Inputs({**images, work.node: middle}, middle.info.box, None)
    sample = Stack(work.loaded, inputs, replace(work.options, **_UNCHECKED, **_IN_ONE_PASS))
    store = InMemory(sample.name, sample.kept.info)
    with TemporaryJob() as job:
        planner = sample.planner(job)
        plan = planner.blocks()
        predictor = planner.predictor(plan, planner.scalings(plan, job.progress))
        run_stage(predict_stage(sample.sources, predictor, {sample.result: [store.write]}, job))
    return View(store, work.stack.kept.info, functools.partial(read_padded, store))
