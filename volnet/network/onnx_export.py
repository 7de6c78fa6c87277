"""A model as ONNX, traced from the reference module by PyTorch's exporter."""

import json
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import torch
from google.protobuf.message import DecodeError
from onnx_ir.passes import common
from torch.export import Dim

from volnet import __version__
from volnet.geometry import Triple
from volnet.network.model import Model
from volnet.network.runtime import Runtime
from volnet.spec.edges import Weighted

OPSET, IR_VERSION = 18, 8


def traced(module: torch.nn.Module, **arguments: Any) -> Any:
    """The exporter's program, made without a word."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists torchvision's operators as missing
    with warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(module, opset_version=OPSET, dynamo=True, verbose=False, **arguments)


def to_onnx(model: Model) -> bytes:
    """A file that takes any batch and any valid size."""
    graph, fit = model.spec.graph, model.spec.graph.fit
    # The exporter fixes an axis of size 1, so the example is large enough that only broadcast ones have it.
    sizes = graph.input_sizes([least + 2 * step for least, step in zip(fit.smallest, fit.step, strict=True)])
    example = {node: torch.empty(2, graph.nodes[node].channels, *size) for node, size in sizes.items()}
    free = {node: [0, *(2 + axis for axis in range(3) if size[axis] > 1)] for node, size in sizes.items()}
    program = traced(
        model.network(Runtime("direct", "cpu")).requires_grad_(False),
        kwargs={"x": example},
        dynamic_shapes={"x": {node: dict.fromkeys(axes, Dim.DYNAMIC) for node, axes in free.items()}},
        input_names=graph.inputs,
        output_names=graph.outputs,
    )
    for value, name in zip(program.model.graph.outputs, graph.outputs, strict=True):
        value.name = name  # some PyTorch versions rename outputs that are one value
    common.NameFixPass()(program.model)  # an input or output may be named like one of the exporter's values
    common.ClearMetadataAndDocStringPass()(program.model)  # stack traces, with this machine's paths
    proto = program.model_proto
    proto.ir_version, proto.producer_name, proto.producer_version = IR_VERSION, "volnet", __version__
    net, ends = proto.graph, [*proto.graph.input, *proto.graph.output]
    net.name = model.spec.name
    net.ClearField("value_info")  # its sizes are in the exporter's symbols, which are renamed below
    for value in (*ends, *net.initializer):
        value.ClearField("metadata_props")  # which this version of the format lacks
    for end in ends:
        batch, channels, *size = end.type.tensor_type.shape.dim
        batch.dim_param, channels.dim_value = "n", graph.nodes[end.name].channels
        for length, axis in zip(size, "zyx", strict=True):
            length.dim_param = f"{end.name}_{axis}"
    onnx.helper.set_model_props(proto, _metadata(model) | _since_version_1(model, sizes))
    return proto.SerializeToString(deterministic=True)


def is_export(path: Path, model: Model) -> bool:
    """Whether a file was exported from this model. Its bytes vary with the version of the exporter."""
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
    except (OSError, DecodeError):
        return False
    stated = {entry.key: entry.value for entry in proto.metadata_props}
    if not _metadata(model).items() <= stated.items():
        return False
    if "digest" in stated:
        return stated["digest"] == json.dumps(model.digest())
    # Version 1 stated no digest, and the rest is alike for all checkpoints. It stored each tensor whole.
    network = model.network(Runtime("direct", "cpu"))
    kernels = [
        network.kernel(name) for name, edge in network.graph.edges.items() if isinstance(edge, Weighted)
    ]
    others = [each for key, each in model.weights.items() if each.ndim and not key.endswith("/weight")]
    stored = {each.raw_data for each in proto.graph.initializer}
    return all(each.detach().numpy().tobytes() in stored for each in kernels + others)


def _since_version_1(model: Model, sizes: Mapping[str, Triple]) -> dict[str, str]:
    """The digest, and the rest of what an import needs to give the model back."""
    graph, targets = model.spec.graph, {node: model.target(node) for node in model.spec.graph.outputs}
    metadata = {
        "digest": model.digest(),
        "example_input": sizes,
        "targets": {
            node: each.model_dump(mode="json", exclude={"outputs"}) for node, each in targets.items() if each
        },
        "images": {node: each.model_dump(mode="json") for node, each in model.images.items()},
        "edge": model.edge,
        "patch": graph.patch and (graph.patch, graph.halo),
    }
    return {key: json.dumps(value) for key, value in metadata.items()}


def _metadata(model: Model) -> dict[str, str]:
    graph = model.spec.graph
    metadata = {
        "normalization": {node: each.model_dump(mode="json") for node, each in model.normalization.items()},
        "voxel_size": model.voxel_size,
        "outputs": model.outputs,
        "smallest_input": graph.input_sizes(graph.fit.smallest),
        "input_step": graph.fit.step,
    }
    return {key: json.dumps(value) for key, value in metadata.items()}
