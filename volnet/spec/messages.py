"""Turn pydantic's findings into one message about one place in a spec."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from volnet.errors import did_you_mean
from volnet.fields import Place, SpecError
from volnet.spec.edges import EDGE_TYPES

# What pydantic appends to a location: the member of a union that failed, or that a key is at fault.
_MARK = re.compile(r"str|int|float|[a-z-]*\[.*\]")


def explain(error: ValidationError) -> SpecError:
    # A misspelt key also makes the right one go missing, so it is the better thing to report.
    finding = min(error.errors(), key=lambda finding: finding["type"] != "unknown_key")
    kind, given, context = finding["type"], finding["input"], finding.get("ctx", {})
    place = _without_types(finding["loc"])
    if kind == "unknown_key":
        hint = did_you_mean(context["key"], context["valid"])
        return SpecError((*place, context["key"]), f"{_subject(place)} {finding['msg']}. {hint}")
    if place[1:] and _MARK.fullmatch(str(place[-1])):
        place = place[:-1]
    if kind == "missing":
        if isinstance(place[-1], int):
            return SpecError(place, f"{_subject(place[:-1])} is too short. Give z,y,x.")
        return SpecError(place, f'{_subject(place[:-1])} needs the key "{place[-1]}". Add it.')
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
        advice = finding["msg"].removeprefix("Value error, ").partition(", unable to")[0]
        advice = advice.replace("Input should", "It should").replace("a valid ", "a ")
        advice = advice.replace("a integer", "a whole number")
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


def _without_types(steps: Place) -> Place:
    """In a location, pydantic puts the type of an edge or a target after the keys that lead to it."""
    place = list(steps)
    if place[:1] == ["target"]:
        del place[1:2]
    if place[:2] in (["network", "edges"], ["target", "outputs"]):
        del place[3:4]
    return tuple(place)
