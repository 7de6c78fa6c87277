"""`volnet predict --measure`: the table of the labels that a run writes, with its images' intensities."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from volnet.commands.measure import MeasureOptions, write_table
from volnet.errors import InputError, VolnetError
from volnet.files.locks import exclusive, lock_beside
from volnet.files.output_file import check_file
from volnet.jobs.batch import BatchError
from volnet.jobs.cluster import ALONE, Cluster
from volnet.jobs.runner import Report
from volnet.objects.tables.output import stamp_of, table_path
from volnet.objects.tables.stacks import LabelFile
from volnet.progress import Progress
from volnet.volumes import AS_STATED, Name
from volnet.volumes.inputs import input_paths
from volnet.volumes.time_series import open_series


def predict_and_measure(
    predict: Callable[[], Report],
    files: Sequence[LabelFile],
    table: Name,
    options: MeasureOptions,
    progress: Progress,
    *,
    is_batch: bool,
) -> Report:
    """`files` are those that `predict` writes. A batch that has failures gets a table of the rest."""
    cluster, path = options.cluster, table_path(table)
    is_free = check_file(path, input_paths(file.raw for file in files)) or options.overwrite
    if not (is_free or (stamp_of(path).fingerprint and any(map(_exists, files)))):
        raise InputError(
            f"{path} exists, and is not the table of these labels. Move it, or choose another name."
        )
    shared = ALONE if is_batch else Cluster(workers=cluster.workers, scheduler=cluster.scheduler)

    def measured(report: Report, finished: Sequence[LabelFile]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with exclusive(lock_beside(path, "predict"), path, wait=True):  # shards may end together
            write_table(
                finished, is_batch or len(files) > 1, path, replace(options, cluster=shared), progress
            )
            report["outputs"].append(str(path))

    try:
        report = predict()
    except BatchError as error:
        done = [file for file in files if file.labels in error.report["outputs"]]
        if done and not (cluster.shard or cluster.dry_run):
            with contextlib.suppress(VolnetError):  # the batch's own failure is the one to report
                measured(error.report, done)
        raise
    if report["finished"] and not cluster.dry_run and (not cluster.shard or all(map(_exists, files))):
        try:
            measured(report, files)
        except InputError as error:  # whose advice is for `measure`
            raise InputError(
                f"The labels are finished. Make their table with volnet measure: {error}"
            ) from None
    return report


def _exists(file: LabelFile) -> bool:
    with contextlib.suppress(InputError), open_series(file.labels, AS_STATED.secondary()):
        return True
    return False
