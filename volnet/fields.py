"""The loose values that people type in a spec, and the exact types that they become."""

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Union

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator
from pydantic_core import PydanticCustomError

from volnet.errors import InputError
from volnet.geometry import Triple, parse_triple, split_numbers

AXES = "czyx"
LARGEST = 2**31 - 1

Place = tuple[str | int, ...]


class SpecError(InputError):
    """A fault at a `place`, the keys that lead to it. Whoever read the file adds its name and line."""

    def __init__(self, place: Place, message: str) -> None:
        super().__init__(message)
        self.place = place

    def __reduce__(self) -> tuple[Any, ...]:
        return SpecError, (self.place, str(self))


class Section(BaseModel):
    """A part of a spec. It cannot be changed, and an unknown key is an error."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        populate_by_name=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,  # most sections are only ever read as parts of others, and commands start sooner
    )

    @model_validator(mode="wrap")
    @classmethod
    def _known_keys(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given if isinstance(given, Mapping) else ():
            if key not in (*keys, *cls.model_fields):
                raise PydanticCustomError("unknown_key", 'has no key "{key}"', {"key": key, "valid": keys})
        return validate(given)


def written_if_set(default: Any) -> Any:
    """The default of a key that dumps leave out until it is set, so that adding it changes no fingerprint."""
    return Field(default=default, exclude_if=lambda value: value == default)


def inferred(stand_in: Any) -> Any:
    """The default of a field that is worked out later. The JSON Schema does not offer it."""
    return Field(default_factory=lambda: stand_in)


def plain_word(value: Any) -> Any:
    """`Max-Pool` as `max_pool`."""
    return re.sub(r"[- ]", "_", value.strip().lower()) if isinstance(value, str) else value


def by_type(kinds: Iterable[type[Section]], default: str | None = None) -> Any:
    """A section of any of these classes, which is told by its key `type`."""

    def typed(value: Any) -> Any:
        if isinstance(value, Mapping) and ("type" in value or default):
            return {**value, "type": plain_word(value.get("type", default))}
        return value

    return Annotated[Union[*kinds], Field(discriminator="type"), BeforeValidator(typed)]


def as_list(value: Any) -> Any:
    """A list from `1,3,3`, `1x3x3`, `1 3 3` or a lone value."""
    if isinstance(value, str):
        return split_numbers(value)
    return value if isinstance(value, list | tuple | frozenset | Mapping) else [value]


def _sizes(value: Any, least: int) -> Triple:
    parts = [part.removesuffix(".0") for part in split_numbers(value)]
    with contextlib.suppress(InputError):
        sizes = parse_triple([least, *parts] if len(parts) == 2 else parts, minimum=least)  # 2D nets give y,x
        if max(sizes) <= LARGEST:
            return sizes
    raise ValueError(
        f"Give whole numbers as z,y,x, or one for all three. Each must be from {least} to {LARGEST}"
    )


def _axis(value: Any) -> int:
    word = plain_word(value)
    if word in (*AXES, "channel", "channels"):
        return AXES.index(word[0])
    if not re.fullmatch(r"[-+]?[0-3]|-4", number := str(value).removesuffix(".0")):
        raise ValueError("Name an axis: c, z, y or x, or 0 to 3, or -4 to -1 from the end")
    return int(number) % 4


def _count(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Give a whole number")
    return value


def _weighted(value: Any) -> Any:
    """Let `loss: dice` stand for `loss: {dice: 1}`."""
    return {value: 1.0} if isinstance(value, str) else value


Word = BeforeValidator(plain_word)
"""Marks a `Literal` as one that may be typed in any case: `Annotated[Literal["a", "b"], Word]`."""
Split = BeforeValidator(as_list)
"""Marks a tuple as one that may be typed as `1,3,3` or as a lone value."""

Size = Annotated[Triple, BeforeValidator(lambda value: _sizes(value, 1))]
Margin = Annotated[Triple, BeforeValidator(lambda value: _sizes(value, 0))]
Count = Annotated[int, Field(ge=1, le=LARGEST), BeforeValidator(_count)]
Axis = Annotated[int, PlainValidator(_axis)]
Amount = Annotated[float, Field(ge=0)]
Ids = Annotated[tuple[Annotated[int, Field(ge=-(2**63), lt=2**64)], ...], Split]
Balance = Annotated[Literal["patch", "overall", "none"], Word]
LossName = Annotated[Literal["bce", "softmax", "square", "square_square", "dice", "zalis"], Word]
Loss = Annotated[dict[LossName, Amount], BeforeValidator(_weighted)]
