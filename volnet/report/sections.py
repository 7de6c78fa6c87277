"""Rows of sections as a PNG file."""

import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from volnet.files.output_file import OutputFile
from volnet.report.colours import Panel, overlay, shade
from volnet.report.files import MARK, drawable, save


def save_figure(figure: Figure, path: OutputFile | Path, dpi: int) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a box stands in for such a letter
        figure.savefig(png := io.BytesIO(), format="png", dpi=dpi, metadata={"Software": MARK})
    save(path, png.getvalue())


def draw_rows(path: OutputFile | Path, rows: Sequence[Sequence[Panel]], title: str, inches: float) -> None:
    """Each picture is `inches` wide."""
    tallest = max(panel.aspect * len(panel.pixels) / panel.pixels.shape[1] for row in rows for panel in row)
    columns = len(rows[0])
    height = len(rows) * (inches * min(tallest, 2) + 0.25) + 0.25 * len(title.splitlines()) + 0.1
    figure = Figure(figsize=(inches * columns, height), layout="constrained")
    for row, places in zip(rows, figure.subplots(len(rows), columns, squeeze=False), strict=True):
        for axes, panel in zip(places, row, strict=True):
            axes.set(xticks=[], yticks=[])
            axes.imshow(panel.pixels, aspect=panel.aspect, interpolation="nearest")
            axes.set_title(drawable(panel.title), parse_math=False, fontsize=5 + 2 * inches)
    figure.suptitle(drawable(title), parse_math=False, fontsize=7 + 1.5 * inches)
    save_figure(figure, path, dpi=110)


def draw_section(
    path: OutputFile | Path,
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
    draw_rows(path, [panels], title, inches=3.2)
