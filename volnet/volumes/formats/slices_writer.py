"""Writing a folder of TIFF or PNG slices. Each bears a mark, by which volnet knows it again."""

import contextlib
import json
import os
import re
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tifffile

from volnet.errors import InputError
from volnet.files.atomic import sync, write_json
from volnet.geometry import Box
from volnet.machine import usable_cores
from volnet.progress import Progress, Update
from volnet.volumes.formats import tiff_writer
from volnet.volumes.formats.picture import PNG_DTYPES, check_png, save_png
from volnet.volumes.formats.slice_names import pictures_of
from volnet.volumes.formats.slice_records import RECORD, listing, read_records
from volnet.volumes.metadata import RECORD_VERSION, make_record
from volnet.volumes.names import VolumeName, format_of_suffix
from volnet.volumes.options import WriteOptions
from volnet.volumes.partial import place_of
from volnet.volumes.volume import VolumeInfo, fingerprint
from volnet.volumes.writer import FlatWriter


def _mark(path: Path) -> str:
    """A copy that the user has put aside under another name is theirs."""
    return f"volnet slice {fingerprint(path.name)[:8]}"


def _is_marked(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, IndexError, struct.error):
        if format_of_suffix(path.name) == "tiff":
            with tifffile.TiffFile(path) as file:
                return file.pages.first.software == _mark(path)
        with path.open("rb") as picture:
            return _mark(path).encode() in picture.read(512)
    return False


class Writer(FlatWriter):
    """Slices take the place of those that volnet wrote before, and the folder's other files stay."""

    title = "a folder of slices"

    def __init__(self, name: VolumeName, options: WriteOptions) -> None:
        super().__init__(name, options)
        self.pattern = name.path.name if name.is_glob else "*.tif"
        self.path = Path(place_of(name))
        self.png = self.pattern.lower().endswith(".png")
        if not self.png and format_of_suffix(self.pattern) != "tiff":
            raise InputError(f"{name}: slices are written as TIFF or PNG. End the name with *.tif or *.png.")
        self.dtypes = PNG_DTYPES if self.png else tiff_writer.Writer.dtypes
        self.accepts = () if self.png else ("compression",)

    def exists(self) -> bool:
        if self.path.is_file():
            raise InputError(f"{self.name} is a file, and slices go in a folder. Choose another name.")
        return bool(pictures_of(self.name))

    def replaced(self) -> list[Path]:
        """The pictures that would be read as slices. One without a number is passed over, and so can stay."""
        return [path for path in pictures_of(self.name) if re.search("[0-9]", path.stem)]

    def stamp(self) -> None:
        return None

    def refuse_losses(self) -> None:
        paths, records = self.replaced(), read_records(self.path)
        listed = listing(paths) if all(map(Path.is_file, paths)) else None
        # The first release marked no slices, and only listed them.
        unmarked = any(record.get("listing") == listed and not record.get("marked") for record in records)
        others = [] if unmarked else [path for path in paths if not _is_marked(path)]
        if not records and os.path.lexists(self.path / RECORD):
            others.append(self.path / RECORD)
        if others:
            raise InputError(
                f"{self.name} holds files that volnet did not write, such as {others[0].name}. They would be "
                "lost, or taken for slices. Move them, or choose another folder."
            )

    def is_half_published(self) -> bool:
        return (self.folder / "replaced").exists()

    def check(self, info: VolumeInfo) -> None:
        if self.png:
            check_png(self.name, info)

    def _names(self) -> list[str]:
        digits = max(len(str(self.info.shape[0] - 1)), 4)
        return [self.pattern.replace("*", f"{z:0{digits}}") for z in range(self.info.shape[0])]

    def _save(self, z: int, path: Path) -> None:
        section = self.read(Box.of((1, *self.info.shape[1:]), (z, 0, 0)))[..., 0, :, :]
        if self.png:
            return save_png(path, section, json.dumps({"version": RECORD_VERSION, "mark": _mark(path)}))
        colour = self.info.colour
        tifffile.imwrite(
            path,
            np.moveaxis(section, 0, -1) if colour else section,
            photometric="rgb" if colour else "minisblack",
            compression="zlib" if self.options.compression == "gzip" else None,
            software=_mark(path),
            metadata={"axes": "YXS" if colour else "CYX"[-section.ndim :]},
        )
        sync(path)

    def finish(self, progress: Progress) -> None:
        (self.folder / "slices").mkdir(exist_ok=True)
        paths = [self.folder / "slices" / name for name in self._names()]
        pool = ThreadPoolExecutor(usable_cores())
        try:
            for done, _ in enumerate(pool.map(self._save, range(len(paths)), paths), 1):
                progress(Update("Writing slices", done, len(paths), "slices"))
        finally:
            pool.shutdown(cancel_futures=True)

    def publish(self, progress: Progress) -> None:
        names = self._names()
        self.path.mkdir(parents=True, exist_ok=True)
        if not (note := self.folder / "replaced").exists():  # a repeat deletes no more than was judged
            write_json(
                note, {"names": [path.name for path in self.replaced()], "listing": listing(self.replaced())}
            )
        old = json.loads(note.read_bytes())
        for name in set(old["names"]) - set(names):
            (self.path / name).unlink(missing_ok=True)
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # moved before a kill
                (self.folder / "slices" / name).replace(self.path / name)
        listed = listing([self.path / name for name in names])
        others = [
            each for each in read_records(self.path) if each.get("listing") not in (old["listing"], listed)
        ]
        record = make_record(self.info, self.fingerprint, "voxel_size", "offset")
        write_json(self.path / RECORD, record | {"listing": listed, "marked": True, "others": others})
