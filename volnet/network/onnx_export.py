"""A model as ONNX, traced from the reference module by PyTorch's exporter."""

import json
import logging
import warnings

import torch
from onnx_ir.passes import common
from torch.export import Dim

from volnet import __version__
from volnet.network.model import Model
from volnet.network.runtime import Runtime

OPSET, IR_VERSION = 18, 8


def to_onnx(model: Model) -> bytes:
    """A file that takes any batch and any valid size. The same model gives the same bytes."""
    graph, fit = model.spec.graph, model.spec.graph.fit
    # The exporter fixes an axis of size 1, so the example is large enough that only broadcast ones have it.
    sizes = graph.input_sizes([least + 2 * step for least, step in zip(fit.smallest, fit.step, strict=True)])
    example = {node: torch.empty(2, graph.nodes[node].channels, *size) for node, size in sizes.items()}
    free = {node: [0, *(2 + axis for axis in range(3) if size[axis] > 1)] for node, size in sizes.items()}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists torchvision's operators as missing
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            model.network(Runtime("direct", "cpu")).requires_grad_(False),
            kwargs={"x": example},
            dynamic_shapes={"x": {node: dict.fromkeys(axes, Dim.DYNAMIC) for node, axes in free.items()}},
            input_names=graph.inputs,
            output_names=graph.outputs,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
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
    metadata = {
        "normalization": {node: each.model_dump(mode="json") for node, each in model.normalization.items()},
        "voxel_size": model.voxel_size,
        "outputs": model.outputs,
        "smallest_input": graph.input_sizes(fit.smallest),
        "input_step": fit.step,
    }
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    return proto.SerializeToString(deterministic=True)
