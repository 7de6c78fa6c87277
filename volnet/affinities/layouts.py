"""What the channels of a volume mean: volnet's layout, other tools' layouts, and stated offsets."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from volnet.errors import InputError, did_you_mean
from volnet.geometry import Triple, format_shape, triple
from volnet.options import Option

log = logging.getLogger(__name__)

Offsets = tuple[Triple, ...]

DEFAULT_OFFSETS: Offsets = ((-1, 0, 0), (0, -1, 0), (0, 0, -1))
ZNN_OFFSETS: Offsets = DEFAULT_OFFSETS[::-1]
EDGE_LAYOUTS = ("volnet", "waterz", "znn", "elf")
MAP_LAYOUTS = ("boundary", "interior")
OBJECTS = "objects"  # two channels: the foreground, and an interior map that parts the objects in it
CLASSES, UNSTATED = "classes", "unstated"  # what an imported net may say of an output that gives no objects
LAYOUTS = (*EDGE_LAYOUTS, *MAP_LAYOUTS, OBJECTS)


@dataclass(frozen=True)
class Layout:
    """How to read a volume as affinities."""

    offsets: Offsets  # of the stored channels, or of the edges to derive from a map
    inverted: bool = False  # 1 means boundary
    is_map: bool = False  # one probability for each voxel
    has_foreground: bool = False  # a channel before the map says where the objects are
    assumed: str | None = None  # the layout's name, where nothing stated it
    declared: bool = True  # whether anything said what the values mean
    binary: bool | None = None  # integers that are only 0 and 1. None leaves it to the data at hand


def check_offsets(rows: Any, where: str = "offsets") -> Offsets:
    """Offsets as triples, from a `z,y,x` (or `y,x`) row for each channel, or from such rows as text."""
    if isinstance(rows, str):
        text = re.sub(r"[\])]\s*,?\s*[\[(]", ";", re.sub(r"\s*,\s*", ",", rows)).strip("[]() ;")
        rows = [row.split(",") for row in re.split(r"[;\s]+", text)]
    try:
        table = np.array(rows, float)
    except (TypeError, ValueError):
        table = np.empty(0)
    if table.ndim != 2 or table.shape[1] not in (2, 3) or not (abs(table) < 2**31).all() or (table % 1).any():
        raise InputError(
            f"{where}: cannot read the offsets. Give whole z,y,x steps for each channel, "
            'like "-1,0,0 0,-1,0 0,0,-1".'
        )
    offsets = tuple(triple([0] * (3 - len(row)) + row) for row in table.astype(int).tolist())
    if not offsets or (0, 0, 0) in offsets or len(set(offsets)) < len(offsets):
        raise InputError(f"{where}: the offsets must differ from each other and from 0,0,0.")
    return offsets


LAYOUT = Option(
    None,
    "What the channels mean. volnet and waterz: edges along z, y, x. znn: along x, y, z. "
    "elf: 1 means boundary. boundary and interior: one probability for each voxel. "
    "objects: the foreground, and then an interior map.  "
    "[default: as the file states, else znn for a raw tensor and volnet for others]",
    choices=LAYOUTS,
)
OFFSETS = Option(
    None,
    'Each channel\'s offset as z,y,x, like "-1,0,0 0,-1,0 0,0,-1 0,0,-4".',
    lambda rows: check_offsets(rows, f'"{rows}"'),
    "OFFSETS",
)


def is_long(offset: Triple) -> bool:
    """Whether an edge reaches further than a neighbour."""
    return sum(map(abs, offset)) > 1


def format_offsets(offsets: Offsets) -> str:
    return " ".join(",".join(map(str, offset)) for offset in offsets)


def _channel_error(name: str, shape: Sequence[int], expected: int, stated: bool) -> InputError:
    start = f"{name} has shape {format_shape(shape)}"
    if len(shape) == 3 or shape[0] == 1:
        return InputError(
            f"{start}, with one value for each voxel, and affinities are (channel, z, y, x). "
            "If it is a probability map, give --layout boundary or --layout interior. If it is stored with "
            "four axes of which the first has the channels, give --axes czyx."
        )
    if shape[-1] == expected or (not stated and shape[-1] < min(shape[0], 25)):
        return InputError(
            f"{start}, so its channels seem to come last. Give --axes zyxc, "
            "or in Python pass numpy.moveaxis(array, -1, 0)."
        )
    if stated:
        return InputError(f"{start}: {shape[0]} channels for {expected} offsets. Give one for each channel.")
    return InputError(
        f"{start}, and nothing says which edges its {shape[0]} channels are. Give --offsets. "
        "If they are class probabilities, pick one as in NAME@c=1 and give --layout boundary or interior."
    )


def resolve_layout(
    name: str,
    shape: Sequence[int],
    *,
    layout: str | None = None,
    offsets: Any = None,
    attrs: Mapping[str, Any] | None = None,
    raw: bool = False,
    own: bool = False,
) -> Layout:
    """The layout of an array of `shape`: by the user's options, else by its attributes, else assumed.

    Offsets say that 1 means one object only in a file that is volnet's `own`.
    """
    attrs = attrs or {}
    if layout is not None and layout not in LAYOUTS:
        raise InputError(f'"{layout}" is not a layout. {did_you_mean(layout, LAYOUTS)}')
    if len(shape) not in (3, 4) or 0 in shape:
        raise InputError(
            f"{name} has shape {tuple(shape)}. Affinities are (channel, z, y, x), and not empty."
        )
    channels = shape[0] if len(shape) == 4 else 1
    meaning = layout or attrs.get("layout")
    if meaning == CLASSES:
        raise InputError(
            f"{name} holds classes, which do not say where objects part. Segment one channel of a stored "
            "prediction, as in NAME@c=1 --layout interior, or import the net again with a word for each "
            "channel, as in --target background,foreground,other."
        )
    if meaning == UNSTATED and offsets is None:
        raise InputError(
            f"{name} comes from an imported net, and nothing says what its channels mean. Import the net "
            "again with --target, or give --layout."
        )
    if meaning == OBJECTS:
        if channels != 2:
            raise InputError(
                f"{name} has {channels} channel{'s' * (channels > 1)}, and the layout {OBJECTS} has two. "
                "Name both, or for one of them give --layout interior."
            )
        usual = DEFAULT_OFFSETS[bool(attrs.get("per_section")) :]
        return Layout(usual if offsets is None else check_offsets(offsets), is_map=True, has_foreground=True)
    if meaning in MAP_LAYOUTS:
        if channels != 1:
            raise InputError(
                f"{name} has {channels} channels, and a {meaning} map has one. Pick it as in NAME@c=1."
            )
        wanted = DEFAULT_OFFSETS if offsets is None else check_offsets(offsets)
        return Layout(wanted, inverted=meaning == "boundary", is_map=True)
    if layout == "znn" and offsets is not None:
        raise InputError("--layout znn and --offsets both give the order of the channels. Leave one out.")

    stated = None if offsets is None else check_offsets(offsets)
    if stated is None and attrs.get("offsets") is not None:
        stated = check_offsets(attrs["offsets"], name)
        named = ZNN_OFFSETS if layout == "znn" else DEFAULT_OFFSETS
        if layout not in (None, "elf") and stated[:3] != named[: len(stated)]:
            log.warning("%s states the offsets %s, but --layout wins.", name, format_offsets(stated))
            stated = named
    assumed = ("znn" if raw else "volnet") if stated is None and meaning not in EDGE_LAYOUTS else None
    found = stated or (ZNN_OFFSETS if "znn" in (meaning, assumed) else DEFAULT_OFFSETS)
    if channels != len(found):
        raise _channel_error(name, shape, len(found), stated is not None)
    declared = meaning in EDGE_LAYOUTS or (own and attrs.get("offsets") is not None)
    return Layout(found, inverted=meaning == "elf", assumed=assumed, declared=declared)


def stored_order(attrs: Mapping[str, Any], *, raw: bool) -> tuple[list[int] | None, dict[str, Any]]:
    """The order in which to store channels (None: as they are), and the attributes that then describe them.

    A raw tensor gets the three nearest neighbours in ZNN's order, since ZNN's tools read no attributes.
    """
    offsets = () if attrs.get("offsets") is None else check_offsets(attrs["offsets"])
    if not raw or offsets == ZNN_OFFSETS or set(offsets) != set(ZNN_OFFSETS):
        return None, dict(attrs)
    order = [offsets.index(offset) for offset in ZNN_OFFSETS]
    return order, {**attrs, "offsets": [list(offset) for offset in ZNN_OFFSETS]}
