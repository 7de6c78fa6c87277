"""Reading HDF5, with the attributes of CREMI, funlib, ilastik and Fiji; MATLAB, BigDataViewer, Imaris."""

import contextlib
import errno
import json
import os
import re
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from volnet.errors import InputError, did_you_mean
from volnet.files.locks import NO_LOCKS
from volnet.geometry import format_shape
from volnet.volumes.formats import bigdataviewer
from volnet.volumes.formats.hdf5_parts import check_parts, open_dataset
from volnet.volumes.metadata import (
    axis_letters,
    imagej_layout,
    lengths,
    read_record,
    shared_attrs,
    stated_geometry,
)
from volnet.volumes.names import VolumeName
from volnet.volumes.options import ReadOptions
from volnet.volumes.source import Index, Source
from volnet.volumes.volume import plain

STAMP_ATTR = "volnet_stamp"
_BDV = re.compile("/t[0-9]{5}/(s([0-9]+))/([0-9]+)/cells")
_IMARIS = re.compile("/DataSet/ResolutionLevel ([0-9]+)/TimePoint [0-9]+/Channel [0-9]+/Data")


def open_file(path: Path, mode: str = "r") -> h5py.File:
    try:
        return h5py.File(path, mode, rdcc_nbytes=16 << 20)
    except OSError as error:
        if error.errno in NO_LOCKS:
            return h5py.File(path, mode, locking=False)  # a cluster's file system that has no locks
        if error.errno == errno.EAGAIN or "already open" in str(error):
            raise InputError(
                f"{path} is locked: another program has it open. Close it there. If that program crashed, "
                "run h5clear -s on the file."
            ) from error
        if "truncated" in str(error):
            raise InputError(
                f"{path} is truncated: it is shorter than its header says. Copy it again."
            ) from error
        if "signature not found" in str(error):
            raise InputError(f"{path} is not an HDF5 file. Check that it is the file you meant.") from error
        raise


class _Handle:
    """A dataset that is opened again on demand, so that a writer can have the file closed."""

    def __init__(self, path: Path, dataset: str) -> None:
        self.path, self.dataset_name = path.resolve(), dataset
        self._dataset: h5py.Dataset | None = None
        self._lock = threading.RLock()
        _handles.add(self)

    def read(self, index: Index) -> np.ndarray:
        with self._lock:
            if self._dataset is None:
                self._file = open_file(self.path)
                self._dataset = open_dataset(self._file, self.dataset_name)
            return self._dataset[index]

    def close(self) -> None:
        with self._lock:
            if self._dataset is not None:
                self._dataset = None
                self._file.close()


_handles: weakref.WeakSet[_Handle] = weakref.WeakSet()


def close_readers(path: Path) -> None:
    """HDF5 cannot write to a file that this process is reading, and Windows cannot replace one."""
    for handle in list(_handles):
        if handle.path == path:
            handle.close()


def file_stamp(file: h5py.File) -> list[int]:
    """The file's size and time, as of the last change by another program than volnet.

    When volnet adds a dataset, it notes the stamp and sets the file's time to one that it notes too. So an
    output written beside its input leaves the input's identity alone, and any other change does not.
    """
    stat = os.stat(file.filename)  # noqa: PTH116
    noted = np.ravel(file.attrs.get(STAMP_ATTR, [])).tolist()
    return noted[:2] if noted[2:] == [stat.st_mtime_ns] else [stat.st_size, stat.st_mtime_ns]


def _walk(group: h5py.Group, path: str, seen: set[Any], *, links: bool) -> Iterator[tuple[str, Any]]:
    """What lies under a group, each once. A link that leads nowhere stands for itself."""
    for key in sorted(group):
        link = group.get(key, getlink=True)
        if links or isinstance(link, h5py.HardLink):
            if (item := group.get(key)) is None:
                yield f"{path}/{key}", link
            elif item not in seen:
                seen.add(item)
                yield f"{path}/{key}", item
                if isinstance(item, h5py.Group) and not key.startswith("#"):  # MATLAB's cells
                    yield from _walk(item, f"{path}/{key}", seen, links=links)


def _volumes_in(group: h5py.Group, path: str = "", *, links: bool = True) -> dict[str, str]:
    """The datasets that could be volumes, each with its shape and type."""
    found = {}
    for inside, item in _walk(group, path, {group}, links=links):
        if isinstance(item, h5py.SoftLink | h5py.ExternalLink):
            found[inside] = "a broken link"
        elif isinstance(item, h5py.Dataset) and item.ndim >= 2 and item.dtype.kind in "biuf":
            matlab = item.attrs.get("MATLAB_class")  # MATLAB keeps text and scalars as matrices
            aside = re.fullmatch("/s[0-9]+/(resolutions|subdivisions)|/Thumbnail/Data", inside)
            if matlab != b"char" and not (matlab and item.size == 1) and not aside:
                found[inside] = f"{format_shape(item.shape)} {item.dtype.name}"
    # A pyramid of BigDataViewer or Imaris stands for its finest level.
    finest = [at for at in found if re.search("/0/cells$|^/DataSet/ResolutionLevel 0/.*/Data$", at)]
    return {at: found[at] for at in finest if _BDV.fullmatch(at) or _IMARIS.fullmatch(at)} or found


def _find(file: h5py.File, name: VolumeName) -> str:
    """The path of the dataset that is meant."""
    path = name.dataset or ""
    if isinstance(group := file.get(path or "/"), h5py.Group):
        own = _volumes_in(group, path, links=False)
        found = own if set(own) - {name.besides} else _volumes_in(group, path)
        if len(found) > 1:
            found.pop(name.besides or "", None)
        if not found:
            raise InputError(f"{name} holds no dataset of numbers with two or more axes. Name another file.")
        if len(found) > 1:
            listed = [f"\n  {_quoted(f'{name.location}:{at}')}  ({about})" for at, about in found.items()]
            more = f"\n  and {len(listed) - 30} more" if len(listed) > 30 else ""
            raise InputError(f"{name} holds several datasets. Name one of them:{''.join(listed[:30])}{more}")
        (path,) = found
    if isinstance(file.get(path), h5py.Dataset):
        return path
    for step in (path[: cut.start()] for cut in re.finditer("(?<=.)(/|$)", path)):
        if file.get(step) is None:
            if link := file.get(step, getlink=True):
                target = f"{getattr(link, 'filename', name.location)}:{link.path}"
                raise InputError(f"{name}: {step} is a link to {target}, which is missing. Put it back.")
            break
    raise InputError(f'{name.location} has no dataset "{path}". {did_you_mean(path, _volumes_in(file))}')


def _quoted(name: str) -> str:
    return f"'{name}'" if " " in name else name


def _attributes(dataset: h5py.Dataset) -> dict[str, Any]:
    attrs = {}
    for key in dataset.attrs:
        with contextlib.suppress(TypeError, OSError):  # references and other types that say nothing to us
            attrs[key] = plain(dataset.attrs[key])
    return attrs


def _text(item: Any, key: str) -> str:
    """An attribute as text, which Imaris keeps as an array of characters."""
    value = np.ravel(item.attrs.get(key, "") if item is not None else "")
    return "".join(each.decode("latin-1") if isinstance(each, bytes) else str(each) for each in value).strip()


def _imaris(file: h5py.File, path: str) -> dict[str, Any]:
    """Imaris pads an image to whole chunks, and states the box that all its levels fill."""
    channel, image = file[path].parent, file.get("DataSetInfo/Image")
    padded = zip("ZYX", file[path].shape, strict=True)
    shape = tuple(min(int(_text(channel, f"ImageSize{axis}") or size), size) for axis, size in padded)
    ends = [[_text(image, f"Ext{end}{axis}") for axis in (2, 1, 0)] for end in ("Min", "Max")]
    if not all(ends[0] + ends[1]):
        return {"shape": shape}
    (low, high), unit = np.array(ends, float), (_text(image, "Unit") or "um").removeprefix("\xc2")
    scale = lengths(((high - low) / shape).tolist(), unit)
    return {"shape": shape, "scale": scale, "origin": lengths(low.tolist(), unit) if low.any() else None}


def _layout(file: h5py.File, path: str, name: VolumeName, options: ReadOptions) -> dict[str, Any]:
    """The fields of a `Source` that each program states in its own way."""
    dataset = file[path]
    attrs, shape = _attributes(dataset), dataset.shape or ()
    scale, origin = stated_geometry(attrs)
    names = attrs.get("axis_names") or attrs.get("DIMENSION_LABELS") or attrs.get("axes")
    if "axistags" in attrs:  # in the order of the stored array, and with no unit to their resolution
        names = [axis["key"] for axis in json.loads(attrs["axistags"])["axes"]]
    layout = {
        "shape": shape,
        "dtype": dataset.dtype,
        "axes": axis_letters(names, dataset.ndim),
        "scale": scale or lengths(attrs.get("element_size_um"), "um"),
        "origin": origin,
        "attrs": shared_attrs(attrs),
        "record": read_record(attrs.get("volnet"), name),
    }
    if _IMARIS.fullmatch(path):
        return layout | _imaris(file, path)
    if view := _BDV.fullmatch(path):
        # Java has no unsigned types, and so a setup that states no type keeps uint16 as int16.
        if dataset.dtype.name == "int16" and _text(file.get(view[1]), "dataType") != "int16":
            layout["dtype"] = options.stated_dtype(np.dtype("int16"), np.dtype("uint16"))
        levels = file.get(f"{view[1]}/resolutions")
        factors = None if levels is None else dict(enumerate(levels[()].tolist())).get(int(view[3]))
        layout["scale"] = bigdataviewer.voxel_size(name.path, int(view[2]), factors) or layout["scale"]
    return layout | imagej_layout(attrs, shape)


def read(name: VolumeName, options: ReadOptions) -> Source:
    with open_file(name.path) as file:
        path = _find(file, name)
        dataset, layout, handle = file[path], _layout(file, path, name, options), _Handle(name.path, path)
        check = check_parts(dataset, name, open_file)
        # A dataset that only points at other files changes when they do.
        plist = dataset.id.get_create_plist()
        others = list(
            map(plist.get_virtual_filename, range(plist.get_virtual_count() if dataset.is_virtual else 0))
        )
        others = [name.path.parent / each for each in others + [part[0] for part in dataset.external or ()]]
        stamp = [
            dataset.name,
            file_stamp(dataset.file),
            [p.stat().st_mtime_ns for p in others if p.is_file()],
        ]

        def read_region(index: Index) -> np.ndarray:
            check(index)
            return handle.read(index).astype(layout["dtype"], copy=False)

        return Source(
            read=read_region,
            stamp=lambda: stamp,
            chunks=dataset.chunks,
            dataset=path,
            close=handle.close,
            empty=not others and dataset.id.get_space_status() == h5py.h5d.SPACE_STATUS_NOT_ALLOCATED,
            **layout,
        )
