"""YAML as plain values, with the line of every key.

PyYAML composes the nodes. Its constructors do not suit a spec: they forget lines, let a repeated key win, do
not limit what aliases expand to, and read the folder `2024_01` as a number.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import yaml

from volnet.errors import InputError
from volnet.fields import Place
from volnet.spec.text import MOST_BYTES

MOST_DEPTH = 32

_PARSER: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_TOO_DEEP = f"The spec nests over {MOST_DEPTH} levels deep. Flatten it."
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

    def locate(self, place: Place) -> str:
        """Where a place was written, or else the nearest place above it that was."""
        value: Any = self
        where = self.where
        for step in place:
            if isinstance(value, Keys) and isinstance(step, str) and step in value:
                value, where = value[step], value.places[step]
            elif isinstance(value, list) and isinstance(step, int) and step < len(value):
                value = value[step]
                where = getattr(value, "where", where)
        return where


class _Loader(_PARSER, yaml.composer.Composer):
    """libyaml's parser under PyYAML's composer. The composer in C would crash on deep nesting."""

    check_node, get_node = yaml.composer.Composer.check_node, yaml.composer.Composer.get_node

    def __init__(self, text: str, at: Callable[[Any], str]) -> None:
        _PARSER.__init__(self, text)
        self.anchors, self._at = {}, at

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML lets an anchor be defined again
            if event.tag not in (None, "!"):
                raise InputError(f"{self._at(event)}: A spec takes no YAML tags. Remove the one here.")
        elif not getattr(self.anchors.get(event.anchor), "end_mark", None):  # an open node has no end yet
            raise InputError(
                f'{self._at(event)}: The alias "*{event.anchor}" has no anchor. '
                f'Define "&{event.anchor}" above it, or put the text in quotes.'
            )
        try:
            return super().compose_node(parent, index)
        except RecursionError:
            raise InputError(f"{self._at(event)}: {_TOO_DEEP}") from None


class Reader:
    """Reads a spec and the files that it includes, which share one limit on their expanded size."""

    def __init__(self) -> None:
        self._size = 0
        self.typed: set[str] = set()  # the values that came from the command line, which has no `lines`

    def read(self, text: str, name: str, *, lines: bool = True) -> Any:
        self._where = lambda line: f"{name}:{line + 1}" if lines else name
        self._texts = set() if lines else self.typed
        rows = text.split("\n")
        for number, row in enumerate(rows):
            if re.match(r"[^#\"'\t]*\t\s*[^#\s]", row):
                raise InputError(f"{self._where(number)}: This line has a tab. Use spaces in YAML.")
        try:
            return self._only_document(_Loader("\n".join(map(_plain_spaces, rows)), self._at))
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

    def _at(self, part: Any) -> str:
        return self._where(part.start_mark.line)

    def _only_document(self, loader: _Loader) -> Any:
        documents = []
        while loader.check_node():
            where = self._at(loader.peek_event())
            if (value := self._value(loader.get_node(), 0)) is not None:
                documents.append(value)
            if documents[1:]:
                raise InputError(f'{where}: A second document starts here. Remove the "---".')
        return documents[0] if documents else None

    def _value(self, node: Any, depth: int) -> Any:
        """A node that aliases share is built, and counted, once for each of them."""
        self._size += 2 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if self._size > MOST_BYTES:
            raise InputError(
                f"{self._at(node)}: The spec is over 1 MB once its aliases and includes are expanded. "
                "Make it smaller."
            )
        if depth > MOST_DEPTH:
            raise InputError(f"{self._at(node)}: {_TOO_DEEP}")
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth + 1)
        self._texts.add(node.value)
        return node.value if node.style else _plain(node.value)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> Keys:
        keys, merged, previous = Keys(self._at(node)), list[Keys](), ""
        for name, item in node.value:
            key, where = name.value, self._at(name)
            if not isinstance(name, yaml.ScalarNode):
                raise InputError(f"{where}: A key must be a name. Put it in quotes, or remove it.")
            self._size += 2 + len(key)
            value = self._value(item, depth)
            if node.flow_style and value is None and _NUMBERS.fullmatch(f"{keys.get(previous)},{key}"):
                keys[previous] = f"{keys[previous]},{key}"  # YAML cuts {size: 1,3,3} at the commas
            elif key == "<<" and not name.style:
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


def _plain(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text
