"""Draw one section of an image beside its affinities and segmentations."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure

_GOLDEN = (5**0.5 - 1) / 2


def overlay(image: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A `(y, x)` image as RGB, tinted with a colour for each label but 0. Near ids get unlike colours."""
    grey = (image - float(image.min())) / max(float(np.ptp(image)), 1e-12)
    rank = np.searchsorted(np.unique(labels), labels)
    saturation = np.where(labels == 0, 0, 0.45 + 0.15 * (rank % 3))
    return hsv_to_rgb(np.stack([rank * _GOLDEN % 1, saturation, 0.25 + 0.75 * grey], axis=-1))


def draw_section(
    path: Path, image: np.ndarray, affinities: np.ndarray, segmentations: Mapping[str, np.ndarray], title: str
) -> None:
    """Save the middle section of `(z, y, x)` volumes. The first three affinities are red, green and blue."""
    z = len(image) // 2
    panels = {"Image": image[z], "Predicted affinities": np.moveaxis(affinities[:3, z], 0, -1)}
    panels |= {name: overlay(image[z], labels[z]) for name, labels in segmentations.items()}
    figure = Figure(figsize=(3.2 * len(panels), 3.8), layout="constrained")
    for axes, (name, pixels) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(pixels, cmap="gray", interpolation="nearest")
        axes.set_title(name, parse_math=False)
        axes.set_axis_off()
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=110)
