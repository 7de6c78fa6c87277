"""Writing TIFF: as ImageJ's where that can hold the volume, else as OME-TIFF, else as plain pages."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from volnet.files.atomic import move_file, sync
from volnet.progress import Progress, Update
from volnet.volumes.formats.tiff import RECORD_TAG
from volnet.volumes.metadata import make_record
from volnet.volumes.writer import FlatWriter

CLASSIC_BYTES = 2**32 - 2**26  # what fits under 32-bit offsets, with room for the pages' headers


class Writer(FlatWriter):
    title = "TIFF"
    dtypes = (
        "uint8",
        "int8",
        "uint16",
        "int16",
        "uint32",
        "int32",
        "uint64",
        "int64",
        "float16",
        "float32",
        "float64",
    )
    accepts = ("compression",)

    @property
    def _big(self) -> bool:
        return self.info.nbytes > CLASSIC_BYTES or self.path.suffix.lower() in (".btf", ".tf8")

    @property
    def _flavour(self) -> str:
        dtype, colour = self.info.dtype.name, self.info.colour
        fits = (
            (dtype == "uint8" and self.info.channels == 3)
            if colour
            else dtype in ("uint8", "uint16", "float32")
        )
        # tifffile takes a last axis of 1 in an ImageJ stack for samples.
        if fits and self.info.shape[2] > 1 and not self._big and ".ome." not in self.path.name.lower():
            return "imagej"
        return "plain" if dtype in ("uint64", "int64", "float16") else "ome"

    @property
    def axes(self) -> str:
        if not self.info.channels:
            return "zyx"
        return "zyxc" if self.info.colour else "zcyx" if self._flavour == "imagej" else "czyx"

    def _save(self, path: Path, pages: Any = None, **options: Any) -> None:
        info, flavour = self.info, self._flavour
        sizes = dict(zip("czyx", (info.channels or 1, *info.shape), strict=True))
        metadata: dict[str, Any] = {"axes": self.axes.upper().replace("XC", "XS")}
        if (size := info.voxel_size) and flavour == "imagej":
            metadata |= {"unit": "nm", "spacing": size[0]}
            origin = zip("zyx", info.offset or (), size, strict=False)
            metadata |= {f"{axis}origin": -start / length for axis, start, length in origin}
            options["resolution"] = (1 / size[2], 1 / size[1])
        elif size and flavour == "ome":
            for axis, length in zip("ZYX", size, strict=True):
                metadata |= {f"PhysicalSize{axis}": length, f"PhysicalSize{axis}Unit": "nm"}
        shape = [sizes[axis] for axis in self.axes]
        if flavour == "plain":  # tifffile's own description, which it would write without a last axis of 1
            options["description"] = json.dumps({"shape": shape, **metadata})
        record = json.dumps(make_record(info, self.fingerprint, "voxel_size", "offset"))
        with tifffile.TiffWriter(
            path, bigtiff=self._big, byteorder="<", imagej=flavour == "imagej", ome=flavour == "ome"
        ) as file:
            file.write(
                pages,
                shape=shape,
                dtype=info.dtype,
                photometric="rgb" if info.colour else "minisblack",
                planarconfig="contig" if info.colour else None,
                metadata=None if flavour == "plain" else metadata,
                extratags=[(RECORD_TAG, "s", 0, record, True)],
                **options,
            )

    def create(self) -> None:
        self._save(self.staged)

    def data_offset(self) -> int:
        with tifffile.TiffFile(self.staged) as file:
            return file.pages.first.dataoffsets[0]

    def finish(self, progress: Progress) -> None:
        if self.options.compression != "gzip":
            return

        def pages() -> Any:
            assert self.array
            shape = self.array.shape
            split = self.axes.index("y")
            for done, at in enumerate(np.ndindex(shape[:split]), 1):
                index = (*(slice(k, k + 1) for k in at), *(slice(0, size) for size in shape[split:]))
                yield self.array.read(index).reshape(shape[split:])
                progress(Update("Packing", done, int(np.prod(shape[:split])), "pages"))

        self._save(self.folder / "packed", pages(), compression="zlib", compressionargs={"level": 1})
        sync(self.folder / "packed")

    def publish(self, progress: Progress) -> None:
        if (whole := self.folder / "packed" if self.options.compression == "gzip" else self.staged).exists():
            move_file(whole, self.path, self.folder)
