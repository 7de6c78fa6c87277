"""Small ONNX files, from PyTorch modules or from operators."""

import warnings

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn


class Lambda(nn.Module):
    """`function(x, *layers)`"""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def perturbed(module, seed=0):
    """In eval mode, with seeded weights, and norms and slopes that are not their harmless defaults."""
    random = torch.Generator().manual_seed(seed)
    for value in module.state_dict().values():
        if value.ndim == 1:
            value.uniform_(0.2, 1.2, generator=random)
        elif value.ndim:
            value.normal_(0, value[0].numel() ** -0.5, generator=random)
    return module.eval()


def save_module(path, module, shape, *, free=False, opset=17):
    """By the TorchScript exporter, which takes a hundredth of the other's time."""
    axes = {"x": {axis: f"size{axis}" for axis in (0, *range(2, len(shape) + 1))}} if free else None
    with warnings.catch_warnings(action="ignore"):
        example = torch.zeros(1, *shape)
        torch.onnx.export(
            module, (example,), path, input_names=["x"], dynamo=False, opset_version=opset, dynamic_axes=axes
        )
    return path


def save_operators(path, nodes, shape, opset=18, **constants):
    """From "x" to "y"."""
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, size)]
        for name, size in (("x", shape), ("y", [None] * len(shape)))
    ]
    arrays = {name: np.asarray(each) for name, each in constants.items()}
    stored = [
        numpy_helper.from_array(each.astype(np.float32) if each.dtype.kind == "f" else each, name)
        for name, each in arrays.items()
    ]
    graph = helper.make_graph(nodes, "net", *ends, stored)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8), path)
    return path
