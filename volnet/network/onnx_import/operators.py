"""The ONNX operators that become edges and norms, or only move axes. Each takes its inputs in order."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from volnet.network.onnx_import.fusion import short
from volnet.network.onnx_import.layers import Layer, Link, Misfit, Unsupported, combined, padding_of
from volnet.network.onnx_import.reading import FLOATS
from volnet.network.onnx_import.resizing import resize
from volnet.network.onnx_import.tensors import Operator, Reshaped, Tensor, in_volnet_order, reshaped
from volnet.spec.functions import Activation
from volnet.spec.windows import Spread, Window

_LARGEST_POOL = 4  # a wider window that spans its whole input is a global pool
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def _ends(op: Operator, x: Tensor) -> tuple[list[int], list[int]]:
    pads = op.get("pads", [0] * 2 * (len(x.axes) - 2))
    return x.spatial(pads[: len(pads) // 2], 0), x.spatial(pads[len(pads) // 2 :], 0)


def _steps(op: Operator, x: Tensor, key: str, default: int = 1) -> list[int]:
    return x.spatial(op.get(key, [default] * (len(x.axes) - 2)), default)


def _halves(total: int, odd_first: bool) -> tuple[int, int]:
    before = (total + odd_first) // 2
    return before, total - before


def _windows(
    op: Operator, x: Tensor, size: Sequence[int], more: Sequence[Window] = (Window(),) * 3
) -> list[Window]:
    """The far end is padded or cropped to the last window, so that no voxel is left over at this size."""
    windows, auto = [], op.get("auto_pad", "NOTSET")
    axes = zip(
        x.layer.shape[1:],
        size,
        _steps(op, x, "dilations"),
        _steps(op, x, "strides"),
        *_ends(op, x),
        strict=True,
    )
    for axis, (n, k, dilation, stride, before, after) in enumerate(axes):
        span = (k - 1) * dilation + 1
        if auto.startswith("SAME"):
            before, after = _halves(max((-(-n // stride) - 1) * stride + span - n, 0), auto == "SAME_LOWER")
        room = n + before + after - span
        last = room // stride * stride
        if op.get("ceil_mode") and last < room and last + stride < n + before:
            last += stride
        if last < 0:
            raise Misfit(f"has a window of {span} voxels for {n}")
        after = last + span - n - before
        op.survey.uneven[axis] += (
            not min(span - stride, 0) <= after <= _ends(op, x)[1][axis] + span * (auto != "NOTSET")
        )
        windows.append(Window(span, stride, before + more[axis].before, after + more[axis].after))
    return windows


def _convolved(op: Operator, x: Layer, keys: dict[str, Any], weight: np.ndarray, bias: Any) -> Layer:
    groups = op.get("group", 1)
    if keys["type"] == "conv":
        outputs, inputs = weight.shape[0], weight.shape[1] * groups
    else:
        outputs, inputs = weight.shape[1] * groups, weight.shape[0]
    if inputs != x.channels:
        raise ValueError(f"weights for {inputs} channels, and an input of {x.channels}")
    layer = x.through(keys | {"size": weight.shape[2:], "groups": groups}, weight, outputs, op.module)
    layer.bias = None if bias is None else np.broadcast_to(bias.ravel(), outputs)
    return layer


def conv(op: Operator, x: Tensor, weight: np.ndarray, bias: np.ndarray | None = None) -> Tensor:
    x, source, more = x.as_usual(), x.layer, [Window()] * 3
    keys = source.links[0].keys if source.links else {}
    if keys.get("type") == "pad" and (keys["mode"], keys["value"]) == ("constant", 0):
        source, more = (
            source.links[0].source,
            [Window(1, 1, *ends) for ends in zip(keys["offset"], keys["end"], strict=True)],
        )
    weight = in_volnet_order(weight, x.axes)
    padding = padding_of(_windows(op, x, weight.shape[2:], more))
    keys = {"type": "conv", "stride": _steps(op, x, "strides"), "dilation": _steps(op, x, "dilations")}
    return x.of(_convolved(op, source, keys | {"padding": padding}, weight, bias))


def conv_transpose(op: Operator, x: Tensor, weight: np.ndarray, bias: np.ndarray | None = None) -> Tensor:
    """Dilation, gaps and output padding become zeros in the kernel. Padding beyond the overlap is a crop."""
    x, auto = x.as_usual(), op.get("auto_pad", "NOTSET")
    weight, strides, dilations = (
        in_volnet_order(weight, x.axes),
        _steps(op, x, "strides"),
        _steps(op, x, "dilations"),
    )
    wanted, extra = op.get("output_shape"), _steps(op, x, "output_padding", 0)
    windows, crops = [], []
    for axis, (stride, before, after) in enumerate(zip(strides, *_ends(op, x), strict=True)):
        n, span = x.layer.shape[axis + 1], (weight.shape[axis + 2] - 1) * dilations[axis] + 1
        if wanted or auto.startswith("SAME"):
            size = x.spatial(wanted[2 - len(x.axes) :], 1)[axis] if wanted else n * stride
            before, after = _halves(
                max((n - 1) * stride + extra[axis] + span - size, 0), auto != "SAME_UPPER"
            )
            after = (n - 1) * stride + extra[axis] + span - size - before
        after -= extra[axis]
        zeros = max(-after, stride - span, 0)
        span, after = span + zeros, after + zeros
        windows.append(Spread(span, stride, min(before, span - stride), min(after, span - stride)))
        crops.append((before - windows[-1].before, after - windows[-1].after))
    kernel = np.zeros((*weight.shape[:2], *(window.span for window in windows)), weight.dtype)
    kernel[tuple(slice(0, k * by, by) for k, by in zip(weight.shape, (1, 1, *dilations), strict=True))] = (
        weight
    )
    keys = {"type": "conv_transpose", "stride": strides, "padding": padding_of(windows)}
    return x.of(_cropped(_convolved(op, x.layer, keys, kernel, bias), *zip(*crops, strict=True)))


def _cropped(x: Layer, before: Sequence[int], after: Sequence[int]) -> Layer:
    return x.through({"type": "crop", "offset": before, "end": after}) if any((*before, *after)) else x


def _subsampled(x: Layer, strides: Sequence[int]) -> Layer:
    """Voxel 0 and every so many after it."""
    windows = [Window(1, by, 0, -((n - 1) % by)) for n, by in zip(x.shape[1:], strides, strict=True)]
    keys = {"type": "max_pool", "size": 1, "stride": strides, "padding": padding_of(windows)}
    return x.through(keys) if max(strides) > 1 else x


def pool(op: Operator, x: Tensor) -> Tensor:
    x, is_max = x.as_usual(), op.type == "MaxPool"
    size, strides, dilations = (_steps(op, x, key) for key in ("kernel_shape", "strides", "dilations"))
    windows = _windows(op, x, size)
    keys = {"size": size, "padding": padding_of(windows)}
    if tuple(size) == x.layer.shape[1:] and max(size) > _LARGEST_POOL and keys["padding"] == "valid":
        return global_pool(op, x)
    if is_max and (max(strides) == 1 or max(dilations) > 1):
        keys |= {"type": "max_filter", "padding": padding_of([replace(each, stride=1) for each in windows])}
        return x.of(_subsampled(x.layer.through(keys | {"dilation": dilations}), strides))
    if is_max:
        return x.of(x.layer.through(keys | {"type": "max_pool", "stride": strides}))
    if max(dilations) > 1:
        raise Unsupported("dilates an average")
    layer, keys = x.layer, keys | {"type": "average_pool", "stride": strides}
    before, after = _ends(op, x)
    counted = bool(op.get("count_include_pad"))
    if counted and op.get("ceil_mode") and any(w.after > n for w, n in zip(windows, after, strict=True)):
        # The padding counts, but not what a last window reaches beyond it.
        layer = (
            layer.through({"type": "pad", "offset": before, "end": after}) if any(before + after) else layer
        )
        beyond = [replace(w, before=0, after=w.after - n) for w, n in zip(windows, after, strict=True)]
        counted, keys["padding"] = False, padding_of(beyond)
    return x.of(layer.through(keys | {"count_padding": counted or keys["padding"] == "valid"}))


def _reduced(x: Layer, how: str, axes: Sequence[int]) -> Layer:
    return x.through({"type": "reduce", "op": how, "axes": list(axes)}, channels=int(0 in axes))


def global_pool(op: Operator, x: Tensor) -> Tensor:
    x = x.as_usual()
    return x.of(
        _reduced(x.layer, "max" if "Max" in op.type else "mean", list(map(x.axis, range(2, len(x.axes)))))
    )


def reduce(op: Operator, x: Tensor | Reshaped, axes: np.ndarray | None = None) -> Tensor | Reshaped:
    rank, how = len(x.shape), op.type.removeprefix("Reduce").lower()
    named = op.get("axes", []) if axes is None else axes.ravel().tolist()
    if not named and op.get("noop_with_empty_axes"):
        return x
    chosen = sorted({axis % rank for axis in named} or range(rank))
    shape = [
        1 if axis in chosen else n
        for axis, n in enumerate(x.shape)
        if op.get("keepdims", 1) or axis not in chosen
    ]
    if isinstance(x, Reshaped):
        if x.groups != x.tensor.layer.channels or chosen != list(range(2, rank)):
            raise Unsupported("reduces groups of channels")
        x = x.tensor.as_usual()
        chosen = list(range(2, len(x.axes)))
    return reshaped(x.of(_reduced(x.layer, how, list(map(x.axis, chosen)))), shape)


def dense(op: Operator, x: Tensor, matrix: np.ndarray, bias: np.ndarray | None = None) -> Tensor:
    """Gemm and MatMul over the channels."""
    if op.get("transA") or matrix.ndim != 2 or (x.axes[-1] != "c" and max(x.shape[-1], x.layer.channels) > 1):
        raise Unsupported("multiplies along an axis other than the channels")
    weight = (matrix if op.get("transB") else matrix.T) * op.get("alpha", 1)
    bias = None if bias is None else bias * op.get("beta", 1)
    layer = _convolved(op, x.layer, {"type": "conv"}, weight[..., None, None, None], bias)
    return x.as_axes(x.axes[:-1].replace("c", x.axes[-1]) + "c").of(layer)


def batch_norm(op: Operator, x: Tensor, *state: np.ndarray) -> Tensor:
    if op.get("training_mode") or op.outputs > 1:
        raise Unsupported("is in training mode: call eval() on the net before exporting it")
    x, keys = x.as_usual(), ("weight", "bias", "running_mean", "running_var")
    norm = {"norm": "batch", "epsilon": short(op.get("epsilon", 1e-5))}
    return x.of(x.layer.then(norm=norm, norm_state=dict(zip(keys, state, strict=True))))


def group_norm(op: Operator, x: Tensor | Reshaped, weight: np.ndarray, bias: np.ndarray) -> Tensor | Reshaped:
    """Exporters also spell it as an instance norm between two reshapes."""
    tensor = (x.tensor if isinstance(x, Reshaped) else x).as_usual()
    channels = tensor.layer.channels
    groups = x.groups if isinstance(x, Reshaped) else op.get("num_groups", channels)
    norm: dict[str, Any] = {"norm": "instance"} if groups == channels else {"norm": "group", "groups": groups}
    norm |= {"epsilon": short(op.get("epsilon", 1e-5)), "per_section": "z" not in tensor.axes}
    state = {"weight": weight.repeat(channels // weight.size), "bias": bias.repeat(channels // bias.size)}
    return reshaped(tensor.of(tensor.layer.then(norm=norm, norm_state=state)), x.shape)


def softmax(op: Operator, x: Tensor) -> Tensor:
    axis = op.get("axis", -1 if op.opset >= 13 else 1)
    spanned = x.axes[axis] if op.opset >= 13 else x.axes[axis:]  # it used to take all later axes with it
    if "c" not in spanned or any(x.shape[x.axes.index(each)] > 1 for each in spanned if each != "c"):
        raise Unsupported("works along an axis other than the channels")
    return x.of(x.layer.then(activation=Activation(type="softmax")))


def concat(op: Operator, *parts: Tensor) -> Tensor:
    first = max(parts, key=lambda each: math.prod(each.shape))
    layers = [each.as_axes(first.axes).layer for each in parts]
    return first.of(combined(layers, "concat", first.axis(op.get("axis")))) if parts[1:] else first


def pad(op: Operator, x: Tensor, pads: Any = None, value: Any = None, axes: Any = None) -> Tensor:
    pads = np.reshape(op.get("pads") if pads is None else pads, (2, -1))
    ends, layer = np.zeros((2, 4), int), x.layer
    for axis, both in zip(range(len(x.axes)) if axes is None else axes, pads.T, strict=True):
        if both.any():
            ends[:, x.axis(axis)] = both
    mode = _PAD_MODES[op.get("mode", "constant")]
    fill = short(op.get("value", 0) if value is None or not value.size else value.item())
    if ends[:, 0].any():
        if mode != "constant":
            raise Unsupported("pads the channels with copies")
        matrix = np.eye(layer.channels + ends[:, 0].sum(), layer.channels, -ends[0, 0])
        layer = layer.mapped(matrix, fill * (1 - matrix.sum(1)))
    layer = _cropped(layer, *np.maximum(-ends[:, 1:], 0).tolist())
    if (added := np.maximum(ends[:, 1:], 0)).any():
        before, after = added.tolist()
        layer = layer.through({"type": "pad", "offset": before, "end": after, "mode": mode, "value": fill})
    return x.of(layer)


def _picked(x: Tensor, axis: int, indices: Sequence[int]) -> Tensor:
    """Any channels, or evenly spaced voxels."""
    size, indices = x.shape[axis], list(indices)
    if not indices:
        raise Misfit(f"leaves nothing of {size} voxels")
    if indices == list(range(size)):
        return x
    if not (place := x.axis(axis)):
        return x.of(x.layer.mapped(np.eye(size)[indices]))
    (step, *others), along = set(np.diff(indices).tolist()) or {1}, np.arange(1, 4) == place
    if step < 1 or others:
        raise Unsupported("reorders voxels")
    layer = _cropped(x.layer, (along * indices[0]).tolist(), (along * (size - 1 - indices[-1])).tolist())
    return x.of(_subsampled(layer, np.where(along, step, 1).tolist()))


def slice_(
    op: Operator, x: Tensor, starts: Any = None, ends: Any = None, axes: Any = None, steps: Any = None
) -> Tensor:
    if starts is None:
        starts, ends, axes = op.get("starts"), op.get("ends"), op.get("axes")
    for index, (start, stop) in enumerate(zip(starts, ends, strict=True)):
        axis = index if axes is None else int(axes[index])
        x = _picked(x, axis, range(x.shape[axis])[start : stop : 1 if steps is None else steps[index]])
    return x


def split(op: Operator, x: Tensor, sizes: Any = None) -> list[Tensor]:
    axis = op.get("axis", 0)
    sizes = op.get("split", [-(-x.shape[axis] // op.outputs)] * op.outputs) if sizes is None else sizes
    bounds = itertools.pairwise([0, *np.cumsum(sizes)])
    return [_picked(x, axis, range(x.shape[axis])[start:stop]) for start, stop in bounds]


def gather(op: Operator, x: Tensor, indices: np.ndarray) -> Tensor | Reshaped:
    axis = op.get("axis", 0) % len(x.axes)
    picked = _picked(x, axis, np.arange(x.shape[axis])[indices.ravel()].tolist())
    return reshaped(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def reshape(op: Operator, x: Tensor | Reshaped, given: np.ndarray | None = None) -> Tensor | Reshaped:
    """Reshape, Flatten, Squeeze and Unsqueeze, on a stand-in without data."""
    like = np.broadcast_to(np.uint8(0), x.shape)
    numbers = tuple(op.get("axes", ()) if given is None else given.ravel().tolist())
    match op.type:
        case "Squeeze":
            return reshaped(x, like.squeeze(numbers or None).shape)
        case "Unsqueeze":
            return reshaped(x, np.expand_dims(like, numbers).shape)
        case "Flatten":
            return reshaped(
                x, [math.prod(x.shape[: op.get("axis", 1)]), math.prod(x.shape[op.get("axis", 1) :])]
            )
    shape = [n or x.shape[axis] for axis, n in enumerate(numbers)]
    return reshaped(x, [like.size // -math.prod(shape) if n == -1 else n for n in shape])


def transpose(op: Operator, x: Tensor) -> Tensor:
    return replace(x, axes="".join(x.axes[axis] for axis in op.get("perm", reversed(range(len(x.axes))))))


def expand(op: Operator, x: Tensor, given: np.ndarray) -> Tensor:
    """Expand and Tile. Reduced axes stay as they are, since a node broadcasts them."""
    layer = x.layer
    shape = np.broadcast_shapes(x.shape, tuple(given)) if op.type == "Expand" else np.multiply(x.shape, given)
    for axis, (old, new) in enumerate(zip(x.shape, map(int, shape), strict=True)):
        if old != new and not (place := x.axis(axis)):
            layer = layer.mapped(np.eye(old)[np.arange(new) % old])
        elif old != new:
            if layer.density[place - 1]:
                raise Unsupported("repeats voxels")
            layer = Layer(
                (*layer.shape[:place], new, *layer.shape[place + 1 :]), layer.density, [Link(layer)]
            )
    return x.of(layer)


def unchanged(op: Operator, x: Any, *others: Any) -> Any:
    if op.type == "Cast" and op.get("to") not in FLOATS:
        raise Unsupported("turns values into whole numbers")
    if op.type == "Dropout" and others[1:] and others[1]:
        raise Unsupported("is in training mode: call eval() on the net before exporting it")
    return x


OPERATORS: dict[str, Any] = {
    name: function
    for function, names in {
        batch_norm: "BatchNormalization",
        concat: "Concat",
        conv: "Conv",
        conv_transpose: "ConvTranspose",
        dense: "Gemm MatMul",
        expand: "Expand Tile",
        gather: "Gather",
        global_pool: "GlobalAveragePool GlobalMaxPool",
        group_norm: "GroupNormalization InstanceNormalization",
        pad: "Pad",
        pool: "AveragePool MaxPool",
        reduce: "ReduceMax ReduceMean ReduceMin ReduceSum",
        reshape: "Flatten Reshape Squeeze Unsqueeze",
        resize: "Resize Upsample",
        slice_: "Slice",
        softmax: "Softmax",
        split: "Split",
        transpose: "Transpose",
        unchanged: "Cast Dropout Identity",
    }.items()
    for name in names.split()
}
TAKE_RESHAPED = (group_norm, reduce, reshape, unchanged)
