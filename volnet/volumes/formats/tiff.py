"""Plain, ImageJ and OME TIFF. Only the strips or tiles in a region are decoded."""

import contextlib
import html
import itertools
import json
import logging
import math
import re
import struct
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

import numpy as np

from volnet.errors import InputError, import_extra
from volnet.files.atomic import sync
from volnet.files.paths import real_path
from volnet.geometry import format_shape
from volnet.progress import Progress, Update
from volnet.volumes import FlatArray, Format, VolumeName
from volnet.volumes.cutting import chunks_in
from volnet.volumes.metadata import calibrate, nanometres, read_record
from volnet.volumes.options import DTYPES, ReadOptions
from volnet.volumes.source import Index, Source, truncated
from volnet.volumes.writer import FlatWriter

if TYPE_CHECKING:
    from tifffile import TiffFile

log = logging.getLogger(__name__)

# tifffile logs what it finds wrong and reads on. The checks here refuse those files, with one message.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

RECORD_TAG = 65021  # in the range that TIFF leaves for private use
CLASSIC_BYTES = 2**32 - 2**26  # what fits under 32-bit offsets, with space for the pages' headers
IMAGEJ_DTYPES = ("uint8", "uint16", "float32")
IMAGEJ_LABELS = ("uint32", "int32")  # which ImageJ never writes, but opens as floats, exact up to 2**24
GREATEST_RATIOS = {1: 1, 5: 3000, 8: 1100, 32946: 1100, 32773: 130}  # none, LZW, deflate twice, PackBits


def read(name: VolumeName, options: ReadOptions) -> Source:
    import tifffile

    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(tifffile.TiffFile(name.path))
        if _is_split_off(file):
            vars(file).update(is_imagej=False, is_shaped=False, is_ome=False)
        shape, letters, series = _stack(file, name)
        first, offset = series[0].keyframe, series[0].dataoffset if len(series) == 1 else None
        if first.dtype is None:
            raise ValueError(f"samples of {first.bitspersample} bits are not supported")
        if offset is not None and first.is_final and first.parent is file:
            source = FlatArray(name.path, shape, first.dtype.newbyteorder(file.byteorder), offset).source()
        else:
            pages = _Pages([page for each in series for page in each.pages], shape, name)
            source = Source(shape, first.dtype, pages.read, chunks=pages.chunks, close=file.close)
        imagej, stored = file.imagej_metadata or {}, source.read
        # ImageJ adds 32768 to signed values.
        is_signed = first.dtype == np.uint16 and [*map(imagej.get, ("cf", "c0", "c1"))] == [0, -32768, 1]
        if is_signed and options.stated_dtype(first.dtype, np.dtype(np.int16)) == np.int16:
            source.dtype, source.read = np.dtype(np.int16), lambda index: stored(index) ^ 32768
        source.axes = _axes(letters, shape)
        source.colour = "S" in letters and first.photometric in (2, 6)  # RGB, or JPEG's YCbCr, read as RGB
        if source.colour and letters == "SYX" and file.is_shaped and not options.axes:
            log.info(
                f"{name} is read as {shape[0]} sections, though marked as colour. Give --axes cyx if it is."
            )
            source.axes, source.colour = "zyx", False
        elif letters == "CYX" and shape[0] > 4 and not options.axes and RECORD_TAG not in first.tags:
            log.info(
                f"{name} says that its {shape[0]} images are channels. Give --axes zyx if they are sections."
            )
        calibrate(source, _voxel_size(file, first), {a: float(imagej.get(f"{a}origin", 0)) for a in "zyx"})
        if "fingerprint" in (record := str(first.tags.valueof(RECORD_TAG))):
            source.record = read_record(record, name)
        if source.chunks:  # its pages are read through the file
            on_failure.pop_all()
        return source


def _is_split_off(file: "TiffFile") -> bool:
    """Whether it is one page that kept the description of its stack, as tiffsplit leaves it."""
    if len(file.pages) != 1:
        return False
    page, text = file.pages.first, file.pages.first.description
    if file.is_ome:
        counts = re.findall('Size[ZCT]="([0-9]+)"', text)[:3] * ("FileName=" not in text)
        several = math.prod(map(int, counts)) > page.samplesperpixel * page.imagedepth
    else:
        shaped = re.search(r'"shape": \[([0-9, ]+)\]', text)
        claimed = math.prod(map(int, shaped[1].split(","))) if shaped else 0
        several = claimed > page.size or bool(re.search("(?m)^images=(?!1$)", text))
    # ImageJ's large stacks have one page too, but more images follow its own.
    end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
    return several and (page.compression != 1 or page.offset >= end or end == file.filehandle.size)


def _stack(file: "TiffFile", name: VolumeName) -> tuple[tuple[int, ...], str, list[Any]]:
    """The volume's shape, tifffile's letters for its axes, and the series that make it up."""
    incomplete = truncated(name, "it lacks pages that it says it has")
    if not len(file.pages):
        raise incomplete
    handle, layout = file.filehandle, file.tiff
    handle.seek(file.pages.next_page_offset or handle.size)
    link = handle.read(layout.offsetsize)
    if len(link) < layout.offsetsize or struct.unpack(layout.offsetformat, link)[0]:
        raise incomplete
    series = [each for each in file.series if not each.keyframe.is_reduced] or list(file.series)
    first = series[0]
    claimed = math.prod(file.shaped_metadata[0].get("shape", ())) if file.shaped_metadata else 0
    images = (file.imagej_metadata or {}).get("images", 0) * first.keyframe.size
    if max(claimed, images) > first.size:
        raise incomplete
    if len(series) == 1:
        return tuple(first.shape), first.axes, series
    # Pages that were appended one by one are each a series.
    for each in series:
        if (each.shape, each.dtype) != (first.shape, first.dtype) or len(each.pages) > 1:
            raise InputError(
                f"{name} holds {len(series)} separate images, among them {format_shape(first.shape)} "
                f"{first.dtype} and {format_shape((series[1] if each is first else each).shape)} "
                f"{each.dtype}. Save the volume in a file of its own."
            )
    return (len(series), *first.keyframe.shape), "I" + first.keyframe.axes, series


def _axes(letters: str, shape: tuple[int, ...]) -> str | None:
    """Our letters for tifffile's. Axes that the file does not name are sections, and then channels."""
    known = {"Z": "z", "Y": "y", "X": "x", "C": "c", "S": "c", "T": "t"}
    if set(letters) <= set("QIYX") and not (letters.endswith("YX") and len(letters) <= 3):
        return None  # an array saved as it was
    free = [axis for axis in "cz" if axis not in map(known.get, letters)]
    axes = ""
    for letter, size in zip(letters[::-1], shape[::-1], strict=True):
        axes = (known.get(letter) or (free.pop() if free and size > 1 else "t")) + axes
    return axes


def _voxel_size(file: "TiffFile", page: Any) -> dict[str, float | None]:
    """In nm, by axis. Plain TIFF's dots per inch are for printers, and ignored."""
    if file.is_ome:
        pixels = ElementTree.fromstring(file.ome_metadata or "").find(".//{*}Pixels")
        stated = {} if pixels is None else pixels.attrib
        keys = {axis: f"PhysicalSize{axis.upper()}" for axis in "zyx"}
        return {axis: nanometres(stated.get(at), stated.get(f"{at}Unit", "µm")) for axis, at in keys.items()}
    imagej = file.imagej_metadata or {}
    steps = {"z": imagej.get("spacing", 1)}
    for axis in "yx":
        pixels, length = page.tags.valueof(f"{axis.upper()}Resolution", (0, 1))
        steps[axis] = float(f"{length / pixels:.6g}") if pixels else None  # ImageJ keeps six digits
    return {axis: nanometres(steps[axis], imagej.get(f"{axis}unit", imagej.get("unit"))) for axis in "zyx"}


class _Pages:
    """A stack whose pages are compressed, tiled or scattered through the file.

    tifffile gives a page five axes: separate samples, depth, length, width and interleaved samples. Those
    longer than 1 are the stack's last axes that are longer than 1, and its first axes number the pages.
    """

    def __init__(self, pages: list[Any], shape: tuple[int, ...], name: VolumeName) -> None:
        if any(page is None for page in pages):
            raise InputError(f"{name} lacks some of its images. Copy it again, with any companion files.")
        self.pages, self.shape, self._lock = pages, shape, threading.Lock()
        first = pages[0].keyframe
        self.split = next(k for k in range(len(shape)) if math.prod(shape[:k]) == len(pages))
        inner = [axis for axis in range(self.split, len(shape)) if shape[axis] > 1]
        self.axis_of = dict(zip((k for k, size in enumerate(first.shaped) if size > 1), inner, strict=True))
        grain = {self.axis_of[k]: size for k, size in enumerate(_segment_shape(first)) if k in self.axis_of}
        self.chunks = [grain.get(axis, 1) for axis in range(len(shape))]
        for page in pages:
            key, held = page.keyframe, sum(page.databytecounts)
            end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
            ratio = GREATEST_RATIOS.get(key.compression, 100_000)
            sparse = 0 in page.databytecounts and key.is_tiled
            too_few = key.size * np.min(key.bitspersample) > 8 * ratio * held and not sparse
            if end > page.parent.filehandle.size or too_few:
                raise truncated(name)
        if first.compression not in (1, 8, 32946) or first.predictor > 2:
            import_extra("imagecodecs", "formats", f"The compression of {name}")

    def read(self, index: Index) -> np.ndarray:
        array = np.zeros([r.stop - r.start for r in index], self.pages[0].keyframe.dtype)
        region = [index[self.axis_of[k]] if k in self.axis_of else slice(0, 1) for k in range(5)]
        outer = itertools.product(*(range(r.start, r.stop) for r in index[: self.split]))
        for at, part in zip(outer, array.reshape(-1, *(r.stop - r.start for r in region)), strict=True):
            page = self.pages[np.ravel_multi_index(at, self.shape[: self.split]) if at else 0]
            for cell, into, within in chunks_in(region, _segment_shape(page.keyframe)):
                if (segment := self._decode(page, cell)) is not None:
                    part[into] = segment[np.newaxis][within]
        return array

    def _decode(self, page: Any, cell: tuple[int, ...]) -> np.ndarray | None:
        """A strip or a tile, unless it was never written."""
        key, handle = page.keyframe, page.parent.filehandle
        counts = [-(-size // step) for size, step in zip(key.shaped, _segment_shape(key), strict=True)]
        number = int(np.ravel_multi_index(cell, counts))
        if not page.databytecounts[number]:
            return None
        with self._lock:
            handle.open()  # an OME-TIFF's companion files are closed once they have been listed
            handle.seek(page.dataoffsets[number])
            data = handle.read(page.databytecounts[number])
        return key.decode(data, number, jpegtables=page.jpegtables, jpegheader=key.jpegheader)[0]


def _segment_shape(page: Any) -> tuple[int, ...]:
    _, _, length, width, samples = page.shaped
    if page.is_tiled:
        return 1, page.tiledepth, page.tilelength, page.tilewidth, samples
    return 1, 1, min(page.rowsperstrip or length, length), width, samples


class Writer(FlatWriter):
    """Writes ImageJ's TIFF where that can hold the volume, else OME-TIFF, else plain pages."""

    title = "TIFF"
    dtypes = tuple(DTYPES)
    accepts = ("compression",)
    holds_time = True

    @property
    def _big(self) -> bool:
        return self.info.nbytes > CLASSIC_BYTES or self.path.suffix.lower() in (".btf", ".tf8")

    @property
    def _flavour(self) -> str:
        dtype, info = self.info.dtype.name, self.info
        fits = (dtype, info.channels) == ("uint8", 3) if info.colour else dtype in IMAGEJ_DTYPES
        fits |= dtype in IMAGEJ_LABELS and not info.channels  # without Bio-Formats, Fiji ignores OME's sizes
        # tifffile takes a last axis of 1 in an ImageJ stack for samples.
        if fits and info.shape[2] > 1 and not self._big and ".ome." not in self.path.name.lower():
            return "imagej"
        return "plain" if dtype in ("uint64", "int64", "float16") else "ome"

    @property
    def axes(self) -> str:
        if not self.info.channels:
            return "zyx"
        return "zyxc" if self.info.colour else "zcyx" if self._flavour == "imagej" else "czyx"

    def _save(self, path: Path, pages: Any = None, **options: Any) -> None:
        import tifffile

        info, flavour = self.info, self._flavour
        sizes = dict(zip(info.file_axes, info.file_shape, strict=True))
        axes = info.file_axes if info.time_points else self.axes
        metadata: dict[str, Any] = {"axes": axes.upper().replace("XC", "XS")}
        if (size := info.voxel_size) and flavour == "imagej":
            metadata |= {"unit": "micron", "spacing": size[0] / 1000}  # Bio-Formats assumes that unit for z
            origin = zip("zyx", info.offset or (), size, strict=False)
            metadata |= {f"{axis}origin": -start / length for axis, start, length in origin}
            options["resolution"] = (1000 / size[2], 1000 / size[1])
        elif size and flavour == "ome":
            for axis, length in zip("ZYX", size, strict=True):
                metadata |= {f"PhysicalSize{axis}": length, f"PhysicalSize{axis}Unit": "nm"}
        shape = [sizes[axis] for axis in axes]
        if flavour == "plain":  # tifffile's own description, which it would write without a last axis of 1
            options["description"] = json.dumps({"shape": shape, **metadata})
        elif flavour == "imagej":  # not left to tifffile, which allows only the types that ImageJ writes
            options["description"] = tifffile.imagej_description(shape, rgb=info.colour, **metadata)
            options["resolutionunit"] = "NONE"
        record = json.dumps(self.record("voxel_size", "offset"))
        with tifffile.TiffWriter(path, bigtiff=self._big, byteorder="<", ome=flavour == "ome") as file:
            file.write(
                pages,
                shape=shape,
                dtype=info.dtype,
                photometric="rgb" if info.colour else "minisblack",
                planarconfig="contig" if info.colour else None,
                metadata=metadata if flavour == "ome" else None,
                extratags=[(RECORD_TAG, "s", 0, record, True)],
                **options,
            )

    def create(self) -> None:
        self._save(self.staged)

    def data_offset(self) -> int:
        import tifffile

        with tifffile.TiffFile(self.staged) as file:
            return file.pages.first.dataoffsets[0]

    @property
    def whole(self) -> Path:
        return self.packed if self.options.compression == "gzip" else self.staged

    def finish(self, progress: Progress) -> None:
        import tifffile

        def pages() -> Iterator[np.ndarray]:
            with tifffile.TiffFile(self.staged) as file:
                for done, page in enumerate(file.pages, 1):
                    yield page.asarray().view(self.info.dtype)  # tifffile tells two kinds of 64 bits apart
                    progress(Update("Packing", done, len(file.pages), "pages"))

        if self.options.compression == "gzip":
            self._save(self.packed, pages(), compression="zlib", compressionargs={"level": 1})
            sync(self.packed)


def companions(path: Path) -> list[Path]:
    """The other files over which an OME-TIFF is spread."""
    import tifffile

    with contextlib.suppress(OSError, ValueError, IndexError, struct.error), tifffile.TiffFile(path) as file:
        names = set(re.findall('FileName="([^"]+)"', file.ome_metadata or ""))
        return [real_path(path).parent / html.unescape(name) for name in names]
    return []


FORMAT = Format(
    "tiff",
    read,
    Writer,
    suffixes=(".tif", ".tiff", ".btf", ".tf8"),
    marks=[(0, mark) for mark in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")],
    side_files=companions,
    may_be_slice=True,
)
