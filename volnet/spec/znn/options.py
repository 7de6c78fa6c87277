"""Named groups of ZNN's options, and the INI files that hold them: `.cfg` and the data set's `.spec`."""

import configparser
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from volnet.errors import InputError, did_you_mean
from volnet.geometry import parse_triple
from volnet.spec.document import Keys
from volnet.spec.text import read_text

# ZNN's names for the keys of a spec, where those differ.
_NAMES = {"from": "input", "to": "output", "channels": "size", "activation": "function", "rate": "eta"}
_NAMES |= {"dilate_after": "stride", "steps": "max_iter", "patch": "train_outsz"}
_NAMES |= {"factor": "anneal_factor", "every": "num_iter_per_annealing"}


class Options(Keys):
    """Values are text until a method reads them, and `unused` until then. `where` is a `file:line`."""

    def __init__(self, kind: str, name: str, where: str) -> None:
        super().__init__(where)
        self.kind, self.name = kind, name
        self._taken: set[str] = set()

    def add(self, key: str, value: str, where: str) -> None:
        if self.get(key, value) != value:
            raise InputError(f'{where}: {self} sets "{key}" twice, to different values. Remove one.')
        self.put(key, value, where)

    def __str__(self) -> str:
        return f'{self.kind} "{self.name}"'

    def at(self, key: str) -> str:
        return self.places.get(key, self.where)

    def translated(self, values: Mapping[str, Any]) -> Keys:
        """Keys of a spec, each at its option's line."""
        return Keys(self.where, values, {key: self.at(_NAMES.get(key, key)) for key in values})

    def given(self, *keys: str) -> dict[str, float]:
        """The numbers that this group has for some keys of a spec."""
        return {key: self.number(name, 0) for key in keys if self.text(name := _NAMES.get(key, key), "")}

    def unused(self) -> list[str]:
        return [key for key in self if key not in self._taken]

    def text(self, key: str, default: str | None = None) -> str:
        self._taken.add(key)
        value = self.get(key) or default
        if value is None:
            raise InputError(f'{self.at(key)}: {self} has no "{key}". Add it.')
        return value

    def choice(self, key: str, valid: Collection[str], default: str | None = None) -> str:
        if (word := self.text(key, default).lower()) not in valid:
            raise self.refusal(key, did_you_mean(word, valid))
        return word

    def switch(self, key: str, default: bool) -> bool:
        states = configparser.ConfigParser.BOOLEAN_STATES
        return states[self.choice(key, states, str(default))]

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
        return InputError(f'{self.at(key)}: "{key}" of {self} is "{self.get(key, "")[:60]}". {advice}')


def read_ini(path: Path) -> dict[str, Options]:
    """The sections by name. Names and keys are in lower case."""
    text = read_text(path)
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
    try:
        parser.read_string(text)
    except (configparser.DuplicateOptionError, configparser.DuplicateSectionError) as error:
        name = getattr(error, "option", error.section)
        raise InputError(f'{path}:{error.lineno}: "{name}" is given twice. Remove one.') from None
    except configparser.ParsingError as error:
        line = getattr(error, "lineno", None) or error.errors[0][0]
        raise InputError(f'{path}:{line}: Expected "[section]", or "key = value" below one.') from None

    lines, section = dict[tuple[str, str], int](), ""
    for number, line_text in enumerate(text.split("\n"), 1):  # configparser keeps no lines
        header = re.match(r"\s*\[(.+)\]", line_text)
        section = header[1] if header else section
        lines.setdefault((section, "" if header else re.split("[=:]", line_text)[0].strip().lower()), number)
    sections = {}
    for name in parser.sections():
        start = lines.get((name, ""), 1)
        options = sections[name.strip().lower()] = Options("section", name, f"{path}:{start}")
        for key, value in parser.items(name):
            options.add(key, value, f"{path}:{lines.get((name, key), start)}")
    return sections
