"""Writes the JSON Schema that editors read, specs/schema.json: `python tests/spec_schema.py`."""

import ast
import inspect
import itertools
import json
from typing import Any, get_args

from pydantic.json_schema import GenerateJsonSchema

from volnet.fields import AXES, Margin, Section, Size
from volnet.spec.edges.base import AnyPadding
from volnet.spec.functions import Activation, Initialiser
from volnet.spec.load import SHIPPED
from volnet.spec.nodes import Norm
from volnet.spec.schema import Blank, SpecFile


def _sizes(least: int) -> dict[str, Any]:
    number = {"type": "integer", "minimum": least}
    array = {"type": "array", "items": number, "minItems": 1, "maxItems": 3}
    return {"anyOf": [number, array, {"type": "string"}]}


def _function(kind: Any) -> dict[str, Any]:
    name = {"enum": [*kind.DEFAULTS, *kind.ALIASES]}
    args = {"type": ["array", "number", "string"], "items": {"type": "number"}}
    full = {"properties": {"type": name, "args": args}, "additionalProperties": False}
    return {"anyOf": [name, {"type": "object", "required": ["type"], **full}]}


def _validator(annotated: Any) -> Any:
    return get_args(annotated)[1].func


def _docstrings(kind: Any) -> dict[str, str]:
    """The text under each field. pydantic could find it, but then every command would wait for that."""
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        if issubclass(base, Section) and inspect.get_annotations(base):
            for line, below in itertools.pairwise([*ast.parse(inspect.getsource(base)).body[0].body, None]):
                if isinstance(line, ast.AnnAssign):
                    found[line.target.id] = isinstance(below, ast.Expr) and inspect.cleandoc(
                        below.value.value
                    )
    return {name: text for name, text in found.items() if text and name in kind.model_fields}


class _WithShortForms(GenerateJsonSchema):
    """pydantic describes what a value becomes. An editor must also accept what may be typed for it."""

    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        full, function = super().function_before_schema(schema), schema["function"]["function"]
        short = ["string", "number", "boolean"]
        if function in (_validator(Size), _validator(Margin)):
            return _sizes(least=int(function is _validator(Size)))
        if function is _validator(Norm):
            return {"enum": ["batch", "group", "instance", "none", False, None]}
        if full.get("uniqueItems"):  # a set of axes
            return {"type": ["array", "integer", "string"], "items": {"enum": [*AXES, *range(-4, 4)]}}
        if function is Blank.func:
            return {"anyOf": [full, {"type": "null"}]}
        if full.get("type") == "object":
            return full | {"type": ["object", "string"]}
        if full.get("type") == "array":
            return {"anyOf": [full, *([full["items"]] if "items" in full else []), {"type": short[:2]}]}
        return {"anyOf": [full, {"type": short}]} if "$ref" in full else full

    def function_plain_schema(self, schema: Any) -> dict[str, Any]:
        """Only an axis and a padding are validated this way."""
        if schema["function"]["function"] is _validator(AnyPadding):
            return {"type": ["string", "integer", "array"]}
        return {"enum": [*AXES, "channel", "channels", *range(-4, 4)]}

    def model_schema(self, schema: Any) -> dict[str, Any]:
        kind = schema["cls"]
        if kind in (Activation, Initialiser):
            return _function(kind)
        described = super().model_schema(schema)
        for name, text in _docstrings(kind).items():
            described["properties"][kind.model_fields[name].alias or name]["description"] = text
        return described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _build(kind: Any) -> None:
    """Sections are built on first use, and the schema shows defaults that no command may have used yet."""
    for each in kind.__subclasses__():
        each.model_rebuild()
        _build(each)


def json_schema() -> dict[str, Any]:
    _build(Section)
    schema = SpecFile.model_json_schema(schema_generator=_WithShortForms)
    network = schema["properties"]["network"]
    network["anyOf"] = [{"$ref": network.pop("$ref")}, {"type": "string"}]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "volnet spec"}


if __name__ == "__main__":
    (SHIPPED / "schema.json").write_text(json.dumps(json_schema(), indent=1) + "\n", encoding="utf-8")
