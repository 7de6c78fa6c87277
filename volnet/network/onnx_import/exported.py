"""What a file from `volnet export` says of itself, so that it comes back as the model that it was."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from pydantic import PositiveFloat, TypeAdapter

from volnet.errors import InputError
from volnet.geometry import Triple, triple
from volnet.network.manifest import Images
from volnet.network.onnx_import.reading import OnnxNet
from volnet.spec.normalization import Normalization


@dataclass(frozen=True)
class Exported:
    normalization: dict[str, Normalization] = field(default_factory=dict)
    voxel_size: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    outputs: dict[str, tuple[dict[str, Any], dict[str, Any] | None]] = field(default_factory=dict)
    """The stamp and the target of each."""
    sizes: dict[str, Triple] = field(default_factory=dict)
    """Valid ones, for each input."""
    images: dict[str, Images] = field(default_factory=dict)
    edge: Literal["mirror", "valid"] = "mirror"
    patch: tuple[Triple, Triple] | None = None
    """With its halo."""


def exported_facts(net: OnnxNet) -> Exported:
    """Nothing, for another program's file."""
    if net.proto.producer_name != "volnet":
        return Exported()
    try:
        stated = {entry.key: json.loads(entry.value) for entry in net.proto.metadata_props}
        targets, example = stated.get("targets", {}), stated.get("example_input")
        stated["outputs"] = {
            node: (stated["outputs"].get(node, {}), targets.get(node)) for node in net.outputs
        }
        larger = np.multiply(stated["input_step"], 2)
        stated["sizes"] = example or {
            node: triple(larger + size) for node, size in stated["smallest_input"].items()
        }
        return TypeAdapter(Exported).validate_python(stated)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(
            f"{net.name} is from volnet, but its metadata are damaged. Export it again."
        ) from None
