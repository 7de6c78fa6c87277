"""A job's inputs and outputs, opened and checked."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from volnet.errors import InputError
from volnet.files.recipe import Recipe
from volnet.geometry import Box
from volnet.inference.job import add_output, open_inputs, recipe_of
from volnet.inference.labels.options import LabellingOptions
from volnet.inference.labels.stack import Stack
from volnet.inference.loaded import LoadedModel
from volnet.inference.plan import Plan
from volnet.inference.results import Result
from volnet.inference.turns import context_sizes
from volnet.jobs.job import Job
from volnet.jobs.stages import Stage
from volnet.jobs.stores import InFiles, InMemory
from volnet.jobs.templates import Template
from volnet.jobs.volume_output import VolumeOutput
from volnet.segmentation import budget
from volnet.segmentation.outputs import add_outputs, label_names
from volnet.segmentation.recipes import Recipes
from volnet.volumes import Name, Volume, as_image, open_volume, output_format
from volnet.volumes.source import DIGESTED_BYTES, StoredVolume, file_stamps
from volnet.volumes.time_series import open_series, series_info

if TYPE_CHECKING:
    from volnet.inference.predict import Predictor
    from volnet.inference.prepare import Planner

_HELD_SHARE = 1 / 32  # of the memory, for an image that is read only once


@contextlib.contextmanager
def time_points(
    loaded: LoadedModel, name: Name, options: LabellingOptions, output: Name | None = None
) -> Iterator[list[Volume]]:
    with open_series(name, options.reading, output=output) as frames:
        is_flat = frames[0].info.shape[0] == 1 < context_sizes(loaded.model.spec.graph)[0]
        if len(frames) > 1 and is_flat and not options.reading.axes:
            open_volume(name, options.reading, output=output)  # refuses: ImageJ often calls sections frames
        yield frames


class Labelling:
    """`stack` is the first time point. `labels`, `graph` and `saved` are the unfinished outputs."""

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
        self.frames = job.enter(time_points(loaded, names[self.node], options, beside))
        self.is_series = len(self.frames) > 1
        self.given = open_inputs(names, beside, options, job, first=self.frames[0])
        self.memory = job.memory(options.memory, budget.default_memory())
        self._held = 0 if job.parallel and not self.is_series else int(self.memory * _HELD_SHARE)
        if self.is_series and (options.saved or options.fragments):
            raise InputError(
                f"The input has {len(self.frames)} time points, and {options.fragments or options.saved[0]} "
                "can hold only one. Put {t} in its name and in the output's."
            )
        fragments = options.fragments and open_volume(
            options.fragments, options.reading.secondary(), output=beside
        )
        self.stack = stack = Stack(
            loaded, self.given, options, self._held, fragments and job.enter(fragments)
        )
        source, given = stack.source(stack.unpredicted), options.segmenting.of_methods.given()
        read = [*names.values(), options.mask, options.fragments] if options.save_graph else []
        named = label_names(output, stack.thresholds, options.saved)
        self.labels, self.graph = add_outputs(
            job,
            named,
            series_info(stack.info, len(self.frames)),
            Recipes(source, given, None, options.block, stack.info.dtype),
            options,
            writing=options.writing,
            block=None if stack.resampling else options.block,
            protected=[*loaded.files_near([*named.values(), *options.saved]), options.region_of, *read],
            extend=self._extended,
            dropping=options.dropping,
        )
        self.segments = bool(self.labels or self.graph)
        self.saved = self._add_prediction(options.save_affinities) if options.save_affinities else {}

    def _add_prediction(self, name: Name) -> dict[Result, VolumeOutput]:
        """It has the recipe of `infer`, which then finds it finished."""
        stack, raw = self.stack, output_format(name).znn_layout
        result = Result(stack.sources, stack.result.node, self.options.affinity_dtype, raw=raw)
        recipe = recipe_of(self.loaded, stack.sources, stack.inputs, result)
        output = add_output(name, result, recipe, self.loaded, stack.sources, self.job)
        return {} if output.finished else {result: output}

    def _extended(self, cutting: Recipe) -> Recipe:
        """A large series is known as a large volume is: by its file's size and time, and by samples."""
        recipe, first, count = self.stack.extended(cutting), self.frames[0], len(self.frames)
        if not self.is_series:
            return recipe
        assert isinstance(first, StoredVolume)
        stamp, times = None, list(range(1, count))
        if count * first.info.nbytes > DIGESTED_BYTES:
            stamp = first.source.stamp() if first.source.stamp else file_stamps([first.stored_as.path])
            times = [count // 2, count - 1]
        later = {f"time point {time}": self.frames[time] for time in times}
        values = {**recipe.values, "time points": count, "file of the input": stamp}
        return replace(recipe, inputs={**recipe.inputs, **later}, values=values)

    def stack_at(self, time: int) -> Stack:
        if not self.is_series:
            return self.stack
        images = {**self.given.images, self.node: as_image(self.frames[time])}
        return Stack(self.loaded, self.given._replace(images=images), self.options, self._held)

    @functools.cached_property
    def planner(self) -> "Planner":
        return self.stack.planner(self.job)

    def fits(self, plan: Plan) -> bool:
        """Whether a prediction can stay in memory. The default leaves as much again for the net."""
        info = self.stack.kept.info
        needed = budget.block_bytes(self.stack.source(self.stack.kept), info.shape)
        # That counts two blocks as read. In their place is the prediction, and with --block one as well.
        needed -= 0 if self.options.block else info.nbytes
        return needed + (self.planner.needs(plan) if self.options.memory else 0) <= budget.spare(self.memory)

    def predicting(self, stack: Stack, predictor: "Predictor", store: InMemory | InFiles, job: Job) -> Stage:
        """The stage that fills `store`, if any labels are wanted, and the saved prediction."""
        from volnet.inference.stage import Write, predict_stage

        writes: list[Write] = [store.write] if self.segments else []
        writes += [functools.partial(_write_ordered, *each) for each in self.saved.items()]
        skip = store.write_zeros if self.segments and isinstance(store, InFiles) else None
        return predict_stage(stack.sources, predictor, {stack.result: writes}, job, skip)


def _write_ordered(result: Result, output: VolumeOutput, box: Box, values: np.ndarray) -> None:
    output.write(box, result.ordered(values))
