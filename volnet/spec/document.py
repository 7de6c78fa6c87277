"""YAML as plain values, with the line of every key.

libyaml parses, and the values are built from its events, since no loader suits a spec. PyYAML's forgets
lines and lets a repeated key win, and its composer refuses an anchor that is defined again. ruamel.yaml's is
ten times as slow, and refuses `{size: 1,3,3}`. Neither limits what aliases expand to, and both read the
folder `2024_01` as a number.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from volnet.errors import InputError
from volnet.fields import Place
from volnet.spec.text import MOST_BYTES

MOST_DEPTH = 32

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_FLOAT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_NUMBERS = re.compile(r"[-+0-9.:]+(,[-+0-9.:]+)+")


class Keys(dict[str, Any]):
    """A mapping that knows where it and each of its keys were written, as `file:line`."""

    def __init__(self, where: str, values: Mapping[str, Any] = {}, places: Mapping[str, str] = {}) -> None:
        super().__init__(values)
        self.where, self.places = where, {key: places.get(key, where) for key in values}

    def put(self, key: str, value: Any, where: str) -> None:
        self[key], self.places[key] = value, where

    def copy(self) -> "Keys":
        return Keys(self.where, self, self.places)


def locate(root: Keys, place: Place) -> str:
    """Where a place was written, or else the nearest place above it that was."""
    value: Any = root
    where = root.where
    for step in place:
        if isinstance(value, Keys) and isinstance(step, str) and step in value:
            value, where = value[step], value.places[step]
        elif isinstance(value, list) and isinstance(step, int) and step < len(value):
            value = value[step]
            where = getattr(value, "where", where)
    return where


class Reader:
    """Reads a spec and the files that it includes, which share one limit on their expanded size."""

    def __init__(self) -> None:
        self._size = self._deepest = 0
        self.typed: set[str] = set()  # the values that came from the command line, which has no `lines`

    def read(self, text: str, name: str, *, lines: bool = True) -> Any:
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # each value with its size and depth
        self._where = lambda line: f"{name}:{line + 1}" if lines else name
        self._texts = set() if lines else self.typed
        rows = text.split("\n")
        for number, row in enumerate(rows):
            if re.match(r"[^#\"'\t]*\t\s*[^#\s]", row):
                raise InputError(f"{self._where(number)}: This line has a tab. Use spaces in YAML.")
        try:
            events = yaml.parse("\n".join(map(_plain_spaces, rows)), _LOADER)
            documents = [
                (self._value(next(events), events, 0), event)
                for event in events
                if isinstance(event, yaml.DocumentStartEvent)
            ]
        except yaml.MarkedYAMLError as error:
            line = min(getattr(error.problem_mark or error.context_mark, "line", 0), len(rows) - 1)
            begun = error.context_mark
            within = f", {error.context} from line {begun.line + 1}" if begun and begun.line < line else ""
            raise InputError(
                f"{self._where(line)}: {rows[line].strip()[:60]!r} is not valid YAML: "
                f"{error.problem}{within}. Check the indentation, brackets and quotes."
            ) from None
        except (yaml.YAMLError, UnicodeError):
            raise InputError(f"{name} holds characters that are not text. Is it the right file?") from None
        documents = [(value, start) for value, start in documents if value is not None]
        if documents[1:]:
            raise InputError(f'{self._at(documents[1][1])}: A second document starts here. Remove the "---".')
        return documents[0][0] if documents else None

    def _at(self, event: Any) -> str:
        return self._where(event.start_mark.line)

    def _count(self, size: int, depth: int, event: Any) -> None:
        self._size += size
        self._deepest = max(self._deepest, depth)
        if self._size > MOST_BYTES:
            raise InputError(
                f"{self._at(event)}: The spec is over 1 MB once its aliases and includes are expanded. "
                "Make it smaller."
            )
        if depth > MOST_DEPTH:
            raise InputError(f"{self._at(event)}: The spec nests over {MOST_DEPTH} levels deep. Flatten it.")

    def _value(self, event: Any, events: Iterator[Any], depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise InputError(
                    f'{self._at(event)}: The alias "*{event.anchor}" has no anchor. '
                    f'Define "&{event.anchor}" above it, or put the text in quotes.'
                )
            value, size, levels = self._anchors[event.anchor or ""]
            self._count(size, depth + levels, event)
            return value
        if event.tag not in (None, "!"):
            raise InputError(f"{self._at(event)}: A spec takes no YAML tags. Remove the one here.")
        before, outer, self._deepest = self._size, self._deepest, depth
        self._count(2 + len(getattr(event, "value", "")), depth, event)
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style else _plain(event.value)
            self._texts.add(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, events, depth + 1) for item in _until_end(events)]
        else:
            value = self._mapping(event, events, depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - before, self._deepest - depth
        self._deepest = max(self._deepest, outer)
        return value

    def _mapping(self, start: Any, events: Iterator[Any], depth: int) -> Keys:
        keys, merged, previous = Keys(self._at(start)), list[Keys](), ""
        for event in _until_end(events):
            if not isinstance(event, yaml.ScalarEvent):
                raise InputError(f"{self._at(event)}: A key must be a name. Put it in quotes, or remove it.")
            key, where = event.value, self._at(event)
            self._count(2 + len(key), depth, event)
            value = self._value(next(events), events, depth)
            if start.flow_style and value is None and _NUMBERS.fullmatch(f"{keys.get(previous)},{key}"):
                keys[previous] = f"{keys[previous]},{key}"  # YAML cuts {size: 1,3,3} at the commas
            elif key == "<<" and not event.style:
                merged += value if isinstance(value, list) else [value]
                if not all(isinstance(each, Keys) for each in merged):
                    raise InputError(f'{where}: "<<" takes the alias of a mapping, as in "<<: *layer".')
            elif key in keys:
                line = keys.places[key].rpartition(":")[2]
                raise InputError(
                    f'{where}: The key "{key}" repeats that of line {line}. Rename or remove one.'
                )
            else:
                keys.put(previous := key, value, where)
        for other in merged:
            for key in other:
                if key not in keys:
                    keys.put(key, other[key], other.places[key])
        return keys


def _plain_spaces(row: str) -> str:
    """A line without the tabs that mean nothing, and without the no-break spaces of text from a web page."""
    body = row.strip()
    indent = 0 if body.startswith("#") else len(row) - len(row.lstrip())
    return " " * indent + body.replace(":\xa0", ": ")


def _until_end(events: Iterator[Any]) -> Iterator[Any]:
    while not isinstance(event := next(events), yaml.CollectionEndEvent):
        yield event


def _plain(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text
