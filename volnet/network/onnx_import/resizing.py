"""ONNX's Resize, whose many modes are told apart by where each output voxel lies in the input."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from volnet.network.onnx_import.layers import Layer, Link, Unsupported
from volnet.network.onnx_import.tensors import Operator, Tensor

_ROUNDINGS: dict[str, Callable[..., np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}
# The modes of volnet's resize, in ONNX's words.
_MODES: dict[str, dict[str, tuple[str, str | None]]] = {
    "nearest": {"nearest": ("asymmetric", "floor"), "nearest_exact": ("half_pixel", "round_prefer_ceil")},
    "linear": {"linear": ("half_pixel", None), "align_corners": ("align_corners", None)},
}


def _places(old: int, new: int, scale: float, grid: str, rounding: str | None) -> np.ndarray:
    index = np.arange(new)
    places = {
        "asymmetric": index / scale,
        "half_pixel": (index + 0.5) / scale - 0.5,
        "half_pixel_symmetric": (index + 0.5 - new / 2) / scale + old / 2 - 0.5,
        "pytorch_half_pixel": ((index + 0.5) / scale - 0.5) * (new > 1),
        "tf_half_pixel_for_nn": (index + 0.5) / scale,
        "align_corners": index * (old - 1) / max(new - 1, 1),
    }
    if grid not in places:
        raise Unsupported(f"places its voxels by {grid}")
    exact = places[grid].round(9)
    return np.clip(_ROUNDINGS[rounding](exact) if rounding else exact, 0, old - 1)


def resize(op: Operator, x: Tensor, *given: Any) -> Tensor:
    is_old = op.opset < 11
    scales, *sizes = given if is_old else given[1:]
    by_size = any(each is not None and each.size for each in sizes)
    shape, factors = list(x.layer.shape), [1.0] * 4
    for index, axis in enumerate(op.get("axes", range(len(x.axes)))):
        factor = int(sizes[0][index]) / x.shape[axis] if by_size else float(scales[index])
        if factor != 1:
            shape[x.axis(axis)] = int(sizes[0][index]) if by_size else int(np.float32(x.shape[axis] * factor))
            factors[x.axis(axis)] = factor
    kind = op.get("mode", "nearest").removeprefix("bi").removeprefix("tri")
    if kind not in _MODES or factors[0] != 1 or (op.get("antialias") and min(factors) < 1):
        raise Unsupported("resizes the channels, or interpolates by neither nearest nor linear")
    if not any(x.layer.density[axis] for axis in range(3) if factors[axis + 1] != 1):  # a node broadcasts it
        return x.of(Layer(tuple(shape), x.layer.density, [Link(x.layer)]))
    grid = op.get("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    rounding = (
        op.get("nearest_mode", "floor" if is_old else "round_prefer_floor") if kind == "nearest" else None
    )
    axes = list(zip(x.layer.shape[1:], shape[1:], strict=True))
    theirs = np.concatenate(
        [_places(*ends, by, grid, rounding) for ends, by in zip(axes, factors[1:], strict=True)]
    )
    for mode, words in _MODES[kind].items():
        ours = np.concatenate([_places(old, new, new / old, *words) for old, new in axes])
        if np.allclose(ours, theirs, 0, 1e-4):
            return x.of(_resized(op, x.layer, shape[1:], mode))
    raise Unsupported(f"places its voxels as no mode of PyTorch does ({kind}, {grid})")


def _resized(op: Operator, x: Layer, size: list[int], mode: str) -> Layer:
    ratios = [_ratio(op, x, axis, new) for axis, new in enumerate(size)]
    extra = [new - int(old * ratio) for old, new, ratio in zip(x.shape[1:], size, ratios, strict=True)]
    enlarge, shrink = [each.numerator for each in ratios], [each.denominator for each in ratios]
    if not any(extra) and max(shrink) == 1 and mode != "align_corners":
        return x.through({"type": "upsample", "size": enlarge, "mode": mode.removesuffix("_exact")})
    return x.through({"type": "resize", "size": enlarge, "shrink": shrink, "extra": extra, "mode": mode})


def _ratio(op: Operator, x: Layer, axis: int, new: int) -> Fraction:
    """A whole number or its inverse. If it can, it undoes the pooling since a layer of the new size."""
    old, earlier = x.shape[axis + 1], op.survey.densities[axis].get(new)
    ratio = Fraction(new, old)
    if earlier and x.density[axis] and old != new:
        undoing = earlier / x.density[axis]
        ratio = undoing if abs(new - old * undoing) < max(undoing, Fraction(1)) else ratio
    return Fraction(round(ratio)) if ratio >= 1 else Fraction(1, round(1 / ratio))
