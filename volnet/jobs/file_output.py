"""An output that is one plain file, such as a table, which a task saves in the job's folder."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from volnet.files.atomic import move_file, saving
from volnet.files.output_file import check_file
from volnet.files.paths import real_path
from volnet.files.recipe import Recipe, Stamp
from volnet.jobs.cluster import Cluster
from volnet.jobs.staged_output import StagedOutput
from volnet.progress import Progress
from volnet.volumes import Name, VolumeName, WriteOptions
from volnet.volumes.freshness import sampled
from volnet.volumes.inputs import input_paths
from volnet.volumes.partial import Partial, PartialVolume
from volnet.volumes.source import file_stamps


class FileOutput(StagedOutput):
    """`source` gives the file that the task saved. That holds the fingerprint of `partial.stamp`, and
    `stamp_of` finds it there again.
    """

    def __init__(
        self,
        path: Path,
        recipe: Recipe,
        source: Callable[[], Path],
        stamp_of: Callable[[Path], Stamp],
        protected: Sequence[Name | None],
        overwrite: bool,
        cluster: Cluster,
    ) -> None:
        target = VolumeName(text=str(path), location=str(path))
        super().__init__(target, sampled(recipe), WriteOptions(overwrite=overwrite), cluster)
        self.path, self._source, self._stamp_of = path, source, stamp_of
        self._inputs, self._packed = input_paths(protected), self.folder / "packed"

    def published(self) -> Stamp | None:
        return self._stamp_of(self.path) if self.path.is_file() and self.path.stat().st_size else None

    def check(self) -> None:
        check_file(self.path, self._inputs)

    def signature(self) -> str:
        return file_stamps([self.path])

    def decide(self, partial: Partial | None) -> Partial | None:
        # Version 1 noted a volume of one voxel for a file, and not what --overwrite had given up.
        if isinstance(partial, PartialVolume) and partial.begun and self.path.is_file():
            partial.replaces = partial.replaces or self.signature()
        return super().decide(partial)

    def size(self, blocks: int) -> tuple[int, int]:
        return 0, 1  # its bytes are counted by the stage that saves it

    def _finish(self, progress: Progress) -> None:
        self.flush(1)
        with self._source().open("rb") as source, saving(self._packed) as file:
            shutil.copyfileobj(source, file)
            if self.path.is_file():  # what was private stays so
                shutil.copymode(self.path, file.name)

    def _put_in_place(self, progress: Progress) -> None:
        if self._packed.exists():
            move_file(self._packed, real_path(self.path), self.folder)

    def _is_half_published(self) -> bool:
        return not self._packed.exists()
