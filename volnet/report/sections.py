"""Pictures of sections: which part of a volume they show, and PNG files of rows or of orthogonal ones."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from volnet.files.output_file import OutputFile
from volnet.geometry import Box, Spacing, Triple, format_position
from volnet.report.colours import overlay, shade
from volnet.report.files import MARK, drawable
from volnet.report.layers import Layer, Scene, paint

MOST_SIDE = 1024

# For the section across each axis: the axes that run down and to the right.
_PLANES = {0: (1, 2), 1: (0, 2), 2: (1, 0)}
_COLUMNS = 3
_BLOCK_INCHES, _GAP, _MARGIN, _HEADING, _FOOT = 6.5, 0.12, 0.7, 0.95, 0.55
_LONGEST_NAME = 70


@dataclass(frozen=True)
class Panel:
    """A picture with a title. `aspect` is a pixel's height over its width."""

    title: str
    pixels: np.ndarray
    aspect: float = 1.0

    @property
    def proportion(self) -> float:
        """The whole picture's width over its height."""
        return self.pixels.shape[1] / (self.aspect * len(self.pixels))


def box_around(voxel: ArrayLike, shape: ArrayLike, within: Box) -> Box:
    """A box of `shape` with the voxel in its middle, but moved and cut to lie `within`."""
    return within.part_around(Box.of((1, 1, 1), np.asarray(voxel)), np.broadcast_to(shape, 3))


def sections_through(
    voxel: Triple, side: int, size: ArrayLike, within: Box, *, flat: bool = False
) -> list[Box]:
    """Those across z, y and x, of `side` voxels along the finest axis and as many nm along the others.

    There is only the first if the volume is `flat`, or has one section.
    """
    cube = box_around(voxel, np.ceil(np.divide(side * np.min(size), size)).astype(int), within)
    across = np.eye(3, dtype=bool)[: 1 if flat or cube.shape[0] == 1 else 3]
    return [Box.of(np.where(axis, 1, cube.shape), np.where(axis, voxel, cube.start)) for axis in across]


def fullest_section(labelled: np.ndarray) -> int:
    """The middle one of the sections that have about the most labelled voxels."""
    counts = labelled.sum(axis=(1, 2))
    fullest = np.flatnonzero(counts >= 0.9 * counts.max())
    return int(fullest[len(fullest) // 2])


def save_figure(figure: Figure, target: OutputFile, dpi: int) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a box stands in for such a letter
        figure.savefig(png := io.BytesIO(), format="png", dpi=dpi, metadata={"Software": MARK})
    target.save(png.getvalue())


def draw_rows(target: OutputFile, rows: Sequence[Sequence[Panel]], title: str, inches: float) -> None:
    """Each picture is `inches` wide."""
    tallest = max(1 / panel.proportion for row in rows for panel in row)
    columns = len(rows[0])
    height = len(rows) * (inches * min(tallest, 2) + 0.25) + 0.25 * len(title.splitlines()) + 0.1
    figure = Figure(figsize=(inches * columns, height), layout="constrained")
    for row, places in zip(rows, figure.subplots(len(rows), columns, squeeze=False), strict=True):
        for axes, panel in zip(places, row, strict=True):
            axes.set(xticks=[], yticks=[])
            axes.imshow(panel.pixels, aspect=panel.aspect, interpolation="nearest")
            axes.set_title(drawable(panel.title), parse_math=False, fontsize=5 + 2 * inches)
    figure.suptitle(drawable(title), parse_math=False, fontsize=7 + 1.5 * inches)
    save_figure(figure, target, dpi=110)


def draw_section(
    target: OutputFile,
    image: np.ndarray,
    affinities: np.ndarray,
    segmentations: Mapping[str, np.ndarray],
    title: str,
) -> None:
    """Save the middle section of `(z, y, x)` volumes. The first three affinities are red, green and blue."""
    z = len(image) // 2
    grey = shade(image[z])
    panels = [Panel("Image", grey), Panel("Predicted affinities", shade(affinities[:, z], (0, 1)))]
    panels += [Panel(name, overlay(grey, labels[z])) for name, labels in segmentations.items()]
    draw_rows(target, [panels], title, inches=3.2)


def scale_bar(longest: float, size: Spacing | None) -> tuple[float, str]:
    """A round length of at most `longest`, and its name. Both count nm, or voxels without a `size`."""
    power = 10.0 ** math.floor(math.log10(longest))
    length = max(power * factor for factor in (1, 2, 5) if power * factor <= longest * (1 + 1e-9))
    if size is None:
        return length, f"{length:g} voxel{'s' * (length != 1)}"
    unit, nm = next(
        (unit, nm) for unit, nm in (("mm", 1e6), ("µm", 1e3), ("nm", 1)) if length >= nm or nm == 1
    )
    return length, f"{length / nm:g} {unit}"


def draw_planes(scene: Scene, path: OutputFile) -> None:
    """Three orthogonal sections for each layer but the first image, which lies under them all.

    +--------+---+
    |   xy   |yz |      Each axis runs the same way wherever it shows.
    +--------+---+      Without an image, labels lie over a probability map,
    |   xz   |          which may be an image that looks like one.
    +--------+
    """
    lowest = scene.layers[0]
    under = [lowest] if lowest.kind == "image" else []
    below_ids = [lowest] if lowest.kind == "probabilities" else under
    stacks = [
        [*([] if layer.kind == "image" else under if layer.limits else below_ids), layer]
        for layer in scene.layers[len(under) :]
    ] or [under]
    size = np.array(scene.voxel_size or (1, 1, 1))
    sections = sections_through(scene.centre, MOST_SIDE, size, scene.box)
    lengths = size * (sections[1].shape[0] if sections[1:] else 0, *sections[0].shape[1:])
    inches = _BLOCK_INCHES / (lengths[0] + lengths[1:].max())  # for one nm
    deep, high, wide = inches * lengths
    cell = np.array([max(wide + _GAP + deep, 4) + _MARGIN + 0.2, high + _GAP + deep + _HEADING + _FOOT])
    whole = cell * (min(len(stacks), _COLUMNS), math.ceil(len(stacks) / _COLUMNS))
    figure = Figure(figsize=(whole[0], whole[1]))

    def add_axes(left: float, top: float, width: float, height: float) -> Axes:
        x, y, across, up = np.divide([left, whole[1] - top - height, width, height], np.tile(whole, 2))
        return figure.add_axes((x, y, across, up))

    for index, layers in enumerate(stacks):
        left, top = cell * (index % _COLUMNS, index // _COLUMNS) + (_MARGIN, _HEADING)
        places = (
            (left, top, wide, high),
            (left, top + high + _GAP, wide, deep),
            (left + wide + _GAP, top, deep, high),
        )
        for across, box in enumerate(sections):
            _draw_plane(add_axes(*places[across]), paint(layers, box, across), across, box, scene)
        title = f"{_title(layers)}\nat {format_position(scene.centre)}"
        figure.text(left / whole[0], 1 - (top - 0.5) / whole[1], title, parse_math=False, fontsize=10)

        length, name = scale_bar(max(wide, 2) / inches / 3, scene.voxel_size)
        bar = add_axes(left, top + high + _GAP + deep + 0.2, length * inches, 0.07)
        bar.set(xticks=[], yticks=[], facecolor="black", frame_on=True)
        bar.annotate(
            name, (1, 0.5), (6, 0), xycoords="axes fraction", textcoords="offset points", va="center"
        )
    save_figure(figure, path, dpi=150)


def _title(layers: Sequence[Layer]) -> str:
    names = [layer.volume.name for layer in reversed(layers)]
    most = _LONGEST_NAME // len(names)
    return drawable(" over ".join(name if len(name) <= most else f"…{name[-most:]}" for name in names))


def _draw_plane(axes: Axes, pixels: np.ndarray, across: int, box: Box, scene: Scene) -> None:
    down, right = _PLANES[across]
    extent = (box.start[right], box.stop[right], box.stop[down], box.start[down])
    pixels = pixels.swapaxes(0, 1) if down > right else pixels
    axes.imshow(pixels, extent=extent, aspect="auto", interpolation="antialiased")
    style: dict[str, Any] = {"color": "#ffd400", "linewidth": 0.7, "alpha": 0.8, "linestyle": (0, (4, 6))}
    if scene.box.shape[0] > 1:
        axes.axvline(scene.centre[right] + 0.5, **style)
        axes.axhline(scene.centre[down] + 0.5, **style)
    width, height = np.divide(axes.bbox.size, axes.figure.dpi)
    for axis, name, shown, inches in (
        (axes.xaxis, right, across != 1, width),
        (axes.yaxis, down, across != 2, height),
    ):
        count = max(int(inches / 0.55), 1)
        axis.set_major_locator(
            MaxNLocator(count, steps=[1, 2, 5, 10], integer=True, prune="upper", min_n_ticks=1)
        )
        axis.set_label_text("zyx"[name], fontsize=9)
        axis.set_visible(shown)
    axes.xaxis.tick_top()
    axes.xaxis.set_label_position("top")
    axes.ticklabel_format(style="plain", useOffset=False)
    axes.tick_params(labelsize=8, length=2)
