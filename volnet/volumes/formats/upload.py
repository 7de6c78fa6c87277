"""Put a staged store at its address, so that no reader takes half an array for whole.

    begin    mark the address, and delete what is there, its metadata first
    send     any process uploads any of the chunks
    finish   upload the chunks that are still missing and then the metadata, and take the mark away

Each step can be repeated. The mark says that chunks without metadata are volnet's, and which job's.
"""

import json
import platform
from collections.abc import Iterable, Iterator
from pathlib import Path

from volnet.files.atomic import write_json
from volnet.files.recipe import fingerprint
from volnet.progress import Progress, Update
from volnet.volumes.formats.store import Store, wait
from volnet.volumes.formats.store_files import UPLOADING, files_under, is_chunk_file

_FILES_AT_ONCE, _BYTES_AT_ONCE = 32, 32 << 20


class Upload:
    """That of the job in `folder`, which other machines see too if it `is_shared`."""

    def __init__(self, store: Store, folder: Path, *, is_shared: bool) -> None:
        self.store, self._doomed = store, folder / "replaced"
        self._mark = {"job": fingerprint(str(folder), is_shared or platform.node())}
        self._doing = f"upload to {store.location}"

    def present(self) -> list[str]:
        return [key.decode() for key in wait(self.store.keys().list(), f"list {self.store.location}")]

    def is_own(self) -> bool | None:
        """Whether this job marked the address, or None if none has."""
        return None if (mark := self.store.json(UPLOADING)) is None else mark == self._mark

    def is_begun(self) -> bool:
        return self._doomed.exists()

    def forget(self) -> None:
        """Have the next `begin` delete what has been sent."""
        self._doomed.unlink(missing_ok=True)

    def begin(self) -> None:
        keys = self.store.keys()
        if not self.is_begun():  # a repeat deletes no more than was checked
            write_json(self._doomed, [key for key in self.present() if key != UPLOADING])
        wait(keys.write(UPLOADING, json.dumps(self._mark)), self._doing)
        doomed = json.loads(self._doomed.read_bytes())
        chunks = list(filter(is_chunk_file, doomed))
        batches = (chunks[at : at + _FILES_AT_ONCE] for at in range(0, len(chunks), _FILES_AT_ONCE))
        for batch in (*([key] for key in _metadata(doomed)), *batches):
            for future in [keys.write(key, None) for key in batch]:
                wait(future, self._doing)
        write_json(self._doomed, [])

    def send(self, staged: Path, files: Iterable[str]) -> Iterator[int]:
        """Upload some files, and give the size of each batch as it ends."""
        keys = self.store.keys()
        for batch in _batches(staged, files):
            for future in [keys.write(key, (staged / key).read_bytes()) for key in batch]:
                wait(future, self._doing)
            yield len(batch)

    def finish(self, staged: Path, progress: Progress) -> None:
        is_resumed = self.is_own()  # or what is there may be another job's
        self.begin()
        files, present, done = list(files_under(staged)), set(self.present() if is_resumed else ()), 0
        missing = [key for key in files if is_chunk_file(key) and key not in present]
        for count in self.send(staged, missing):
            progress(Update("Uploading", done := done + count, len(missing), "files"))
        for key in _metadata(files):
            sum(self.send(staged, [key]))
        wait(self.store.keys().write(UPLOADING, None), self._doing)


def _metadata(keys: Iterable[str]) -> list[str]:
    """The deepest first."""
    return sorted((key for key in keys if not is_chunk_file(key)), key=lambda key: -key.count("/"))


def _batches(staged: Path, files: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    held = 0
    for key in files:
        size = (staged / key).stat().st_size
        if batch and (len(batch) == _FILES_AT_ONCE or held + size > _BYTES_AT_ONCE):
            yield batch
            batch, held = [], 0
        batch.append(key)
        held += size
    if batch:
        yield batch
