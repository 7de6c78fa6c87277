"""Pictures of an output's target, of its prediction and of coded labels, from one section of each."""

import numpy as np

from volnet.affinities.targets import UNKNOWN
from volnet.report import colours
from volnet.training.objectives.objective import Objective


def paint_output(objective: Objective, values: np.ndarray, known: np.ndarray | None = None) -> np.ndarray:
    """From `(c, y, x)` values between 0 and 1. Stripes are where no channel shown is known."""
    if objective.target.type == "classes" and len(values) > 1:
        picture = np.moveaxis(values, 0, -1) @ colours.label_colours(np.arange(len(values)) + 1)
        shown = slice(None)
    else:
        shown = slice(0, 3 if objective.target.type == "affinities" else 1)
        values = values[shown] if known is None else _fill_unknown(values[shown], known[shown])
        picture = colours.shade(values if len(values) == 3 else values.mean(axis=0), (0, 1))
    picture = picture.clip(0, 1)
    return picture if known is None else colours.hatch(picture, known[shown].sum(axis=0) == 0)


def _fill_unknown(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """An edge that leaves the labels takes the mean of the voxel's others, or it would look like a cut."""
    return np.where(known, values, (values * known).sum(axis=0) / np.maximum(known.sum(axis=0), 1))


def paint_codes(image: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Coded labels over the picture of their image. Stripes are where nothing is known."""
    picture = colours.overlay(image, np.maximum(codes, 0))
    return colours.hatch(picture, codes == UNKNOWN)


def explain_colours(objective: Objective) -> str:
    kind, offsets = objective.target.type, objective.target.offsets
    if kind == "classes":
        return "Each class has a colour." if objective.channels > 1 else "White is the class."
    if kind != "affinities":
        return (
            "White is boundary." if kind == "boundary" and objective.channels == 1 else "White is interior."
        )
    if len(offsets) < 3:
        return "White is one object, and black a boundary."
    red, green, blue = (",".join(map(str, offset)) for offset in offsets[:3])
    return f"Red, green and blue are the affinities at {red} and {green} and {blue}, so white is one object."


def fullest_section(labelled: np.ndarray) -> int:
    """The middle one of the sections that have about the most labelled voxels."""
    counts = labelled.sum(axis=(1, 2))
    fullest = np.flatnonzero(counts >= 0.9 * counts.max())
    return int(fullest[len(fullest) // 2])
