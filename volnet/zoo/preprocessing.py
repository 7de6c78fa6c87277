"""A normalisation as a package's steps of preprocessing, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from volnet.spec.normalization import Normalization
from volnet.zoo.description import Step, Tensor

_MEASURED = ("zero_mean_unit_variance", "scale_range")
_LARGEST = 1e30


def to_steps(scaling: Normalization) -> list[Step]:
    """The repairs of an image have no such form."""
    per_section = scaling.method == "section" or scaling.per_section
    axes = {"axes": ["y", "x"] if per_section else ["z", "y", "x"]}
    steps = []
    if scaling.method in ("volume", "section"):
        steps.append(Step(id="zero_mean_unit_variance", kwargs=axes))
    elif scaling.measured:
        low, high = scaling.percentiles or (0, 100)
        steps.append(Step(id="scale_range", kwargs=axes | {"min_percentile": low, "max_percentile": high}))
    if scaling.method == "range":
        low, high = scaling.range or (0, 1)
        steps += _standardised((low + high) / 2, (high - low) / 2)
    steps += _standardised(scaling.mean, scaling.std)
    if scaling.clip:
        steps.append(Step(id="clip", kwargs=dict(zip(("min", "max"), scaling.clip, strict=True))))
    return steps


def _standardised(mean: float | Sequence[float], std: float | Sequence[float]) -> list[Step]:
    means, stds = (
        each.squeeze() for each in np.broadcast_arrays(np.array(mean, float), np.array(std, float))
    )
    kwargs = {"gain": (1 / stds).tolist(), "offset": (-means / stds).tolist()}
    along = {"axis": "channel"} if means.ndim else {}
    return [Step(id="scale_linear", kwargs=kwargs | along)] if means.any() or (stds != 1).any() else []


def from_steps(tensor: Tensor, channels: int) -> Normalization:
    """Raises ValueError, saying which step volnet lacks."""
    stated = (tensor.data if isinstance(tensor.data, dict) else tensor.data[0]).get("type")
    scaling = Normalization(method="fixed", dtype=stated if "int" in str(stated) else None)
    for step in tensor.preprocessing:
        kwargs = {key: value for key, value in step.kwargs.items() if value is not None}
        if kwargs.get("axis", "channel") != "channel":
            raise ValueError(f'"{step.id}" along {kwargs["axis"]}')
        if step.id in _MEASURED and not scaling.clip:  # any linear scaling before it cancels out
            scaling = _measured(step.id, kwargs, tensor, channels)
        elif step.id == "fixed_zero_mean_unit_variance":
            mean, std = np.array(kwargs["mean"], float), np.array(kwargs["std"], float)
            scaling = scaling.then(1 / std, -mean / std)
        elif step.id == "scale_linear":
            scaling = scaling.then(
                np.array(kwargs.get("gain", 1), float), np.array(kwargs.get("offset", 0), float)
            )
        elif step.id == "clip" and kwargs.keys() <= {"min", "max", "axes"}:
            scaling = scaling.clipped(float(kwargs.get("min", -_LARGEST)), float(kwargs.get("max", _LARGEST)))
        elif step.id != "ensure_dtype":
            raise ValueError(f'"{step.id}" with {", ".join(kwargs) or "no arguments"}')
    return scaling


def _measured(name: str, kwargs: dict[str, Any], tensor: Tensor, channels: int) -> Normalization:
    """A 2D net takes a volume's sections as its batch."""
    axes = set(kwargs.get("axes") or ("batch", "channel", *"zyx"))
    if not {"y", "x"} <= axes or (channels > 1 and "channel" in axes):
        raise ValueError(f'"{name}" over {", ".join(sorted(axes))}, and not for each channel on its own')
    per_section = ("z" if "z" in tensor.letters else "batch") not in axes
    if name == "zero_mean_unit_variance":
        return Normalization(method="section" if per_section else "volume")
    percentiles = kwargs.get("min_percentile", 0), kwargs.get("max_percentile", 100)
    return Normalization(method="percentile", percentiles=percentiles, per_section=per_section)
