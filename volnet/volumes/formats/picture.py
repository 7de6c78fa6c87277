"""One section as a PNG, or to read only, as a JPEG or BMP."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from volnet.errors import InputError, import_extra
from volnet.files.atomic import sync
from volnet.progress import Progress
from volnet.volumes import Format, ReadOptions, VolumeInfo
from volnet.volumes.metadata import read_record
from volnet.volumes.names import VolumeName, format_of_suffix
from volnet.volumes.source import Source, truncated
from volnet.volumes.writer import FlatWriter

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

GREATEST_RATIO = 1100  # of deflate, and more than JPEG's
_MODES = ("1", "L", "LA", "P", "I;16", "RGB", "RGBA")


def _open(path: Path) -> "ImageFile":
    """Not `Image.open`, which refuses sections as large as a microscope's. The file's length is our guard."""
    from PIL import BmpImagePlugin, JpegImagePlugin, PngImagePlugin

    with path.open("rb") as file:
        mark = file.read(2)
    kinds = {b"\xff\xd8": JpegImagePlugin.JpegImageFile, b"BM": BmpImagePlugin.BmpImageFile}
    return kinds.get(mark, PngImagePlugin.PngImageFile)(path)


def palettes_conflict(paths: Sequence[Path]) -> bool:
    """Whether an index has two colours, as when each slice's palette was optimised. Its colours are meant."""
    longest = b""
    for path in paths:
        if format_of_suffix(path.name) != FORMAT:
            return False
        with _open(path) as image:
            if image.mode != "P" or image.palette is None:
                return False
            palette = bytes(image.palette.palette)
        shorter, longest = sorted((palette, longest), key=len)
        if not longest.startswith(shorter):
            return image.format == "PNG" and not longest[0::3] == longest[1::3] == longest[2::3]
    return False


def read(name: VolumeName, options: ReadOptions, *, in_colour: bool = False) -> Source:
    with _open(name.path) as image:
        (width, height), mode, notes = image.size, image.mode, image.info.get("volnet")
        key = image.info.get("transparency")
        deep = image.format == "PNG" and mode != "I;16" and ";16" in str(image.tile[0][3])
    mode = "RGBA" if in_colour else mode
    if mode not in _MODES:
        raise InputError(f"{name} has the colour mode {mode}. Save it as grey or RGB.")
    from PIL import ImageMode

    dtype = np.dtype("u2" if deep else ImageMode.getmode(mode).typestr)
    samples = {"RGB": 3, "RGBA": 4}.get(mode, 1)
    bits = 1 if in_colour else {"1": 1, "P": 1, "L": 2}.get(mode, 8)
    if width * height * bits > 8 * GREATEST_RATIO * name.path.stat().st_size:
        raise truncated(name)

    @functools.cache
    def decode() -> np.ndarray:
        if deep:  # Pillow would keep only the high byte of each colour
            array = import_extra("imagecodecs", "formats", f"The 16-bit colour of {name}").imread(name.path)
            return array[..., [0, 0, 0, 1]] if array.shape[-1] == 2 else array
        with _open(name.path) as image:
            palette = np.reshape(image.getpalette() or [], (-1, 3)) if mode == "P" else None
            # A palette of greys stands for an image. In any other, the indices are the labels.
            grey = mode == "LA" or (palette is not None and bool((palette == palette[:, :1]).all()))
            values = np.array(image.convert("RGBA" if in_colour else "L") if grey or in_colour else image)
            if mode != "RGBA" and image.has_transparency_data:  # what is transparent was not painted
                clear = np.asarray(image.convert("RGBA"))[..., 3] == 0 if mode != "I;16" else values == key
                if mode == "P" and not grey and clear.any():
                    values[values == 0] = values[clear].min()
                values[clear] = 0
            return values

    shape, axes = ((height, width, samples), "yxc") if samples > 1 else ((height, width), "yx")
    source = Source(shape, dtype, lambda index: decode()[index].copy(), axes, close=decode.cache_clear)
    source.colour, source.record = samples > 1, read_record(notes, name)
    return source


def check_png(name: VolumeName, info: VolumeInfo) -> None:
    if info.channels and not (info.colour and info.dtype == np.uint8):
        raise InputError(
            f"{name}: PNG cannot hold {info.channels} channels. Pick one with @c=0, or write TIFF."
        )


def save_png(path: Path, section: np.ndarray, record: str | None = None) -> None:
    """Save `(y, x)`, or colours as `(c, y, x)`."""
    from PIL import Image, PngImagePlugin

    notes = PngImagePlugin.PngInfo()
    if record:
        notes.add_text("volnet", record)
    pixels = np.ascontiguousarray(np.moveaxis(section, 0, -1) if section.ndim == 3 else section)
    Image.fromarray(pixels).save(path, "PNG", pnginfo=notes, compress_level=1)
    sync(path)


class Writer(FlatWriter):
    title = "PNG"
    dtypes = ("uint8", "uint16")

    def check(self, info: VolumeInfo) -> None:
        if self.path.suffix.lower() != ".png":
            raise InputError(f"{self.name}: of the picture formats volnet writes only PNG. Use .png or .tif.")
        if info.shape[0] > 1:
            raise InputError(
                f"{self.name} can hold one of the {info.shape[0]} sections. Write 'folder/*.png' for all."
            )
        check_png(self.name, info)

    def finish(self, progress: Progress) -> None:
        record = json.dumps(self.record("voxel_size", "offset"))
        save_png(self.packed, self.read(self.info.box)[..., 0, :, :], record)

    @property
    def whole(self) -> Path:
        return self.packed


FORMAT = Format(
    "picture",
    read,
    Writer,
    suffixes=(".png", ".jpg", ".jpeg", ".bmp"),
    marks=[(0, b"\x89PNG"), (0, b"\xff\xd8\xff")],
    may_be_slice=True,
    decodes_sections=True,
)
