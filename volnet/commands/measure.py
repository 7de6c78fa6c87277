"""`volnet measure`: a table with a row for each object."""

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from volnet.errors import InputError
from volnet.jobs.patterns import expand, fields_of, is_pattern, stacks_in
from volnet.jobs.runner import run_job
from volnet.jobs.templates import Template
from volnet.objects.tables.options import TableOptions
from volnet.options import option, takes, text
from volnet.progress import Progress, silent
from volnet.volumes import AS_STATED, Name, open_volume

if TYPE_CHECKING:
    from volnet.objects.tables.stacks import LabelFile


@dataclass(frozen=True)
class MeasureOptions(TableOptions):
    report: str | None = option(
        None, "Write a page with the distributions, and pictures of the outliers.", text, "FILE.html"
    )


@takes(MeasureOptions)
def measure(
    labels: Name | Sequence[Name] | np.ndarray,
    output: Name | None = None,
    *,
    options: MeasureOptions,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Measure each object of `(z, y, x)` labels: an array, a name, or for a batch a pattern or a list.

    With an `output`, the table is written there as CSV, and what comes back is the object that `--json`
    prints. Without, it is the table itself, as a dictionary of arrays that `pandas.DataFrame` takes.

    Lengths are in µm or, where no `voxel_size` is known, in voxels. Label 0 is no object.
    """
    from volnet.objects.tables.job import measure_in_memory
    from volnet.objects.tables.stacks import LabelFile, Stacks

    if isinstance(labels, np.ndarray):
        files, is_batch = [LabelFile(labels, options.raw, options.skeletons)], False
    else:
        files, is_batch = _files([labels] if isinstance(labels, str | os.PathLike) else labels, options)
    if output is not None:
        return write_table(files, is_batch, output, options, progress)
    if for_files := sorted(options.given().keys() & {"report", "overwrite", *options.cluster.declared()}):
        raise InputError(f"{for_files[0]} is for a table in a file. Give an output.")
    with Stacks(files, options) as stacks:
        return measure_in_memory(stacks, is_batch, progress)


def write_table(
    files: Sequence["LabelFile"], is_batch: bool, output: Name, options: MeasureOptions, progress: Progress
) -> dict[str, Any]:
    from volnet.objects.tables.job import open_job, survey
    from volnet.objects.tables.output import table_path
    from volnet.objects.tables.stacks import Stacks

    path = table_path(output)
    with Stacks(files, options) as stacks:
        if options.report:
            from volnet.report.objects import ObjectPage

            page = ObjectPage(options.report, stacks)
        entries = survey(stacks, progress)
        result = run_job(
            functools.partial(open_job, stacks, entries, is_batch, path), options.cluster, progress
        )
        if options.report and result["finished"] and not options.cluster.dry_run:
            page.write(path, entries)
    return result


def _files(names: Sequence[Name], options: MeasureOptions) -> tuple[list["LabelFile"], bool]:
    """The files of labels, each with its image and skeletons, and whether they are a batch."""
    from volnet.objects.tables.stacks import LabelFile

    beside: dict[str, Any] = {"raw": options.raw, "skeletons": options.skeletons}
    templates = {key: Template(each) for key, each in beside.items() if isinstance(each, str)}
    by_name = {key for key, each in templates.items() if each.fields & {"name", "folder"}}
    held = [_volumes_in(name, bool(by_name)) for name in names]
    found = expand([each for name, own in zip(names, held, strict=True) for each in own or [os.fspath(name)]])
    is_batch = len(names) > 1 or any(held)
    if not found:
        raise InputError("There are no labels to measure. Name a volume.")
    if not is_batch:
        found = [os.fspath(names[0])]  # a pattern of slices is one volume
    if len(found) > 1 and (
        shared := [key for key, each in beside.items() if each is not None and key not in by_name]
    ):
        raise InputError(
            f"There are {len(found)} files of labels and one --{shared[0]}. Put {{name}} in it, as in "
            f"'stacks/{{name}}{'.tif' * (shared[0] == 'raw')}'."
        )
    filled = ({key: each.filled(**fields_of(name)) for key, each in templates.items()} for name in found)
    named = zip(found, (beside | own for own in filled), strict=True)
    return [LabelFile(name, own["raw"], own["skeletons"]) for name, own in named], is_batch


def _volumes_in(name: Name, is_batch: bool) -> list[str]:
    """Those of a pattern or a folder, unless they are the slices of one. What `predict` wrote is no slice."""
    if (found := stacks_in(name)) or not is_pattern(name):
        return found
    first: Any
    with (
        contextlib.suppress(InputError),
        open_volume((found := expand([name]))[0], AS_STATED.secondary()) as first,
    ):
        is_batch |= "fingerprint" in first.source.record
    return found if is_batch else []
