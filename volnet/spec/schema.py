"""The layout of a spec file, and the message for values that do not follow it."""

import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from volnet.errors import did_you_mean
from volnet.fields import Margin, Place, Section, Size, SpecError
from volnet.spec.edges import EDGE_TYPES, AnyEdge
from volnet.spec.nodes import Node
from volnet.spec.targets import DEFAULT_TARGETS, AnyTargets
from volnet.spec.training import Data, Train
from volnet.spec.unet import UNet

VERSION = 1
MOST_NODES = 10_000
# What pydantic appends to a location: the member of a union that failed, or that a key is at fault.
_MARK = re.compile(r"str|int|float|[a-z-]*\[.*\]")

Name = Annotated[str, Field(min_length=1, max_length=200)]
Blank = BeforeValidator(lambda value: {} if value is None else value)


class Net(Section):
    """Nodes and edges, or a template that expands to them."""

    nodes: Annotated[dict[Name, Annotated[Node, Blank]], Blank] = Field(default_factory=dict)
    edges: Annotated[dict[Name, AnyEdge], Blank] = Field(default_factory=dict)
    unet: Annotated[UNet | None, Blank] = None
    patch: Size | None = None
    """The one size of output that inference runs the net at, for a net that sees its whole patch."""
    halo: Margin = (0, 0, 0)
    """The voxels that inference drops at each side of that patch."""

    @model_validator(mode="after")
    def _one_or_the_other(self) -> Self:
        if self.unet and (self.nodes or self.edges):
            raise ValueError('Give either "unet", or "nodes" and "edges"')
        if any(2 * halo >= size for halo, size in zip(self.halo, self.patch or (1, 1, 1), strict=True)):
            raise ValueError('"halo" needs a "patch" beside it that is more than twice as large')
        return self

    def expanded(self) -> "Net":
        if not self.unet:
            return self
        nodes, edges = self.unet.expand()
        return Net.model_validate({"nodes": nodes, "edges": edges, "patch": self.patch, "halo": self.halo})


class SpecFile(Section):
    """A volnet spec: a net, and how to train it."""

    volnet: int = Field(default=VERSION, ge=1, le=VERSION)
    """The version of the format."""
    name: Name | None = None
    """By default, the file's name."""
    network: Net
    """The net, or the name of a file or shipped spec that holds it."""
    data: Annotated[Data, Blank] = Data()
    target: Annotated[AnyTargets, Blank] = DEFAULT_TARGETS
    train: Annotated[Train, Blank] = Train()


def validate(root: Mapping[str, Any]) -> SpecFile:
    network = root.get("network")
    nodes = network.get("nodes") if isinstance(network, Mapping) else None
    if isinstance(nodes, Mapping) and len(nodes) > MOST_NODES:
        raise SpecError(
            ("network", "nodes"), f"The net has {len(nodes):,} nodes. Keep it to {MOST_NODES:,} at most."
        )
    try:
        return SpecFile.model_validate(root)
    except ValidationError as error:
        raise _explain(error) from None


def _explain(error: ValidationError) -> SpecError:
    """One message about one place, from all that pydantic found."""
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
        hint = did_you_mean(tag := context["tag"], re.findall("'(.*?)'", context["expected_tags"]))
        return SpecError((*place, "type"), f'{_subject(place)} has the unknown type "{tag}". {hint}')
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
