"""`volnet.from_torch`: make a model from a live PyTorch module, by way of ONNX."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from volnet.commands.import_onnx import ImportOnnxOptions, require_onnx
from volnet.errors import InputError, import_extra
from volnet.options import takes, text
from volnet.volumes import Name

if TYPE_CHECKING:
    from torch.nn import Module


@takes(ImportOnnxOptions)
def from_torch(
    module: "Module", example: Any, out: Name | None = None, *, options: ImportOnnxOptions
) -> "Module":
    """The module's net on volnet's engine, as `load_model` gives it. With `out`, the model is written there.

    `example` is an input of the size that the module was trained at, or a tuple of several. The module is
    left as it is.
    """
    require_onnx()
    import_extra("onnxscript", "export", "Importing a module")
    import torch

    from volnet.network.onnx_export import traced
    from volnet.network.onnx_import.model import imported_model, write_imported
    from volnet.network.onnx_import.reading import parse_onnx
    from volnet.network.runtime import Runtime

    if not isinstance(module, torch.nn.Module):
        raise InputError(
            f"A {type(module).__name__} is not a module. Build the net, and load its weights into it."
        )
    examples = tuple(map(torch.as_tensor, example if isinstance(example, tuple) else (example,)))
    name, modes = type(module).__name__, {each: each.training for each in module.modules()}
    try:
        with torch.no_grad():
            results = module.eval()(*examples)
        several = isinstance(results, list | tuple | dict) and len(results) > 1
        names = [f"output{index}" for index in range(len(results))] if several else ["output"]
        names = list(map(str, results)) if isinstance(results, dict) else names
        proto = traced(
            module, args=examples, input_names=None if examples[1:] else ["input"], output_names=names
        )
    except (RuntimeError, ValueError, TypeError) as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0][:300].rstrip(".")
        raise InputError(
            f"PyTorch cannot run or export this {name}: {reason}. Check that the example suits it, or export "
            "it in another way and use import_onnx."
        ) from error
    finally:
        for each, mode in modes.items():
            each.training = mode
    net = parse_onnx(proto.model_proto.SerializeToString(), name, lambda file: b"")
    model = imported_model(net, options.facts(net))
    if out is not None:
        write_imported(model, Path(text(out)), overwrite=options.overwrite)
    return model.network(Runtime("auto", "cpu", threads=torch.get_num_threads()))
