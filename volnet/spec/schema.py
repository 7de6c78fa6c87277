"""The layout of a spec file, and its JSON Schema."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic.json_schema import GenerateJsonSchema

from volnet.fields import Section
from volnet.spec.edges import AnyEdge
from volnet.spec.nodes import Node
from volnet.spec.targets import DEFAULT_TARGETS, AnyTargets
from volnet.spec.training import Data, Train
from volnet.spec.unet import UNet

VERSION = 1
MOST_NODES = 10_000

Name = Annotated[str, Field(min_length=1, max_length=200)]


def _blank(value: Any) -> Any:
    return {} if value is None else value


Blank = BeforeValidator(_blank)


class Net(Section):
    """Nodes and edges, or a template that expands to them."""

    nodes: Annotated[dict[Name, Annotated[Node, Blank]], Blank] = Field(default_factory=dict)
    edges: Annotated[dict[Name, AnyEdge], Blank] = Field(default_factory=dict)
    unet: Annotated[UNet | None, Blank] = None

    @model_validator(mode="after")
    def _one_or_the_other(self) -> Self:
        if self.unet and (self.nodes or self.edges):
            raise ValueError('Give either "unet", or "nodes" and "edges"')
        return self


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


class _WithShortForms(GenerateJsonSchema):
    """pydantic describes what a value becomes. An editor must also accept what may be typed for it."""

    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        full, function = super().function_before_schema(schema), schema["function"]["function"]
        short = ["string", "number", "boolean"]
        if function is _blank:
            return {"anyOf": [full, {"type": "null"}]}
        if full.get("type") == "object":
            return full | {"type": ["object", "string"]}
        if full.get("type") == "array":
            return {"anyOf": [full, *([full["items"]] if "items" in full else []), {"type": short[:2]}]}
        return {"anyOf": [full, {"type": short}]} if "$ref" in full else full

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    schema = SpecFile.model_json_schema(schema_generator=_WithShortForms)
    network = schema["properties"]["network"]
    network["anyOf"] = [{"$ref": network.pop("$ref")}, {"type": "string"}]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "volnet spec"}


if __name__ == "__main__":  # python -m volnet.spec.schema specs/schema.json
    Path(sys.argv[1]).write_text(json.dumps(json_schema(), indent=1) + "\n", encoding="utf-8")
