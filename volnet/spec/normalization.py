"""How an input's grey values are scaled before the net sees them."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import PositiveFloat, model_validator

from volnet.fields import Section, Split, Word, written_if_set

Method = Literal["section", "volume", "range", "percentile", "fixed", "none", "unknown"]
Interval = Annotated[tuple[float, float], Split]


class Normalization(Section):
    """One input's scaling, channel by channel. A spec may give just the method's name.

    - `section`: zero mean and unit variance in each z section (ZNN's standard2D).
    - `volume`: the same over the whole volume (standard3D).
    - `range`: `range` goes to -1..1; without one, the volume's own extremes do (symetric_rescale).
    - `percentile`: the volume's two `percentiles` go to 0..1, or each section's do with `per_section`.
    - `fixed`: nothing is measured.
    - `none`: the values as they are.
    - `unknown`: an imported net's, which nobody has stated.

    Then `mean` is subtracted, the rest divided by `std`, and that held within `clip`.
    `dtype` is the type of the training data, which training fills in.
    """

    method: Annotated[Method, Word] = "volume"
    range: Interval | None = None
    dtype: str | None = None
    repair: bool = written_if_set(True)
    """Whether hot pixels, blank parts and drift are repaired first. They never are with `none`."""
    percentiles: Interval | None = written_if_set(None)
    per_section: bool = written_if_set(False)
    mean: Annotated[tuple[float, ...], Split] = written_if_set((0.0,))
    """One number, or one for each channel."""
    std: Annotated[tuple[PositiveFloat, ...], Split] = written_if_set((1.0,))
    clip: Interval | None = written_if_set(None)

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, given: Any) -> Any:
        if isinstance(given, str):
            return {"method": given}
        return {"method": "range"} | given if isinstance(given, dict) and given.get("range") else given

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.range is not None and self.method != "range":
            raise ValueError(f'a range has no effect on the method "{self.method}". Write "method: range"')
        if self.range is not None and self.range[0] >= self.range[1]:
            raise ValueError("a range is [low, high], with low below high")
        if (self.method == "percentile") != bool(self.percentiles) or self.per_section > bool(
            self.percentiles
        ):
            raise ValueError(
                '"method: percentile" goes with "percentiles: [low, high]", and "per_section" too'
            )
        if self.percentiles and not 0 <= self.percentiles[0] < self.percentiles[1] <= 100:
            raise ValueError("percentiles are [low, high], from 0 to 100, with low below high")
        if self.clip and self.clip[0] >= self.clip[1]:
            raise ValueError("clip is [low, high], with low below high")
        if self.method in ("none", "unknown") and (self.mean, self.std, self.clip) != ((0,), (1,), None):
            raise ValueError(f'"{self.method}" takes no mean, std or clip. Write "method: fixed"')
        if not (self.mean and self.std) or len({len(self.mean), len(self.std)} - {1}) > 1:
            raise ValueError("mean and std are each one number, or one for each channel")
        return self

    @property
    def measured(self) -> bool:
        """Whether the scaling comes from the volume itself, so that the data's unit does not matter."""
        return self.method not in ("fixed", "none", "unknown") and self.range is None

    def then(self, gain: ArrayLike, offset: ArrayLike) -> "Normalization":
        """This, followed by `value * gain + offset`. Raises ValueError where no keys can say that."""
        gain, offset = np.ravel(gain), np.ravel(offset)
        if (gain <= 0).any() or (self.clip and (np.ptp(gain) or np.ptp(offset))):
            raise ValueError("a gain must be above 0 and, after clipping, the same for all channels")
        std = self.std / gain
        clip = self.clip and (gain[0] * np.array(self.clip) + offset[0]).tolist()
        return self._changed(mean=(self.mean - offset * std).tolist(), std=std.tolist(), clip=clip)

    def clipped(self, low: float, high: float) -> "Normalization":
        """This, with its result held between two values."""
        return self._changed(clip=np.clip(self.clip or (low, high), low, high).tolist())

    def _changed(self, **keys: Any) -> "Normalization":
        method = "fixed" if self.method == "none" else self.method
        return Normalization.model_validate(self.model_dump() | keys | {"method": method})
