"""Pictures of sections: which part of a volume they show, and rows of them as a PNG file."""

import io
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from volnet.files.output_file import OutputFile
from volnet.geometry import Box, Triple
from volnet.report.colours import overlay, shade
from volnet.report.files import MARK, drawable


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
    size = np.minimum(shape, within.shape)
    return Box.of(size, np.clip(np.subtract(voxel, size // 2), within.start, within.stop - size))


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
