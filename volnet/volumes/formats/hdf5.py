"""Reading HDF5, with the attributes of CREMI, funlib, ilastik and Fiji, and MATLAB's v7.3 files."""

import contextlib
import errno
import json
import os
import threading
import weakref
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from volnet.errors import InputError, did_you_mean, import_extra
from volnet.geometry import format_shape
from volnet.volumes.metadata import axis_letters, lengths, read_record, shared_attrs, stated_geometry
from volnet.volumes.names import VolumeName
from volnet.volumes.options import ReadOptions
from volnet.volumes.source import Index, Source
from volnet.volumes.volume import plain

STAMP_ATTR = "volnet_stamp"


def open_file(path: Path, mode: str = "r") -> h5py.File:
    try:
        return h5py.File(path, mode, rdcc_nbytes=16 << 20)
    except OSError as error:
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524):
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
                self._dataset = self._file[self.dataset_name]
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


def _volumes_in(group: h5py.Group) -> dict[str, str]:
    """The datasets that could be volumes, each with its shape and type."""
    found = {}

    def visit(path: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.ndim >= 2 and item.dtype.kind in "biuf":
            # MATLAB keeps cells under #refs#, and text and scalars as matrices.
            matlab = item.attrs.get("MATLAB_class")
            if not path.startswith("#") and matlab != b"char" and not (matlab and item.size == 1):
                found[item.name] = f"{format_shape(item.shape)} {item.dtype.name}"

    group.visititems(visit)
    return found


def _find(file: h5py.File, name: VolumeName) -> h5py.Dataset:
    item = file.get(name.dataset or "/")
    if isinstance(item, h5py.Dataset):
        return item
    if not isinstance(item, h5py.Group):
        hint = did_you_mean(str(name.dataset), _volumes_in(file))
        raise InputError(f'{name.location} has no dataset "{name.dataset}". {hint}')
    found = _volumes_in(item)
    if len(found) > 1:
        found.pop(name.besides or "", None)
    if not found:
        raise InputError(f"{name} holds no dataset of numbers with two or more axes. Name another file.")
    if len(found) > 1:
        listed = [f"\n  {name.location}:{path}  ({about})" for path, about in found.items()]
        more = f"\n  and {len(listed) - 30} more" if len(listed) > 30 else ""
        raise InputError(f"{name} holds several datasets. Name one of them:{''.join(listed[:30])}{more}")
    return file[next(iter(found))]


def _attributes(dataset: h5py.Dataset) -> dict[str, Any]:
    attrs = {}
    for key in dataset.attrs:
        with contextlib.suppress(TypeError, OSError):  # references and other types that say nothing to us
            attrs[key] = plain(dataset.attrs[key])
    return attrs


def _load_filters(dataset: h5py.Dataset, name: VolumeName) -> None:
    properties = dataset.id.get_create_plist()
    for number, *_, title in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            import_extra("hdf5plugin", "formats", f"{name} is compressed with a plugin filter, and")
        if not h5py.h5z.filter_avail(number):
            raise InputError(
                f"{name} needs the HDF5 filter {number} ({title.decode(errors='replace')}). "
                "Set HDF5_PLUGIN_PATH to a folder that holds it."
            )


def read(name: VolumeName, options: ReadOptions) -> Source:
    with open_file(name.path) as file:
        dataset = _find(file, name)
        _load_filters(dataset, name)
        attrs = _attributes(dataset)
        scale, origin = stated_geometry(attrs)
        axes = axis_letters(attrs.get("axis_names") or attrs.get("DIMENSION_LABELS"), dataset.ndim)
        if "axistags" in attrs:  # in the order of the stored array, and with no unit to their resolution
            axes = axis_letters([axis["key"] for axis in json.loads(attrs["axistags"])["axes"]], dataset.ndim)
        # A dataset that only points at other files changes when they do.
        others = [Path(part.file_name) for part in dataset.virtual_sources()] if dataset.is_virtual else []
        others = [name.path.parent / path for path in others if path != Path()]
        if missing := [path for path in others if not path.exists() and not Path(path.name).exists()]:
            raise InputError(f"{name} takes its voxels from {missing[0]}, which is missing. Put it back.")
        stamp = [dataset.name, file_stamp(dataset.file), [p.stat().st_mtime_ns for p in others if p.exists()]]
        handle = _Handle(
            name.path, name.dataset if name.dataset and file[name.dataset] == dataset else dataset.name
        )
        return Source(
            dataset.shape or (),
            dataset.dtype,
            handle.read,
            lambda: stamp,
            axes,
            scale or lengths(attrs.get("element_size_um"), "um"),
            origin,
            dataset.chunks,
            attrs=shared_attrs(attrs),
            record=read_record(attrs.get("volnet"), name),
            dataset=handle.dataset_name,
            close=handle.close,
        )
