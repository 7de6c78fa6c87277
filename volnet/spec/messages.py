"""Turn pydantic's findings into one message about one place in a spec."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from volnet.errors import did_you_mean
from volnet.fields import Place, SpecError
from volnet.spec.edges import EDGE_TYPES

# What pydantic appends to a location: the member of a union that failed, or that a key is at fault.
_MARK = re.compile(r"str|int|float|[a-z-]*\[.*\]")


def explain(error: ValidationError, root: type[BaseModel]) -> SpecError:
    # A misspelt key also makes the right one go missing, so it is the better thing to report.
    finding = min(error.errors(), key=lambda finding: finding["type"] != "extra_forbidden")
    kind, given, context = finding["type"], finding["input"], finding.get("ctx", {})
    steps = finding["loc"]
    if kind != "extra_forbidden" and steps[1:] and _MARK.fullmatch(str(steps[-1])):
        steps = steps[:-1]
    place, holder = _follow(root, steps)
    if kind == "extra_forbidden":
        keys = [field.alias or name for name, field in holder.model_fields.items()]
        key = str(place[-1])
        return SpecError(place, f'{_subject(place[:-1])} has no key "{key}". {did_you_mean(key, keys)}')
    if kind == "missing":
        lack = (
            f'needs the key "{place[-1]}". Add it'
            if isinstance(place[-1], str)
            else "is too short. Give z,y,x"
        )
        return SpecError(place, f"{_subject(place[:-1])} {lack}.")
    if kind == "union_tag_not_found":
        typed = [key for key in given if did_you_mean(key, ["type"]).startswith("Did")]
        hint = f'Did you mean "type" by "{typed[0]}"?' if typed else did_you_mean("", EDGE_TYPES)
        return SpecError((*place, *typed[:1]), f'{_subject(place)} needs the key "type". {hint}')
    if kind == "union_tag_invalid":
        hint = did_you_mean(context["tag"], re.findall("'(.*?)'", context["expected_tags"]))
        return SpecError(
            (*place, "type"), f'{_subject(place)} has the unknown type "{context["tag"]}". {hint}'
        )
    if kind == "literal_error":
        choices = [word.strip("'") for word in context["expected"].replace(" or ", ", ").split(", ")]
        advice = did_you_mean(str(given), [choice.lower() for choice in choices])
    elif kind in ("model_type", "dict_type", "model_attributes_type"):
        advice = "Give keys and values, as in {key: value}"
    elif kind in ("tuple_type", "list_type"):
        advice = "Give a list, as in [a, b]"
    else:
        advice = finding["msg"].removeprefix("Value error, ").replace("Input should", "It should")
        advice = (
            advice.partition(", unable to")[0]
            .replace("a valid ", "a ")
            .replace("a integer", "a whole number")
        )
    advice = advice[0].upper() + advice[1:] + "." * (advice[-1] not in ".?")
    if isinstance(given, Mapping) and kind == "value_error":
        return SpecError(place, f"{_subject(place)}: {advice}")
    return SpecError(place, f"{_subject(place)} is {_shown(given)}. {advice}")


def _shown(value: Any) -> str:
    if value is None:
        return "empty"
    if isinstance(value, str):
        return f'"{value[:60]}"'
    return str(value).lower() if isinstance(value, bool) else reprlib.repr(value)


def _subject(place: Place) -> str:
    """`"size" of edge "conv1"`, or `train.steps`."""
    if len(place) > 2 and place[:2] in (("network", "nodes"), ("network", "edges")):
        key = f'"{place[3]}" of ' if place[3:] else ""
        return f'{key}{str(place[1])[:-1]} "{place[2]}"'
    return f'"{".".join(map(str, place))}"' if place else "The spec"


def _sections(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from _sections(inner)


def _follow(root: type[BaseModel], steps: Place) -> tuple[Place, type[BaseModel]]:
    """The keys in pydantic's location, without the types of edges and targets, and the last one's section."""
    place: list[str | int] = []
    holder = root
    annotation: Any = root
    for step in steps:
        sections = list(_sections(annotation))
        if sections and get_origin(annotation) in (dict, tuple, list):
            annotation = Union[*sections]
        elif len(sections) > 1:
            annotation = next(kind for kind in sections if kind.model_fields["type"].default == step)
            continue
        elif sections:
            holder = sections[0]
            field = holder.model_fields.get(str(step))
            annotation = field.annotation if field else None
        place.append(step)
    return tuple(place), holder
