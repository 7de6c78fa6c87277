"""Run a translated net beside ONNX Runtime, which by now is given nothing but operators that volnet knows."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from volnet.errors import InputError
from volnet.geometry import Triple, format_shape
from volnet.machine import format_bytes, usable_cores, usable_memory
from volnet.network.model import Model
from volnet.network.onnx_import.reading import OnnxNet
from volnet.network.onnx_import.tensors import in_volnet_order
from volnet.network.onnx_import.translation import Translation
from volnet.network.runtime import Runtime
from volnet.spec.costs import inference_memory
from volnet.spec.edges import Weighted
from volnet.spec.graph import Graph

TOLERANCE = 1e-4
_MOST_BY_ROUNDING = 1e-3


def difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The largest, as a share of the largest value where that is over 1."""
    if ours.shape != theirs.shape:
        return math.inf
    return float(np.nan_to_num(np.abs(ours - theirs).max() / max(np.abs(theirs).max(), 1), nan=math.inf))


def check(
    net: OnnxNet, translation: Translation, model: Model, sizes: Mapping[str, Triple], tolerance: float
) -> float:
    """The difference on a random input of these sizes, or a refusal if it is too large."""
    graph, given = model.spec.graph, " and ".join(map(format_shape, sizes.values()))
    batch = max(each.batch for each in translation.inputs.values())
    if (needed := 2 * batch * inference_memory(graph, graph.shapes(sizes))) > usable_memory():
        raise InputError(
            f"{net.name} needs {format_bytes(needed)} of memory to be checked on an input of {given}. Import "
            "it on a larger machine, or export it with a smaller input."
        )
    random, inputs = np.random.default_rng(0), {}
    for name, tensor in translation.inputs.items():
        size = dict(zip("nczyx", (tensor.batch, tensor.layer.channels, *sizes[name]), strict=True))
        inputs[name] = random.standard_normal([size[axis] for axis in tensor.axes], np.float32)
    expected = {}
    for name, y in zip(net.outputs, _run(net, inputs, given), strict=True):
        if not np.isfinite(y).all():
            raise InputError(
                f'{net.name} gives NaN or infinite values in "{name}". Export an earlier checkpoint.'
            )
        expected[name] = in_volnet_order(y, translation.outputs[name].axes)
    ordered = {name: in_volnet_order(x, translation.inputs[name].axes) for name, x in inputs.items()}
    # Norms over a few voxels magnify rounding. Where memory allows, ours is ruled out before a refusal.
    has_room = batch * _float64_bytes(graph, sizes) < usable_memory() / 2
    for dtype in (torch.float32, torch.float64)[: 1 + has_room]:
        with torch.no_grad():
            network = model.network(Runtime("direct", "cpu")).to(dtype)
            ours = network.compute({name: torch.tensor(x, dtype=dtype) for name, x in ordered.items()}, False)
        found, name = max((difference(ours[name].numpy(), y), name) for name, y in expected.items())
        if found <= tolerance:
            return found
    remedy = "If the net takes other sizes, give the one that it was trained at as --patch."
    if found < _MOST_BY_ROUNDING:
        remedy = f"Rounding can do that. To accept it, give --max-difference {2 * found:.1g}."
    raise InputError(
        f'{net.name} cannot be imported: on a random input of {given}, its output "{name}" differs from '
        f"ONNX Runtime's by {found:.2g}, and {tolerance:g} is allowed. {remedy}"
    )


def _float64_bytes(graph: Graph, sizes: Mapping[str, Triple]) -> int:
    """In float64, PyTorch convolves by copying out every window."""
    shapes = graph.shapes(sizes)
    windows = (
        math.prod(edge.size) * max(math.prod(shapes[edge.source]), math.prod(shapes[edge.target]))
        for edge in graph.edges.values()
        if isinstance(edge, Weighted)
    )
    return 2 * inference_memory(graph, shapes) + 8 * max(windows, default=0)


def _with_exact_norms(net: OnnxNet) -> onnx.ModelProto:
    """ONNX Runtime sums a norm's values one by one in float32, and so is off by 1e-2 on a large patch."""
    proto = copy.deepcopy(net.proto)
    proto.graph.ClearField("node")
    for node in net.proto.graph.node:
        is_norm = node.op_type in ("InstanceNormalization", "GroupNormalization")
        proto.graph.node.extend(_norm_in_float64(node, net.opset) if is_norm else [node])
    return proto


def _norm_in_float64(norm: onnx.NodeProto, opset: int) -> list[onnx.NodeProto]:
    nodes: list[onnx.NodeProto] = []

    def op(kind: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(
            onnx.helper.make_node(kind, inputs, [f"{norm.output[0]} step {len(nodes)}"], **attributes)
        )
        return nodes[-1].output[0]

    def constant(values: Any) -> str:
        return op("Constant", value=onnx.numpy_helper.from_array(np.array(values)))

    def mean(x: str) -> str:
        return op("ReduceMean", x, constant([2])) if opset >= 18 else op("ReduceMean", x, axes=[2])

    (x, weight, bias), given = (
        norm.input,
        {each.name: onnx.helper.get_attribute_value(each) for each in norm.attribute},
    )
    grouped = op(
        "Reshape", op("Cast", x, to=onnx.TensorProto.DOUBLE), constant([0, given.get("num_groups", 0), -1])
    )
    centred = op("Sub", grouped, mean(grouped))
    deviation = op("Sqrt", op("Add", mean(op("Mul", centred, centred)), constant(given.get("epsilon", 1e-5))))
    y = op("Cast", op("Div", centred, deviation), to=onnx.TensorProto.FLOAT)
    y = op("Reshape", y, op("Concat", constant([0]), op("Shape", weight), constant([-1]), axis=0))
    y = op(
        "Add", op("Mul", y, op("Reshape", weight, constant([-1, 1]))), op("Reshape", bias, constant([-1, 1]))
    )
    op("Reshape", y, op("Shape", x))
    nodes[-1].output[0] = norm.output[0]
    return nodes


def _run(net: OnnxNet, inputs: Mapping[str, np.ndarray], given: str) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, min(torch.get_num_threads(), usable_cores())
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    try:
        session = onnxruntime.InferenceSession(
            _with_exact_norms(net).SerializeToString(), options, ["CPUExecutionProvider"]
        )
        return session.run(None, inputs)
    except Exception as error:  # its errors have no other class in common
        reason = str(error).strip().partition("\n")[0][-300:].rstrip(".")
        raise InputError(
            f"{net.name} cannot be checked, since ONNX Runtime fails on an input of {given}: {reason}. "
            "Export it again, or give --patch with a size that it takes."
        ) from None
