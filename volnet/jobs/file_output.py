"""An output that is one plain file, such as a table, which a task saves in the job's folder."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from volnet.files.atomic import saving
from volnet.files.output_file import check_file
from volnet.files.recipe import Recipe, Stamp
from volnet.jobs.job import Job
from volnet.jobs.output import StagedOutput
from volnet.progress import Progress
from volnet.volumes import Name, VolumeName, WriteOptions
from volnet.volumes.freshness import sampled
from volnet.volumes.inputs import input_paths
from volnet.volumes.partial import Partial
from volnet.volumes.writer import FlatWriter


class _Writer(FlatWriter):
    """Stages nothing before the end, and then a copy of the file that `source` gives."""

    source: Callable[[], Path]

    @property
    def staged(self) -> Path:
        return self.packed

    def open(self, *, fresh: bool) -> None:
        pass

    def finish(self, progress: Progress) -> None:
        with self.source().open("rb") as source, saving(self.staged) as file:
            shutil.copyfileobj(source, file)


class FileOutput(StagedOutput):
    """A task writes it with `job.saving(saved_as)`, and puts the fingerprint of `partial.stamp` in it.

    `stamp_of` finds that there again. `protected` names the job's inputs.
    """

    def __init__(
        self,
        job: Job,
        path: Path,
        *,
        recipe: Recipe,
        saved_as: str,
        stamp_of: Callable[[Path], Stamp],
        protected: Sequence[Name | None],
        overwrite: bool,
    ) -> None:
        writer = _Writer(VolumeName(text=str(path), location=str(path)), WriteOptions(overwrite=overwrite))
        writer.source = lambda: job.folder / saved_as
        super().__init__(writer, sampled(recipe), job.cluster)
        self.path, self._stamp_of, self._inputs = path, stamp_of, input_paths(protected)

    def published(self) -> Stamp | None:
        return self._stamp_of(self.path) if self.path.is_file() and self.path.stat().st_size else None

    def check(self) -> None:
        check_file(self.path, self._inputs)

    def decide(self, partial: Partial | None) -> Partial | None:
        # Version 1 noted a volume of one voxel for a file, and not what --overwrite had given up.
        if partial and partial.info:
            partial.info = None
            if partial.begun and self.path.is_file():
                partial.replaces = partial.replaces or self.signature()
        return super().decide(partial)
