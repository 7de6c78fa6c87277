"""Writes the JSON Schema that editors read, specs/schema.json: `python tests/spec_schema.py`."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from volnet.spec.load import SHIPPED
from volnet.spec.schema import Blank, SpecFile


class _WithShortForms(GenerateJsonSchema):
    """pydantic describes what a value becomes. An editor must also accept what may be typed for it."""

    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        full, function = super().function_before_schema(schema), schema["function"]["function"]
        short = ["string", "number", "boolean"]
        if function is Blank.func:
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


if __name__ == "__main__":
    (SHIPPED / "schema.json").write_text(json.dumps(json_schema(), indent=1) + "\n", encoding="utf-8")
