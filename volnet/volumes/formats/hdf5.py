"""HDF5, with the attributes of CREMI, funlib, ilastik and Fiji; MATLAB, BigDataViewer, Imaris."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from volnet.errors import InputError, did_you_mean
from volnet.files.recipe import plain
from volnet.geometry import format_shape
from volnet.volumes import Format, ReadOptions, VolumeName, metadata
from volnet.volumes.formats.hdf5_file import open_file, source_of
from volnet.volumes.formats.hdf5_writer import Writer
from volnet.volumes.metadata import axis_letters, lengths, read_record, shared_attrs
from volnet.volumes.source import Source, ambiguous

_BDV = re.compile("/t[0-9]{5}/(s([0-9]+))/([0-9]+)/cells")
_IMARIS = re.compile("/DataSet/ResolutionLevel ([0-9]+)/TimePoint [0-9]+/Channel [0-9]+/Data")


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
            raise ambiguous(name, "datasets", {f"{name.location}:{at}": f"({found[at]})" for at in found})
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


def _apply_imaris(source: Source, channel: h5py.Group, image: h5py.Group | None) -> None:
    """Imaris pads an image to whole chunks, and states the box that all its levels fill."""
    padded = zip("ZYX", source.shape, strict=True)
    source.shape = tuple(min(int(_text(channel, f"ImageSize{axis}") or size), size) for axis, size in padded)
    ends = [[_text(image, f"Ext{end}{axis}") for axis in (2, 1, 0)] for end in ("Min", "Max")]
    if all(ends[0] + ends[1]):
        (low, high), unit = np.array(ends, float), (_text(image, "Unit") or "um").removeprefix("\xc2")
        source.scale = lengths(((high - low) / source.shape).tolist(), unit)
        source.origin = lengths(low.tolist(), unit) if low.any() else None


def read(name: VolumeName, options: ReadOptions) -> Source:
    with open_file(name.path) as file:
        dataset = file[path := _find(file, name)]
        source, attrs = source_of(dataset, path, name), _attributes(dataset)
        source.attrs, source.record = shared_attrs(attrs), read_record(attrs.get("volnet"), name)
        metadata.apply_usual(source, attrs, attrs.get("DIMENSION_LABELS") or attrs.get("axes"))
        source.scale = source.scale or lengths(attrs.get("element_size_um"), "um")
        if "axistags" in attrs:  # in the order of the stored array, and with no unit to their resolution
            names = [axis["key"] for axis in json.loads(attrs["axistags"])["axes"]]
            source.axes = axis_letters(names, dataset.ndim)
        if _IMARIS.fullmatch(path):
            _apply_imaris(source, dataset.parent, file.get("DataSetInfo/Image"))
        if view := _BDV.fullmatch(path):
            # Java has no unsigned types, and so a setup that states no type keeps uint16 as int16.
            if dataset.dtype.name == "int16" and _text(file.get(view[1]), "dataType") != "int16":
                source.dtype = options.stated_dtype(np.dtype("int16"), np.dtype("uint16"))
            levels = file.get(f"{view[1]}/resolutions")
            factors = None if levels is None else dict(enumerate(levels[()].tolist())).get(int(view[3]))
            source.scale = metadata.bigdataviewer_scale(name.path, int(view[2]), factors) or source.scale
        metadata.apply_imagej(source, attrs)
        return source


FORMAT = Format(
    "hdf5",
    read,
    Writer,
    suffixes=(".h5", ".hdf5", ".hdf", ".he5", ".mat", ".ims"),
    marks=[(0, b"\x89HDF\r\n"), (512, b"\x89HDF\r\n"), (0, b"MATLAB")],  # MATLAB's header has 512 bytes
    has_datasets=True,
)
