"""Run a translated net beside ONNX Runtime, which by now is given nothing but operators that volnet knows."""

import math
from collections.abc import Mapping

import numpy as np
import onnxruntime
import torch

from volnet.errors import InputError
from volnet.geometry import Triple, format_shape
from volnet.machine import format_bytes, usable_cores, usable_memory
from volnet.network.model import Model
from volnet.network.onnx_import.reading import OnnxNet
from volnet.network.onnx_import.translation import Translation
from volnet.network.runtime import Runtime
from volnet.spec.costs import inference_memory

TOLERANCE = 1e-4
_ALL = "nczyx"


def in_volnet_order(array: np.ndarray, axes: str) -> np.ndarray:
    """`(n, c, z, y, x)`, from an array with some of those axes."""
    lacking = "".join(axis for axis in _ALL if axis not in axes)
    return np.einsum(f"{axes}{lacking}->{_ALL}", array.reshape(array.shape + (1,) * len(lacking)))


def difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The largest, as a share of the largest value where that is over 1."""
    if ours.shape != theirs.shape:
        return math.inf
    return float(np.nan_to_num(np.abs(ours - theirs).max() / max(np.abs(theirs).max(), 1), nan=math.inf))


def check(net: OnnxNet, translation: Translation, model: Model, sizes: Mapping[str, Triple]) -> float:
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
        size = dict(zip(_ALL, (tensor.batch, tensor.layer.channels, *sizes[name]), strict=True))
        inputs[name] = random.standard_normal([size[axis] for axis in tensor.axes], np.float32)
    expected = dict(zip(net.outputs, _run(net, inputs, given), strict=True))
    with torch.no_grad():
        network = model.network(Runtime("direct", "cpu"))
        ordered = {name: in_volnet_order(x, translation.inputs[name].axes) for name, x in inputs.items()}
        results = network.compute({name: torch.tensor(x) for name, x in ordered.items()}, False)
    differences = {}
    for (name, theirs), ours in zip(expected.items(), results.values(), strict=True):
        if not np.isfinite(theirs).all():
            raise InputError(
                f'{net.name} gives NaN or infinite values in "{name}". Export an earlier checkpoint.'
            )
        differences[name] = difference(ours.numpy(), in_volnet_order(theirs, translation.outputs[name].axes))
        if differences[name] > TOLERANCE:
            raise InputError(
                f'{net.name} cannot be imported: on a random input of {given}, its output "{name}" differs '
                f"from ONNX Runtime's by {differences[name]:.2g}, and {TOLERANCE:g} is allowed. If the net "
                "takes other sizes, give the one that it was trained at as --patch."
            )
    return max(differences.values())


def _run(net: OnnxNet, inputs: Mapping[str, np.ndarray], given: str) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, min(torch.get_num_threads(), usable_cores())
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    try:
        session = onnxruntime.InferenceSession(
            net.proto.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        return session.run(None, inputs)
    except Exception as error:  # its errors have no other class in common
        reason = str(error).strip().partition("\n")[0][-300:].rstrip(".")
        raise InputError(
            f"{net.name} cannot be checked, since ONNX Runtime fails on an input of {given}: {reason}. "
            "Export it again, or give --patch with a size that it takes."
        ) from None
