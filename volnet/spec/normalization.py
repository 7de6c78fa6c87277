"""How an input's grey values are scaled before the net sees them."""

from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from volnet.fields import Section, Split, Word, written_if_set


class Normalization(Section):
    """One input's scaling, channel by channel. A spec may give just the method's name.

    - `section`: zero mean and unit variance in each z section (ZNN's standard2D).
    - `volume`: the same over the whole volume (standard3D).
    - `range`: `range` goes to -1..1; without one, the volume's own extremes do (symetric_rescale).
    - `none`: the values as they are.

    `dtype` is the type of the training data, which training fills in.
    """

    method: Annotated[Literal["section", "volume", "range", "none"], Word] = "volume"
    range: Annotated[tuple[float, float], Split] | None = None
    dtype: str | None = None
    repair: bool = written_if_set(True)
    """Whether hot pixels, blank parts and drift are repaired first. They never are with `none`."""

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
        return self

    @property
    def measured(self) -> bool:
        """Whether the scaling comes from the volume itself, so that the data's unit does not matter."""
        return self.method != "none" and self.range is None
