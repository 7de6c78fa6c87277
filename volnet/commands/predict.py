"""`volnet predict`: from an image, or from many, to labels."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from volnet.errors import InputError
from volnet.inference.labels.options import LabellingOptions
from volnet.jobs.batch import run_batch
from volnet.jobs.batch_names import Item, items_of, refuse_clashes
from volnet.jobs.cluster import Cluster
from volnet.jobs.job import Job
from volnet.jobs.patterns import is_pattern, stacks_in
from volnet.jobs.runner import run_job
from volnet.jobs.stages import Stage
from volnet.jobs.templates import Template
from volnet.machine import usable_cores
from volnet.options import option, takes, text
from volnet.progress import Progress, silent
from volnet.volumes import Name, output_format, parse_name

if TYPE_CHECKING:
    from volnet.inference.loaded import LoadedModel

_READ, _WRITTEN = ("mask", "region_of", "fragments"), ("save_affinities", "save_fragments", "save_graph")


@dataclass(frozen=True)
class PredictOptions(LabellingOptions):
    measure: str | None = option(
        None,
        "Also write the table of the objects, with the image's intensities. A batch has one.",
        text,
        "CSV",
    )
    cluster: Cluster = Cluster()

    def templates(self, keys: Sequence[str]) -> dict[str, Template]:
        """Those of these names that are given. They may differ from input to input."""
        return {key: Template(name) for key in keys if isinstance(name := getattr(self, key), str)}


@takes(PredictOptions)
def predict(
    model: str | os.PathLike[str],
    input: Name | Sequence[Name] | Mapping[str, Name],
    output: Name,
    *,
    options: PredictOptions,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Write the labels that `infer` and then `segment` give for the volume named `input`.

    An image of another voxel size is resampled to the model's, and its labels back. Where a net has several
    inputs, give a dict of names by node. What comes back is the object that `--json` prints.

    With `{name}`, `{folder}` or `{t}` in `output`, it is a batch, and `input` may be a pattern or a list.
    That goes on past an input that fails, and then raises an error whose `report` is that object.

    `workers` are spawned, so a script that asks for them must do so under `if __name__ == "__main__":`.
    """
    template = Template(parse_name(output).text)
    is_batch, cluster = bool(template.fields - {"threshold"}), options.cluster
    if is_batch and isinstance(input, Mapping):
        raise InputError(f"{output} names a batch, which takes INPUT and no inputs by node.")
    names = [] if isinstance(input, Mapping) else _input_names(input, template)

    from volnet.inference.job import by_node
    from volnet.inference.labels.job import check, open_job
    from volnet.inference.loaded import LoadedModel

    with LoadedModel(model) as loaded:
        if not is_batch:
            inputs = input if isinstance(input, Mapping) else names[0]
            opener = functools.partial(open_job, loaded, inputs, template, options)
            run = functools.partial(run_job, opener, cluster, progress)
            items = [
                Item(os.fspath(next(iter(by_node(loaded.model.spec.graph, inputs, "input").values()))), {})
            ]
        else:
            items, shared = (
                _items(loaded, names, template, options, check(loaded, template, options)),
                options,
            )
            if (workers := min(cluster.workers or 1, len(items))) > 1 and not options.runtime.threads:
                threads = max(usable_cores() // workers, 1)
                shared = replace(options, runtime=replace(options.runtime, threads=threads))
            item_opener = functools.partial(_open_item, loaded, template, shared)
            run = functools.partial(run_batch, item_opener, items, cluster, progress)
        if not options.measure:
            return run()
        return _with_table(run, items, template, check(loaded, template, options), options, progress)


def _with_table(
    run: Callable[[], dict[str, Any]],
    items: Sequence[Item],
    output: Template,
    thresholds: list[float],
    options: PredictOptions,
    progress: Progress,
) -> dict[str, Any]:
    from volnet.commands.measure import MeasureOptions
    from volnet.commands.predict_table import predict_and_measure
    from volnet.objects.tables.stacks import LabelFile

    files = [
        LabelFile(name, item.input, raw_reading=options.reading)
        for item in items
        for name in output.given(item.fields).by_threshold(thresholds).values()
    ]
    given = {
        "memory": options.memory,
        "threads": options.runtime.threads,
        "overwrite": options.writing.overwrite,
    }
    given["trust_labels"] = options.dtype is not None  # narrow labels might pass for a mask
    measuring = replace(MeasureOptions.of(given), cluster=options.cluster)
    is_batch = bool(output.fields - {"threshold"})
    return predict_and_measure(run, files, str(options.measure), measuring, progress, is_batch=is_batch)


def _input_names(given: Name | Sequence[Name], output: Template) -> list[Name]:
    """A folder of stacks stands for them. Several are refused unless each gets an output."""
    names = [given] if isinstance(given, str | os.PathLike) else list(given)
    if output.fields & {"name", "folder"} and names:
        found = ([] if is_pattern(name) else stacks_in(name) for name in names)
        return [
            each for name, stacks in zip(names, found, strict=True) for each in stacks or [os.fspath(name)]
        ]
    with contextlib.suppress(InputError):  # nothing matches, which is for the reader to explain
        if len(names) == 1 and len(stacks := stacks_in(names[0])) > 1:
            names = [*stacks]
    if len(names) != 1:
        raise InputError(
            f"There are {len(names)} inputs and one output, {output}. For a batch, put {{name}} in the "
            "output's name, as in 'out/{name}.tif'. For the slices of one volume, quote their pattern."
        )
    return names


def _items(
    loaded: "LoadedModel",
    names: Sequence[Name],
    output: Template,
    options: PredictOptions,
    thresholds: list[float],
) -> list[Item]:
    """The batch's jobs, or a refusal if two would share an output."""
    saved = list(options.templates(_WRITTEN).values())
    if output.fields & {"name", "folder"}:
        commands = ["predict", "infer"] if options.save_affinities else ["predict"]
        items = items_of(names, [output, *saved], commands)
    else:
        items = [Item(os.fspath(names[0]), {})]
    if not items:
        raise InputError(f"Only outputs of volnet match {names[0]}. Check the pattern.")
    if "t" in output.fields:
        items = [each for item in items for each in _by_time(loaded, item, options)]
    written = []
    for item in items:
        written += [
            (item.input, name) for name in output.given(item.fields).by_threshold(thresholds).values()
        ]
        written += [(item.input, each.filled(**item.fields)) for each in saved]
    output_format(written[0][1])  # or refuse it once, and not for each input
    read = [each.filled(**item.fields) for item in items for each in options.templates(_READ).values()]
    refuse_clashes([*(item.input for item in items), *read], written)
    return items


def _by_time(loaded: "LoadedModel", item: Item, options: PredictOptions) -> list[Item]:
    from volnet.inference.labels.opened import time_points

    picked = parse_name(item.input).time
    # An input that cannot be opened fails in its turn.
    with contextlib.suppress(InputError), time_points(loaded, item.input, options) as frames:
        if len(frames) > 1:
            return [Item(frame.name, {**item.fields, "t": time}) for time, frame in enumerate(frames)]
    return [Item(item.input, {**item.fields, "t": picked or 0})]


def _open_item(
    loaded: "LoadedModel", output: Template, options: PredictOptions, item: Item, job: Job
) -> list[Stage]:
    from volnet.inference.labels.job import open_job

    names: dict[str, Any] = {
        key: each.filled(**item.fields) for key, each in options.templates(_READ + _WRITTEN).items()
    }
    return open_job(loaded, item.input, output.given(item.fields), replace(options, **names), job)
