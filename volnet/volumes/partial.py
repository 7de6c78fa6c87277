"""The folder beside an unfinished output, which says what it is to become and how far it is."""

import contextlib
import glob
import json
import math
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from volnet.errors import InputError
from volnet.files.atomic import DRAFT, saving, write_json
from volnet.files.locks import lock_beside
from volnet.files.recipe import Stamp, fingerprint, plain
from volnet.files.records import Fields, RecordFormat
from volnet.geometry import Triple, triple
from volnet.machine import cache_folder
from volnet.volumes.names import VolumeName, enclosing_store
from volnet.volumes.volume import VolumeInfo

DEFAULT_DATASET = "/main"
_MARK = ".volnet"
"""Made first in a job's folder and deleted last, so that a folder without it is the user's."""
_ENTRIES = ("state", "crew", "staged", "store", "slices", "packed", "arriving", "replaced")


def _from_version_1(fields: Fields) -> Fields:
    written, stamp = fields.pop("written"), {"fingerprint": fields.pop("fingerprint")}
    share = min(written / math.prod(fields["info"]["shape"]), 1.0)
    return fields | {"stamp": stamp, "begun": written > 0, "share_done": share}


_FORMAT = RecordFormat(2, "Delete its folder.", migrations={1: _from_version_1})


@dataclass
class Partial:
    """`job.json`. Work that is `begun` is kept, and a `whole` output has only to be put in place.

    `replaces` stands for what `--overwrite` gave up when the job began, so that it can be finished without.
    Only a volume has `info`, `chunks` and `dataset`. `folder` is where it lies, and is not stored.
    """

    stamp: Stamp
    scratch: str = ""
    replaces: str | None = None
    begun: bool = False
    share_done: float = 0.0
    whole: bool = False
    info: VolumeInfo | None = None
    chunks: Triple = (1, 1, 1)
    dataset: str | None = None
    folder: Path = field(default=Path(), compare=False)

    @property
    def staging(self) -> Path:
        """Where its bulky files are."""
        return Path(self.scratch) if self.scratch else self.folder / "staged"

    def save(self) -> None:
        write_json(self.folder / "job.json", {"version": _FORMAT.version, **plain(self)})


class UnfinishedError(InputError):
    """An output that is still being written was named as an input."""

    def __init__(self, name: object, job: Partial) -> None:
        super().__init__(
            f"{name} is unfinished: {int(100 * job.share_done)}% of it is written. "
            "Wait for the command that writes it, or repeat that command to finish it."
        )
        self.job = job


def place_of(name: VolumeName) -> str:
    """One spelling for all the names of a file, a store or a folder of slices."""
    return name.location if name.remote else os.path.realpath(name.path.parent if name.is_glob else name.path)


def job_folder(name: VolumeName, scratch: Path | str | None = None) -> Path:
    """`out.h5.partial` for `out.h5`. Arrays within one file or store each add a digest of their path.

    Where the user has something of that name, it is `out.h5.volnet-partial`.
    An address has no folder beside it, so its job is under `scratch`, where it last was, or in the cache.
    """
    place = place_of(name)
    if name.remote:
        pointer = _pointer(name)
        if scratch:
            return Path(scratch).expanduser().resolve() / f"volnet-{pointer.stem}.partial"
        if pointer.is_file() and (last := Path(os.fsdecode(pointer.read_bytes()))).is_dir():
            return last
        return pointer.with_suffix(".partial")
    root = _root(name)  # outside the store, whose readers would list a stray folder
    inside = place.removeprefix(str(root)) + ("" if name.dataset == DEFAULT_DATASET else name.dataset or "")
    usual = root.parent / f"{_stem(root)}{'.' + fingerprint(inside)[:8] if inside else ''}.partial"
    other = usual.with_suffix(".volnet-partial")
    return other if other.exists() or _is_the_users(usual) else usual


def _root(name: VolumeName) -> Path:
    """The file, the folder of slices or the whole store that holds a local volume."""
    store = enclosing_store(place := place_of(name))
    return Path(store[1] if store else place)


def publishing_lock(name: VolumeName, folder: Path) -> Path:
    """Held while anything is put into one file or store. `folder` is the job's."""
    return lock_beside(folder if name.remote else folder.with_name(_stem(_root(name))), "publish")


def _is_the_users(folder: Path) -> bool:
    try:
        entries = os.listdir(folder)  # noqa: PTH208
    except FileNotFoundError:  # another shard may have made it since, so it is not looked for again
        return folder.is_symlink()
    except OSError:
        return os.path.lexists(folder)
    if _MARK in entries or not (entries or folder.is_symlink()):
        return False
    try:  # the first release left no mark
        return not {"version", "fingerprint", "info"} <= json.loads((folder / "job.json").read_bytes()).keys()
    except (OSError, ValueError, AttributeError):
        return True


def make_folder(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARK).touch()
    (folder / "state").mkdir(exist_ok=True)


def _pointer(name: VolumeName) -> Path:
    return cache_folder() / "uploads" / f"{fingerprint(place_of(name))[:16]}.path"


def point_to_job(name: VolumeName, folder: Path) -> None:
    """Note where the job of an address is, so that the address alone finds it."""
    with saving(_pointer(name)) as file:
        file.write(os.fsencode(folder))


def _stem(path: Path) -> str:
    """The file's name, or a digest of one too long to take an ending."""
    return path.name if len(os.fsencode(path.name)) <= 220 else fingerprint(path.name)


def read_partial(folder: Path) -> Partial | None:
    def parse(fields: Fields) -> Partial:
        del fields["version"]
        stamp, info = Stamp(**fields.pop("stamp")), fields.pop("info")
        chunks = triple(fields.pop("chunks", 1))
        return Partial(stamp, info=info and VolumeInfo(**info), chunks=chunks, folder=folder, **fields)

    try:
        return _FORMAT.read((folder / "job.json").read_bytes(), folder / "job.json", parse)
    except (FileNotFoundError, NotADirectoryError):
        return None


def find_job(name: VolumeName) -> Partial | None:
    """The unfinished volume of this name. Without a dataset, any in the same file counts."""
    folders = [job_folder(name)]
    if not (name.remote or name.dataset or name.path.exists()):
        beside = folders[0].parent.glob(f"{glob.escape(folders[0].stem)}.{'[0-9a-f]' * 8}.*partial")
        folders += [path for path in beside if not _is_the_users(path)]
    return next((partial for partial in map(read_partial, folders) if partial and partial.info), None)


def scratch_folder(folder: Path, scratch: Path | str) -> Path:
    """Where under --scratch the job in `folder` stages its blocks."""
    return Path(scratch).expanduser().resolve() / f"volnet-{fingerprint(str(folder))[:16]}"


def discard(folder: Path, scratch: str | None) -> None:
    """Delete a job, with its blocks under `scratch` or where its note says, but nothing of the user's.

    Its note goes first, so that a kill leaves no job that lacks its blocks.
    """
    if partial := read_partial(folder):
        (folder / _MARK).touch()
        (folder / "job.json").unlink()
    earlier = str(Path(partial.scratch).parent) if partial and partial.scratch else None
    for place in filter(None, (scratch, earlier)):
        shutil.rmtree(scratch_folder(folder, place), ignore_errors=True)
    for path in [*(folder / name for name in _ENTRIES), *folder.glob(f".*{DRAFT}"), *folder.glob(".*.draft")]:
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            path.unlink()
    with contextlib.suppress(OSError):
        if not any((folder / name).exists() for name in _ENTRIES):
            (folder / _MARK).unlink(missing_ok=True)
            folder.rmdir()
