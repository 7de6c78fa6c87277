"""The job of `volnet predict`, which takes one of two forms.

    whole       a task for each time point goes all the way, in memory if it can
    in blocks   predict, and then the stages of `segment`, with the prediction in the job's folder

A stack that does not fit in memory, or that several processes share, goes in blocks.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.files.recipe import Recipe
from volnet.geometry import Box, triple
from volnet.inference.job import (
    Names,
    Write,
    add_output,
    by_node,
    completed,
    open_inputs,
    predict_stage,
    recipe_of,
)
from volnet.inference.labels.options import LabellingOptions
from volnet.inference.labels.stack import Stack, segmented_node
from volnet.inference.labels.stores import InFiles, InMemory
from volnet.inference.loaded import LoadedModel
from volnet.inference.plan import Plan
from volnet.inference.prepare import Planner
from volnet.inference.results import Result
from volnet.inference.sources import Inputs
from volnet.inference.turns import context_sizes
from volnet.jobs.executors.local import run_stage
from volnet.jobs.job import Job, TemporaryJob
from volnet.jobs.stages import Cost, Stage
from volnet.jobs.templates import Template
from volnet.jobs.tiling import Tiling
from volnet.jobs.volume_output import VolumeOutput
from volnet.kernels.graph.running import using_threads
from volnet.network.build import find_device
from volnet.progress import Update
from volnet.segmentation import budget
from volnet.segmentation.cuts import FRAGMENTS, cuts_of_volume
from volnet.segmentation.joining import Records
from volnet.segmentation.source import Source
from volnet.segmentation.stages import Segmentation
from volnet.volumes import (
    ArrayVolume,
    Name,
    View,
    Volume,
    as_image,
    crop,
    open_volume,
    output_format,
    parse_name,
    pieces,
    read_padded,
)
from volnet.volumes.partial import job_folder
from volnet.volumes.source import DIGESTED_BYTES, StoredVolume, file_stamps
from volnet.volumes.time_series import frame_box, open_series, series_info

_SAMPLE = (48, 96, 96)

log = logging.getLogger(__name__)


def open_job(
    loaded: LoadedModel, inputs: Names, output: Template, options: LabellingOptions, job: Job
) -> list[Stage]:
    options = completed(options, loaded.model, job)
    job.enter(using_threads(options.runtime.threads))
    labelling = _Labelling(loaded, by_node(loaded.model.spec.graph, inputs, "input"), output, options, job)
    return [] if job.finished else labelling.stages()


def check(loaded: LoadedModel, output: Template, options: LabellingOptions) -> list[float]:
    """Refuse what would be refused for any image, and give the thresholds."""
    model = loaded.model
    find_device(options.runtime.device)
    attrs = model.outputs.get(segmented_node(model, options.node), {})
    _, thresholds = options.choose(ArrayVolume(np.zeros((1, 1)), name=loaded.name, attrs=attrs))
    return list(output.by_threshold(thresholds))


def time_points(
    loaded: LoadedModel,
    name: Name,
    options: LabellingOptions,
    output: Name | None,
    stack: contextlib.ExitStack,
) -> list[Volume]:
    frames = stack.enter_context(open_series(name, options.reading, output=output))
    is_flat = frames[0].info.shape[0] == 1 < context_sizes(loaded.model.spec.graph)[0]
    if len(frames) > 1 and is_flat and not options.reading.axes:
        open_volume(name, options.reading, output=output)  # refuses: ImageJ often calls sections frames
    return frames


class _Labelling:
    """Making one opens the inputs and the outputs. `labels` and `saved` are those not yet finished."""

    def __init__(
        self,
        loaded: LoadedModel,
        names: Mapping[str, Name],
        output: Template,
        options: LabellingOptions,
        job: Job,
    ) -> None:
        self.loaded, self.options, self.job = loaded, options, job
        self.node, beside = next(iter(names)), output.filled(threshold=0)
        self.frames = time_points(
            loaded, names[self.node], options, beside, job.enter(contextlib.ExitStack())
        )
        self.given = open_inputs(names, beside, options, job, first=self.frames[0])
        self.memory = job.memory(options.memory, budget.default_memory())
        self.stack = stack = self._stack(0)
        named = output.by_threshold(stack.thresholds)
        everything = [*named.values(), *filter(None, [options.save_affinities])]
        if len({job_folder(parse_name(name)) for name in everything}) < len(everything):
            raise InputError(f"{output} and --save-affinities each need a name of their own.")
        if options.save_affinities and len(self.frames) > 1:
            raise InputError(
                f"{names[self.node]} has {len(self.frames)} time points, and one volume holds the prediction "
                "for one. Put {t} in the names of the output and of --save-affinities."
            )
        add = functools.partial(
            job.output,
            info=series_info(stack.info, len(self.frames)),
            options=options.writing,
            block=None if stack.resampling else options.block,
            protected=[*loaded.files, options.region_of],
        )
        outputs = {threshold: add(name, recipe=self._recipe(threshold)) for threshold, name in named.items()}
        self.labels = {threshold: each for threshold, each in outputs.items() if not each.finished}
        self.saved: dict[Result, VolumeOutput] = {}
        if name := options.save_affinities:
            result = replace_layout(stack, name)
            recipe = recipe_of(loaded, stack.sources, stack.inputs, result)
            if not (saved := add_output(name, result, recipe, loaded, stack.sources, job)).finished:
                self.saved[result] = saved

    def _stack(self, time: int) -> Stack:
        given = self.given
        if time:
            given = given._replace(images={**given.images, self.node: as_image(self.frames[time])})
        is_shared = self.job.parallel and len(self.frames) == 1
        return Stack(self.loaded, given, self.options, held=0 if is_shared else self.memory // 32)

    def _recipe(self, threshold: float) -> Recipe:
        """A large series is known as a large volume is: by its file's size and time, and by samples."""
        recipe, first, count = self.stack.recipe(threshold), self.frames[0], len(self.frames)
        if count == 1:
            return recipe
        assert isinstance(first, StoredVolume)
        stamp, times = None, list(range(1, count))
        if count * first.info.nbytes > DIGESTED_BYTES:
            stamp = first.source.stamp() if first.source.stamp else file_stamps([first.stored_as.path])
            times = [count // 2, count - 1]
        later = {f"time point {time}": self.frames[time] for time in times}
        values = {**recipe.values, "time points": count, "file of the input": stamp}
        return replace(recipe, inputs={**recipe.inputs, **later}, values=values)

    @functools.cached_property
    def planner(self) -> Planner:
        return Planner(self.loaded, self.stack.sources, [self.stack.result], self.job)

    def stages(self) -> list[Stage]:
        plan = self.job.plan(self._decide)
        if self.stack.resampling:
            self.stack.resampling.announce()
        if self.labels:
            levels = ", ".join(f"{threshold:g}" for threshold in self.labels)
            log.info("Segmenting by %s at threshold %s.", self.stack.method.name, levels)
        return self._in_blocks(plan) if "blocks" in plan else [self._whole()]

    def _decide(self) -> dict[str, Any]:
        job, stack = self.job, self.stack
        if len(self.frames) > 1:
            self.planner.blocks()  # or refuse now
            return {}
        if not (job.parallel or job.cluster.stage):
            plan = self.planner.blocks()
            # Several blocks that were asked for, or that take minutes each, are worth keeping.
            is_resumable = len(plan.tiling) > 1 and (self.options.block or self.options.tta)
            if self._fits(plan) and not is_resumable:
                return {}
        if not job.dry_run and stack.is_blank():
            return {}
        return self.planner.decide(self.saved) | self._plan_segmenting()

    def _fits(self, plan: Plan) -> bool:
        """Whether the prediction can stay in memory. The default leaves as much again for the net."""
        info = self.stack.result.info
        needed = info.nbytes + budget.block_bytes(self.stack.source(self.stack.unpredicted), info.shape)
        return needed + (self.planner.needs(plan) if self.options.memory else 0) <= budget.spare(self.memory)

    def _plan_segmenting(self) -> dict[str, Any]:
        options, stack, grain = self.options, self.stack, self.job.grain
        source, own = stack.source(stack.unpredicted), (1, 1, 1) if stack.resampling else grain
        block = budget.plan_block(source, options.block, options.memory, self.memory, own, self.job.workers)
        written = np.array(block)
        if stack.resampling:  # no more voxels than a block has, on either grid
            written = np.ceil(written * np.minimum(stack.resampling.steps, 1)).astype(int)
        rounded = np.minimum(-(-written // grain) * grain, stack.info.shape)
        fits = math.prod(rounded) * budget.WRITTEN_BYTES <= budget.spare(self.memory)
        return {"block": block, "written": rounded if fits else written}

    def _predicting(
        self, planner: Planner, predictor: Any, store: InMemory | InFiles | None, job: Job
    ) -> Stage:
        result = planner.results[0]
        writes: dict[Result, list[Write]] = {result: [store.write]} if store else {}
        for own, output in self.saved.items():
            writes.setdefault(result, []).append(_reordering(own, output))
        skip = store.write_zeros if isinstance(store, InFiles) else None
        return predict_stage(planner.sources, predictor, writes, job, skip)

    # In blocks.

    def _in_blocks(self, plan: Mapping[str, Any]) -> list[Stage]:
        job, stack, predictor = self.job, self.stack, self.planner.following(plan)
        store = stack.files(predictor.plan, job)
        predicting = self._predicting(self.planner, predictor, store if self.labels else None, job)
        if not self.labels:
            return [predicting]

        def segmenting(source: Source) -> list[Stage]:
            tiling, written = (
                Tiling(source.box, triple(plan["block"])),
                Tiling(stack.info.box, triple(plan["written"])),
            )
            return _Segmentation(
                job, source, tiling, written, self.labels, None, None, self.options.memory, stack
            ).stages()

        if job.dry_run:
            cost = replace(predicting.cost(), disk=store.info.nbytes, files=predicting.count)
            return [replace(predicting, cost=lambda: cost), *segmenting(stack.surveyed(self._sampled()))]

        @functools.cache
        def surveyed() -> list[Stage]:
            try:
                return segmenting(stack.surveyed(store))
            except InputError:  # its remedy makes another job, which this one would only block
                if not job.parallel:
                    for output in job.pending:
                        output.abandon()
                raise

        stages = enumerate(segmenting(stack.source(store)))
        return [predicting, *(_deferred(stage, lambda at=at: surveyed()[at]) for at, stage in stages)]  # type: ignore[misc]

    def _sampled(self) -> Volume:
        """For a dry run: the prediction for the middle of the image, mirrored to the size of the whole."""
        stack = self.stack
        images, region, _ = stack.inputs
        shape = np.minimum(_SAMPLE, region.shape)
        middle = Box.of(shape, region.start + (region.shape - shape) // 2)
        first = crop(images[self.node], middle)
        unchecked: Any = {
            "defects": "keep",
            "contrast": "same",
            "edge": "mirror",
            "tta": False,
            "block": None,
        }
        options = replace(self.options, region=None, region_of=None, ignore_voxel_size=True, **unchecked)
        sample = Stack(self.loaded, Inputs({**images, self.node: first}, first.info.box, None), options)
        store = InMemory(stack.name, sample.result.info)
        with TemporaryJob() as job:
            planner = Planner(self.loaded, sample.sources, [sample.result], job)
            plan = planner.blocks()
            predictor = planner.predictor(plan, planner.scalings(plan, job.progress))
            run_stage(predict_stage(sample.sources, predictor, {sample.result: [store.write]}, job))
        return View(store, stack.result.info, lambda box: read_padded(store, box))

    # Whole.

    def _whole(self) -> Stage:
        count = len(self.frames)

        def cost() -> Cost:
            plan = self.planner.decide({}) | self._plan_segmenting()
            self.job.seconds_to_plan, measuring = 0, self.job.seconds_to_plan
            costs, blocks = [stage.cost() for stage in self._in_blocks(plan)], Plan.from_json(plan["blocks"])
            seconds, memory = (
                measuring + sum(each.seconds for each in costs),
                max(each.memory for each in costs),
            )
            if self._fits(blocks):
                return Cost(count * seconds, memory + self.stack.result.info.nbytes)
            at_once = min(self.job.workers, count)
            return Cost(
                count * seconds,
                memory,
                *(at_once * sum(getattr(each, key) for each in costs) for key in ("disk", "files")),
            )

        def box(time: int) -> Box:
            return frame_box(self.stack.info, time, self.stack.info.box)

        return Stage(
            "predict",
            "Predicting",
            count,
            lambda time, _: self._label(time),
            box=box if count > 1 else None,
            cost=cost,
        )

    def _label(self, time: int) -> None:
        stack, options, is_series = self._stack(time), self.options, len(self.frames) > 1
        if stack.is_blank():
            log.info("%s is blank, and has no objects.", stack.image.name)
            for result, output in self.saved.items():
                for box in pieces(result.info):
                    output.write(box, result.empty(box))
            return

        def progress(update: Update) -> None:
            if not is_series:
                self.job.progress(update)
            elif update.task == "Predicting":
                self.job.partway(0.9 * update.done / update.total)

        with TemporaryJob(self.job.folder, progress) as job:
            planner = Planner(self.loaded, stack.sources, [stack.result], self.job)
            plan = planner.blocks()
            store = InMemory(stack.name, stack.result.info) if self._fits(plan) else stack.files(plan, job)
            predictor = planner.predictor(plan, planner.scalings(plan, job.progress))
            run_stage(self._predicting(planner, predictor, store, job), job.progress)
            if not self.labels:
                return
            source = stack.surveyed(store)
            block = budget.plan_block(source, options.block, options.memory, self.memory, (1, 1, 1))
            for each in cuts_of_volume(job, source, list(self.labels), block, options.memory):
                output, dtype = self.labels[each.threshold], stack.info.dtype
                count = len(each.fragments.sizes) - 1 if each.ids is None else int(each.ids.max())
                if count > (2 ** (np.finfo(dtype).nmant + 1) if dtype.kind == "f" else np.iinfo(dtype).max):
                    raise InputError(
                        f"{output.name} would have {count} segments, more than {dtype} can number. "
                        "Give a wider --dtype."
                    )
                labels = stack.returned(View(store, stack.segmented, each.labels))
                for box in pieces(labels.info, output.chunks):
                    output.write(frame_box(stack.info, time, box), labels.read(box))
                if not is_series:
                    log.info("%s has %d segment%s.", output.name, count, "s" * (count != 1))


def replace_layout(stack: Stack, name: Name) -> Result:
    raw = output_format(name).znn_layout
    return Result(stack.sources, stack.result.node, stack.options.affinity_dtype, raw=raw)


def _reordering(result: Result, output: VolumeOutput) -> Write:
    return lambda box, values: output.write(box, result.ordered(values))


@dataclass(frozen=True)
class _Segmentation(Segmentation):
    stack: Stack

    def _paint(self, box: Box) -> None:
        for key, output in self.outputs.items():
            level = FRAGMENTS if self.source.method.merges else float(key)
            starts, ids = self._load(f"starts-{level}"), self._load(f"ids-{key}")
            read = functools.partial(
                Records(self.job, self.tiling, level).read, starts=starts, ids=ids, dtype=output.info.dtype
            )
            output.write(
                box, self.stack.returned(View(self.source.first, self.stack.segmented, read)).read(box)
            )


def _deferred(stage: Stage, made: Callable[[], Stage]) -> Stage:
    """A stage like `stage`, whose tasks are those of one that can be `made` only when its turn has come."""
    return replace(
        stage,
        read=lambda index: made().read(index),
        compute=lambda index, data: made().compute(index, data),
        write=lambda index, result: made().write(index, result),
    )
