"""Metadata that several formats share: units of length, names of axes, and volnet's own record."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from volnet.files.recipe import plain
from volnet.files.records import RecordFormat
from volnet.geometry import spacing
from volnet.volumes.source import Source
from volnet.volumes.volume import VolumeInfo

RECORD = RecordFormat(version=1, remedy="Remove it, or write the array again.")

# Attributes that other programs read and write too, and so stand beside the record where a format allows.
SHARED_ATTRS = (
    "offsets",
    "method",
    "threshold",
    "quantile",
    "favour_small",
    "background",
    "min_size",
    "unpredicted",
)

_GEOMETRY = ("voxel_size", "offset", "ome_origin")
_AXIS_WORDS = {"channel": "c", "channels": "c", "ch": "c", "offset": "c", "time": "t"}
_NANOMETRES = {
    1e-3: "pm picometer",
    0.1: "a å \\u00c5 \\u212b angstrom ångström",
    1.0: "nm nanometer",
    1e3: "um µm μm \\u00b5m \\u03bcm micron micrometer mikrometer",
    1e6: "mm millimeter",
    1e7: "cm centimeter",
    1e9: "m meter",
}


def nanometres(length: Any, unit: Any) -> float | None:
    """A length in nm, or None where the unit is none of length, such as "pixel"."""
    word = str(unit).strip().lower().replace("metre", "meter").removesuffix("s")
    factor = next((factor for factor, words in _NANOMETRES.items() if word in words.split()), None)
    # Rounding takes 0.004 µm to 4 nm and not to 4.000000000000001.
    return None if factor is None or length is None else float(f"{float(length) * factor:.12g}")


def lengths(values: Any, units: Any = "nm") -> list[float | None] | None:
    """An attribute that should be a list of lengths, in nm. `units` is one for all, or one each."""
    with contextlib.suppress(TypeError, ValueError):
        values = values if isinstance(values, list) else [values] * 3
        units = [units] * len(values) if isinstance(units, str) else list(units)
        # funlib gives a channel axis no voxel size, and some of its files no unit either.
        found = [
            nanometres(value, unit or "nm") for value, unit in zip(values, units[-len(values) :], strict=True)
        ]
        return found if any(length is not None for length in found) else None
    return None


def apply_usual(source: Source, attrs: Mapping[str, Any], names: Any) -> None:
    """Take the axes, and the geometry as CREMI and funlib state it: in nm, unless `units` says."""
    units, offset = attrs.get("units", attrs.get("unit", "nm")), attrs.get("offset")
    source.axes = axis_letters(attrs.get("axis_names") or names, len(source.shape))
    source.scale = lengths(attrs.get("voxel_size", attrs.get("resolution")), units)
    source.origin = lengths(offset, units) if isinstance(offset, list) else None


def apply_imagej(source: Source, attrs: Mapping[str, Any]) -> None:
    """Take the axes and geometry of an array that Fiji exported with ImageJ's metadata, if it is one."""
    if "pixelWidth" not in attrs:
        return
    # Fiji stores t, z, c, y, x, and leaves out those of the first three that have size 1.
    counts = {"t": "numFrames", "z": "numSlices", "c": "numChannels"}
    source.axes = "".join(axis for axis, key in counts.items() if attrs.get(key, 1) > 1) + "yx"
    if len(source.axes) != (rank := len(source.shape)):
        source.axes = ("tzcyx" if rank > 3 else "zyx")[-rank:]
    steps = {"z": "pixelDepth", "y": "pixelHeight", "x": "pixelWidth"}
    sizes = {axis: nanometres(attrs.get(key), attrs.get("pixelUnit")) for axis, key in steps.items()}
    calibrate(source, sizes, {axis: attrs.get(f"{axis}Origin", 0) for axis in "zyx"})


def calibrate(source: Source, sizes: Mapping[str, float | None], zero: Mapping[str, float]) -> None:
    """Take the voxel size in nm, and ImageJ's origin, which is the pixel at which coordinates are 0."""
    axes = source.axes or "zyx"
    source.scale = [sizes.get(axis) for axis in axes]
    origin = [-zero.get(axis, 0) * (sizes.get(axis) or 1) for axis in axes]
    source.origin = origin if any(origin) else None


def bigdataviewer_scale(container: Path, setup: int, factors: Any) -> list[float | None] | None:
    """The voxel size of a view setup's level that is coarser by `factors` (x first), in nm and z first.

    Only the XML file beside the HDF5 file or N5 store states its unit.
    """
    if not factors or not (path := container.with_suffix(".xml")).is_file():
        return None
    for view in ElementTree.parse(path).iter("ViewSetup"):
        if view.findtext("id", "").strip() == str(setup) and (size := view.findtext("voxelSize/size")):
            sizes = np.array(size.split(), float) * factors
            return lengths(sizes[::-1].tolist(), view.findtext("voxelSize/unit") or "pixel")
    return None


def axis_letters(names: Any, count: int) -> str | None:
    """The letters of `count` axes that a file names, such as `["c^", "z", "y", "x"]`, if all are known."""
    words = [str(name).lower().rstrip("^'") for name in names] if isinstance(names, Iterable) else []
    letters = [_AXIS_WORDS.get(word, word) for word in words]
    return "".join(letters) if len(letters) == count and set(letters) <= set("tczyx") else None


def stored_axes(info: VolumeInfo) -> str:
    return "czyx" if info.channels else "zyx"


def shared_attrs(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: plain(attrs[key]) for key in SHARED_ATTRS if attrs.get(key) is not None}


def make_record(info: VolumeInfo, fingerprint: str, *geometry: str) -> dict[str, Any]:
    """What volnet notes with an array. `geometry` names those fields that the format cannot hold itself."""
    if info.offset == (0, 0, 0):  # formats that must state an offset say this where none is known
        geometry = (*geometry, "offset")
    if info.ome_origin:
        geometry = (*geometry, "ome_origin")
    fields = {key: getattr(info.frame, key) for key in ("attrs", "colour", *geometry)}
    return plain({"version": RECORD.version, "fingerprint": fingerprint, **fields})


def read_record(stored: Any, name: object) -> dict[str, Any]:
    """Check a record, given as JSON or as a mapping. An array that volnet did not write has an empty one."""

    def parse(record: dict[str, Any]) -> dict[str, Any]:
        places = {key: spacing(record[key]) for key in _GEOMETRY if record.get(key)}
        return record | places | {key: dict(record.get(key, {})) for key in ("attrs", "recipe")}

    return {} if stored is None else RECORD.read(stored, f"{name}: volnet's record of this array", parse)
