"""What each job of a batch reads and writes. No output is another's, or any input."""

import collections
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from volnet.errors import InputError
from volnet.files.recipe import Recipe
from volnet.jobs.patterns import expand, fields_of, is_pattern
from volnet.jobs.templates import Template
from volnet.volumes import AS_STATED, Name, open_volume, parse_name
from volnet.volumes.formats import NO_FORMAT
from volnet.volumes.names import enclosing_store, format_of_suffix
from volnet.volumes.partial import DEFAULT_DATASET, place_of
from volnet.volumes.source import StoredVolume


@dataclass(frozen=True)
class Item:
    """An input, with the values that it gives the fields of the outputs' names."""

    input: str
    fields: Mapping[str, object]


def items_of(names: Sequence[Name], outputs: Sequence[Template], commands: Sequence[str]) -> list[Item]:
    """The inputs among `names`, less what these `commands` wrote in the places of the `outputs`."""
    items = [Item(name, fields_of(name)) for name in expand(names)]
    if len(items) < 2 and not any(map(is_pattern, names)):
        return items
    holders: dict[Path, set[str]] = collections.defaultdict(
        set
    )  # each with the inputs whose outputs it holds
    for item in items:
        for template in outputs:
            if not (name := parse_name(template.filled(**item.fields))).remote:
                place = Path(place_of(name))
                for holder in [*place.parents, *[place] * bool(name.dataset)]:
                    holders[holder].add(item.input)
    stamps = [Recipe(command, 0).stamp.parts["command"] for command in commands]

    def is_output(item: Item) -> bool:
        if (name := parse_name(item.input)).remote:
            return False
        store = enclosing_store(place := place_of(name))
        folder = Path(store[1] if store else place).parent
        holds_others = bool(holders.get(Path(place), set()) - {item.input})
        if holds_others and not format_of_suffix(name.path.name):
            return True
        if not (holds_others or folder in holders):
            return False
        # A pattern may name a dataset that an output lacks, so the file alone is tried too.
        if (record := _record(item.input)) is None and (record := _record(name.location)) is None:
            return holds_others
        return "fingerprint" in record and record.get("recipe", {}).get("command", stamps[0]) in stamps

    return [item for item in items if not is_output(item)]


def _record(name: str) -> Mapping[str, Any] | None:
    """What volnet noted in a volume, or None if the name leads to none."""
    with contextlib.suppress(InputError), open_volume(f"{name}@t=0", AS_STATED.secondary()) as volume:
        assert isinstance(volume, StoredVolume)
        return volume.source.record
    return None


def refuse_clashes(inputs: Sequence[Name], outputs: Sequence[tuple[str, str]]) -> None:
    """`outputs` has each output's name after that of its input."""
    read = {_place(name): name for name in inputs}
    written: dict[tuple[str, str], str] = {}
    for source, name in outputs:
        place = _place(name)
        # A job can tell for itself whether it adds to its input's HDF5 file, or would replace the input.
        is_own_file = place[0] == _place(source)[0] and (format_of_suffix(place[0]) or NO_FORMAT).has_datasets
        if place in read and not is_own_file:
            raise InputError(
                f"{name}, the output for {source}, is also an input. Write the outputs to another folder."
            )
        if written.setdefault(place, source) != source:
            raise InputError(
                f"{written[place]} and {source} would both be written to {name}. Put {{name}} in the "
                "output's name, and {folder} for inputs of one name in several folders, or rename one."
            )


def _place(name: Name) -> tuple[str, str]:
    parsed = parse_name(name)
    return place_of(parsed), parsed.dataset or DEFAULT_DATASET
