"""Write a model as an ONNX file."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from volnet import __version__
from volnet.errors import InputError, import_extra
from volnet.files.output_file import OutputFile, holds
from volnet.network.model import Model, read_model
from volnet.network.onnx_graph import OnnxGraph
from volnet.network.runtime import Runtime
from volnet.spec.costs import FLOAT, parameters

OPSET, IR_VERSION = 18, 8
MOST_BYTES = 2**31 - 2**24  # a protobuf message ends at 2 GB

log = logging.getLogger(__name__)


def export(model: str | os.PathLike[str], output: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write the net of a model folder as ONNX, for normalised `(n, c, z, y, x)` inputs of any valid size."""
    onnx = import_extra("onnx", "export", "Exporting a model")
    path = Path(output)
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"{path} is not the name of an ONNX file. Give a file name that ends in .onnx.")
    stored = read_model(model)
    if FLOAT * parameters(stored.spec.graph) > MOST_BYTES:
        raise InputError(
            f"The weights of {model} exceed the 2 GB that one ONNX file holds. Export a smaller net."
        )
    graph = OnnxGraph(onnx, stored.network(Runtime("direct", "cpu"))).build(stored.spec.name)
    proto = onnx.helper.make_model(
        graph,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="volnet",
        producer_version=__version__,
    )
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in _metadata(stored).items()})
    content = proto.SerializeToString(deterministic=True)
    target = OutputFile(
        path,
        inputs=[each for each in Path(model).iterdir() if each.suffix.lower() != ".onnx"],
        overwrite=overwrite,
        is_ours=lambda path: holds(path, content),
        reason="was not made from this model",
    )
    if holds(path, content) and not overwrite:
        log.info("%s is already exported from this model.", path)
        return
    target.save(content)
    log.info("Wrote %s.", path)


def _metadata(model: Model) -> dict[str, Any]:
    graph = model.spec.graph
    return {
        "normalization": {node: each.model_dump(mode="json") for node, each in model.normalization.items()},
        "voxel_size": model.voxel_size,
        "outputs": model.outputs,
        "smallest_input": graph.input_sizes(graph.fit.smallest),
        "input_step": graph.fit.step,
    }
