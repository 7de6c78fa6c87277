"""An ONNX file as plain data, with its weights loaded and only the operators that its outputs need."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto, numpy_helper

from volnet.errors import InputError, cause_of

MOST_BYTES = 2**31 - 2**24  # a protobuf message ends at 2 GB
FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_OLDEST_OPSET = 9
_CHECKPOINTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


@dataclass(frozen=True)
class OnnxNet:
    """All its floats are float32. `name` is the file's, for messages."""

    proto: onnx.ModelProto
    name: str

    @functools.cached_property
    def constants(self) -> dict[str, np.ndarray]:
        return {each.name: numpy_helper.to_array(each) for each in self.proto.graph.initializer}

    @functools.cached_property
    def inputs(self) -> dict[str, list[int | None]]:
        """The shape of each, with None where a size is free."""
        given = (each for each in self.proto.graph.input if each.name not in self.constants)
        return {
            each.name: [
                size.dim_value if size.dim_value > 0 else None for size in each.type.tensor_type.shape.dim
            ]
            for each in given
        }

    @property
    def outputs(self) -> list[str]:
        return [each.name for each in self.proto.graph.output]

    @functools.cached_property
    def opset(self) -> int:
        return max((each.version for each in self.proto.opset_import if is_standard(each.domain)), default=0)


def is_standard(domain: str) -> bool:
    return domain in ("", "ai.onnx")


def read_onnx(path: Path) -> OnnxNet:
    """Weights are read only from files in the same folder, or below it."""

    def beside(name: str) -> bytes:
        found = (path.parent / name).resolve()
        if not any(found.is_relative_to(folder) for folder in (path.parent.resolve(), path.resolve().parent)):
            raise InputError(
                f"{path} keeps its weights in {name}, outside its own folder. Export it again, and leave the "
                "weights beside it."
            )
        return _read_file(path.parent / name, f"It holds the weights of {path}: copy it along.")

    return parse_onnx(_read_file(path, "Name an ONNX file."), str(path), beside)


def _read_file(path: Path, remedy: str) -> bytes:
    try:
        if not path.is_file():
            raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. {remedy}")
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path} is larger than the 2 GB that can be imported. Export a smaller net.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{cause_of(error)}. {remedy}") from None


def parse_onnx(content: bytes, name: str, beside: Callable[[str], bytes]) -> OnnxNet:
    """`beside` gives the content of a file that holds external weights."""
    if content.startswith(_CHECKPOINTS):
        raise InputError(
            f"{name} is not an ONNX file, but a checkpoint or an archive, which volnet never unpickles. Load "
            "it in your own code, and call torch.onnx.export or volnet.from_torch."
        )
    try:
        proto, files = onnx.load_model_from_string(content), functools.cache(beside)
        if not proto.graph.output or not proto.opset_import:
            raise DecodeError
        for tensor in _parts(proto, TensorProto):
            _load(tensor, name, files)
        _to_float32(proto)
        _check(proto)
        net = OnnxNet(onnx.inliner.inline_local_functions(proto) if proto.functions else proto, name)
        _drop_unused(net.proto.graph)
        if net.opset < _OLDEST_OPSET:
            raise InputError(f"{name} has opset {net.opset}. Export it again with {_OLDEST_OPSET} or later.")
        return net
    except InputError:
        raise
    except DecodeError:
        raise InputError(f"{name} is cut short, or is not an ONNX file. Copy or export it again.") from None
    except (onnx.checker.ValidationError, ValueError, TypeError, KeyError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise InputError(f"{name} is not a valid ONNX file: {reason}. Copy or export it again.") from None


def _parts(message: Message, kind: type) -> Iterator[Any]:
    """Every message of a kind, at any depth."""
    if isinstance(message, kind):
        yield message
    if not isinstance(message, TensorProto):
        for field, value in message.ListFields():
            for part in ([value] if isinstance(value, Message) else value) if field.message_type else ():
                yield from _parts(part, kind)


def _load(tensor: TensorProto, name: str, files: Callable[[str], bytes]) -> None:
    if tensor.data_location != TensorProto.EXTERNAL:
        return
    keys = {entry.key: entry.value for entry in tensor.external_data}
    content, start = files(keys["location"]), int(keys.get("offset", 0))
    stop = start + int(keys["length"]) if "length" in keys else len(content)
    if not 0 <= start <= stop <= len(content):
        raise InputError(
            f"{keys['location']}, which holds the weights of {name}, is cut short. Copy it again."
        )
    tensor.raw_data, tensor.data_location = content[start:stop], TensorProto.DEFAULT
    tensor.ClearField("external_data")


def _to_float32(proto: onnx.ModelProto) -> None:
    """The engines compute in float32, and so must the reference. An input's integers become floats too."""
    for tensor in _parts(proto, TensorProto):
        values = numpy_helper.to_array(tensor)  # this fails where the data do not fill the shape
        if tensor.data_type in FLOATS[1:]:
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float32), tensor.name))
    for node in _parts(proto, onnx.NodeProto):
        for attribute in node.attribute if node.op_type == "Cast" else ():
            if attribute.name == "to" and attribute.i in FLOATS:
                attribute.i = TensorProto.FLOAT
    proto.graph.ClearField("value_info")
    constant = {each.name for each in proto.graph.initializer}
    given = [each.type.tensor_type for each in proto.graph.input if each.name not in constant]
    for kind in given + [each for each in _parts(proto, onnx.TypeProto.Tensor) if each.elem_type in FLOATS]:
        kind.elem_type = TensorProto.FLOAT


def _check(proto: onnx.ModelProto) -> None:
    """An operator that the checker does not know is refused later, with its place."""
    proto.ir_version = min(proto.ir_version, onnx.IR_VERSION)
    try:
        onnx.checker.check_model(proto)
    except onnx.checker.ValidationError as error:
        if not str(error).startswith("No Op registered"):
            raise


def _drop_unused(graph: onnx.GraphProto) -> None:
    needed = {each.name for each in graph.output}
    for index, node in reversed(list(enumerate(graph.node))):
        if needed.isdisjoint(node.output):
            del graph.node[index]
        else:
            needed.update(name for inner in _parts(node, onnx.NodeProto) for name in inner.input if name)
