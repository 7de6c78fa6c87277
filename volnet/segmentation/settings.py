"""The options that shape a segmentation, with their defaults."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from volnet.errors import InputError, did_you_mean
from volnet.geometry import Spacing, Triple

DEFAULT_THRESHOLDS = {"agglomerate": 0.5, "components": 0.5, "watershed": 0.999, "mutex": 0.5}
METHODS = tuple(DEFAULT_THRESHOLDS)
SINGLETONS = ("keep", "background")
FAVOUR_SMALL = 4000  # voxels, at most. Chosen on the training volume of FIB-25
_LARGE_OBJECT = 32_000  # voxels, from which on all of that is favoured

_METHODS_OF = {
    "fragments_per_section": ("agglomerate", "watershed"),
    "quantile": ("agglomerate",),
    "favour_small": ("agglomerate",),
    "long_range": ("agglomerate",),
    "bias": ("mutex",),
    "strides": ("mutex",),
}


@dataclass(frozen=True)
class Settings:
    """Everything but the threshold. None leaves a choice to the method."""

    method: str = "agglomerate"
    voxel_size: Spacing | None = None
    fragments_per_section: bool | None = None
    quantile: float | None = None
    favour_small: int | None = None
    long_range: bool | None = None
    bias: tuple[float, ...] | None = None
    strides: Triple | None = None
    min_size: int = 0
    singletons: str = "keep"
    background: float | None = None

    def __post_init__(self) -> None:
        for name, valid in (("method", METHODS), ("singletons", SINGLETONS)):
            if (given := getattr(self, name)) not in valid:
                raise InputError(f'--{name} cannot be "{given}". {did_you_mean(str(given), valid)}')
        for field in fields(self):
            methods = _METHODS_OF.get(field.name, METHODS)
            if getattr(self, field.name) is not None and self.method not in methods:
                raise InputError(
                    f"--{field.name.replace('_', '-')} is an option of --method {' or '.join(methods)}, "
                    f"and the method is {self.method}. Leave it out, or change the method."
                )
        if self.quantile is not None and not 0 <= self.quantile <= 1:
            raise InputError(f"--quantile is {self.quantile:g}. Give a share from 0 to 1: 0.5 is the median.")
        if self.favour_small is not None and not 0 <= self.favour_small < 2**63:
            raise InputError(
                f"--favour-small is {self.favour_small}. Give a number of voxels, or 0 for none."
            )
        if self.bias is not None and not all(-1 <= bias <= 1 for bias in self.bias):
            raise InputError("--bias is added to affinities. Give numbers from -1 to 1.")
        if self.strides is not None and min(self.strides) < 1:
            raise InputError("--strides has a step below 1. Give 1 to use every edge along an axis.")
        if self.background is not None and not self.background < 1:
            raise InputError(
                f"--background is {self.background:g}. Give an affinity below 1, or -1 for none."
            )
        if self.min_size < 0:
            raise InputError(f"--min-size is {self.min_size}. Give a number of voxels, or 0 for no limit.")

    @property
    def tidies(self) -> bool:
        """Whether small segments are removed afterwards."""
        return self.singletons != "keep" or self.min_size > 1


def favoured_size(sizes: np.ndarray) -> int:
    """`favour_small` for objects of these sizes. It falls with the square of the median voxel's object."""
    rising = np.sort(sizes)
    total = np.cumsum(rising)
    typical = rising[np.searchsorted(total, total[-1] / 2)]
    return int(FAVOUR_SMALL * min(typical / _LARGE_OBJECT, 1) ** 2)


def _stated(attrs: Mapping[str, Any], key: str, most: float, name: str) -> Any:
    value = attrs.get(key)
    if value is not None and not (isinstance(value, int | float) and 0 <= value <= most):
        option = key.replace("_", "-")
        raise InputError(f"{name} states the {option} {value!r}, which cannot be one. Give --{option}.")
    return value


def resolve_settings(
    attrs: Mapping[str, Any],
    name: str,
    voxel_size: Spacing | None,
    method: str | None = None,
    thresholds: Sequence[float] = (),
    **choices: Any,
) -> tuple[Settings, float | None]:
    """The settings for a volume: the user's, else those that training put in its `attrs`, else the defaults.

    With them comes the threshold to use where none is given. It is None if training's was chosen for another
    score, and no default is known to fit.
    """
    settings = Settings(method or _stated_method(attrs, name), voxel_size, **choices)
    if settings.background is None:
        settings = replace(settings, background=_stated(attrs, "background", 1, name))
    chosen, stated = attrs.get("threshold"), _stated(attrs, "favour_small", 2**62, name)
    size = FAVOUR_SMALL if stated is None else int(stated)  # version 1 chose its thresholds with the largest
    same_method = settings.method == attrs.get("method", "agglomerate")
    fits = (
        same_method
        and settings.favour_small in (None, size)
        and settings.quantile is None
        and not settings.long_range
    )
    at_chosen = fits and chosen is not None and all(each == chosen for each in thresholds)
    if (
        settings.method == "agglomerate"
        and settings.favour_small is None
        and (at_chosen or stated is not None)
    ):
        settings = replace(settings, favour_small=size)
    if chosen is None or (settings.method == "watershed" and not same_method):
        return settings, DEFAULT_THRESHOLDS[settings.method]
    if not fits:
        return settings, None
    return settings, float(thresholds[0] if thresholds else _stated(attrs, "threshold", 1, name))


def no_threshold(attrs: Mapping[str, Any], name: str) -> InputError:
    """The refusal for where `resolve_settings` knows no threshold."""
    return InputError(
        f"{name} states the threshold {attrs['threshold']}, which was chosen for --method "
        f"{attrs.get('method', 'agglomerate')} with its default options, and does not fit others. "
        "Give --threshold. `volnet evaluate` with the same options finds the best on labelled data."
    )


def _stated_method(attrs: Mapping[str, Any], name: str) -> str:
    """The method that training chose for a volume of affinities, or else the default."""
    method = attrs.get("method", "agglomerate")
    if method not in METHODS:
        raise InputError(f'{name} states the method "{method}", which volnet does not have. Give --method.')
    return method


def check_voxel_size(voxel_size: Any) -> Spacing | None:
    """Three positive sizes, from three or from one that stands for all."""
    if voxel_size is None:
        return None
    try:
        z, y, x = (
            float(size) for size in (voxel_size if hasattr(voxel_size, "__len__") else [voxel_size] * 3)
        )
    except (TypeError, ValueError):
        z = y = x = math.nan
    if not all(0 < size < math.inf for size in (z, y, x)):
        raise InputError(f"The voxel size is {voxel_size!r}. Give three positive sizes, for z, y and x.")
    return z, y, x


def check_thresholds(thresholds: Sequence[float]) -> list[float]:
    """The thresholds as floats, without repeats."""
    for threshold in thresholds:
        if not 0 <= threshold <= 1:
            raise InputError(
                f"The threshold is {threshold:g}. Give an affinity from 0 to 1, also for uint8 data."
            )
    return list(dict.fromkeys(map(float, thresholds)))
