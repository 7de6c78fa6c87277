"""What an output is made from, by which a repeated command knows its own work."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np


def plain(value: Any) -> Any:
    """`value` as JSON gives it back: lists for tuples and arrays, Python's numbers for NumPy's."""

    def convert(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic):
            return item.tolist()
        if isinstance(item, bytes):
            return item.decode(errors="replace")
        if isinstance(item, np.dtype):
            return item.name
        if dataclasses.is_dataclass(item):
            return {each.name: getattr(item, each.name) for each in dataclasses.fields(item) if each.compare}
        raise TypeError(f"{type(item).__name__} has no form in JSON")

    return json.loads(json.dumps(value, default=convert))


def fingerprint(*parts: Any) -> str:
    """A short digest of anything that JSON can hold. The order of a mapping's keys does not count."""
    return hashlib.sha256(json.dumps(plain(parts), sort_keys=True).encode()).hexdigest()[:32]


class Input(Protocol):
    def identity(self) -> str:
        """A digest that changes when the content does."""


@dataclass(frozen=True)
class Stamp:
    """What is stored of a recipe. `parts` has a digest for each name, where the format can hold them."""

    fingerprint: str
    parts: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    """A command, the revision of its algorithm, its inputs, and the values that shape its result.

    Raise `revision` whenever the same inputs and values come to give another result. Inputs and values
    have the names that a refusal shows. One that is None is left out, and so changes no fingerprint. An
    input may be given by its digest.

    `version_1` is the fingerprint that volnet 1 gave the same work, if it could do that work. It counts
    for revision 1 alone. What volnet 1 finished is kept only if `version_1_is_current`.
    """

    command: str
    revision: int
    inputs: Mapping[str, Input | str | None] = field(default_factory=dict)
    values: Mapping[str, Any] = field(default_factory=dict)
    version_1: str | None = None
    version_1_is_current: Callable[[], bool] = lambda: True

    @functools.cached_property
    def identities(self) -> dict[str, str]:
        given = {name: each for name, each in self.inputs.items() if each is not None}
        return {name: each if isinstance(each, str) else each.identity() for name, each in given.items()}

    @functools.cached_property
    def stamp(self) -> Stamp:
        values = {name: value for name, value in self.values.items() if value is not None}
        own = {"command": self.command, "revision of the algorithm": self.revision}
        parts: dict[str, str] = {}
        for group in (own, self.identities, values):
            for name, value in group.items():  # an input and a value may share a name
                parts[name] = fingerprint(parts.get(name), value)[:16]
        return Stamp(fingerprint(parts), parts)

    def with_values(self, values: Mapping[str, Any]) -> "Recipe":
        return dataclasses.replace(self, inputs=self.identities, values={**self.values, **values})

    def made(self, stored: Stamp) -> bool:
        """Whether what bears this stamp was made by this recipe."""
        if self.revision == 1 and stored.fingerprint == self.version_1:
            return True
        return stored.fingerprint == self.stamp.fingerprint

    def differences(self, stored: Stamp) -> list[str]:
        """The names of what differs, as far as the stamp tells."""
        parts = self.stamp.parts if stored.parts else {}
        changed = [name for name in {**stored.parts, **parts} if stored.parts.get(name) != parts.get(name)]
        return ["command"] if "command" in changed else changed
