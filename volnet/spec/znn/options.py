"""A named group of ZNN's options, which keeps track of those that found no use."""

import math
from collections.abc import Iterable

from volnet.errors import InputError, did_you_mean
from volnet.geometry import parse_triple
from volnet.spec.document import Keys

_SWITCH = {
    "1": True,
    "yes": True,
    "true": True,
    "on": True,
    "0": False,
    "no": False,
    "false": False,
    "off": False,
}


class Options:
    """Values are text until one of the readers below takes them. `where` is a `file:line`."""

    def __init__(self, kind: str, name: str, where: str) -> None:
        self.kind, self.name, self.where = kind, name, where
        self.values = Keys(where)
        self._taken: set[str] = set()

    def add(self, key: str, value: str, where: str) -> None:
        if self.values.get(key, value) != value:
            raise InputError(f'{where}: {self} sets "{key}" twice, to different values. Remove one.')
        self.values.put(key, value, where)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def __str__(self) -> str:
        return f'{self.kind} "{self.name}"'

    def at(self, key: str) -> str:
        return self.values.places.get(key, self.where)

    def unused(self) -> list[str]:
        return [key for key in self.values if key not in self._taken]

    def text(self, key: str, default: str | None = None) -> str:
        self._taken.add(key)
        value = self.values.get(key) or default
        if value is None:
            raise InputError(f'{self.at(key)}: {self} has no "{key}". Add it.')
        return value

    def choice(self, key: str, valid: Iterable[str], default: str | None = None) -> str:
        names = {name.lower(): name for name in valid}
        word = self.text(key, default)
        if word.lower() not in names:
            raise self.refusal(key, did_you_mean(word, names.values()))
        return names[word.lower()]

    def switch(self, key: str, default: bool) -> bool:
        return _SWITCH[self.choice(key, _SWITCH, "yes" if default else "no")]

    def numbers(self, key: str) -> list[float]:
        try:
            numbers = [float(part) for part in self.text(key, "").replace(",", " ").split()]
        except ValueError:
            numbers = [math.nan]
        if not all(map(math.isfinite, numbers)):
            raise self.refusal(key, "Give numbers, with commas between them.")
        return numbers

    def number(self, key: str, default: float) -> float:
        first, *others = self.numbers(key) or [default]
        if others:
            raise self.refusal(key, "Give one number, with a point for any decimals.")
        return first

    def size(self, key: str, default: str | None = None, *, minimum: int = 1) -> list[int]:
        text = self.text(key, default)
        try:
            return list(parse_triple(text, minimum=minimum))
        except InputError as error:
            raise InputError(f'{self.at(key)}: "{key}" of {self}: {error}') from None

    def refusal(self, key: str, advice: str) -> InputError:
        return InputError(f'{self.at(key)}: "{key}" of {self} is "{self.values.get(key, "")[:60]}". {advice}')
