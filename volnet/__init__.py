"""Turn 3D microscopy into segmented objects.

The names in `__all__` are the public interface. Each is imported on first use, so that `import volnet`
costs nothing and only the jobs that need PyTorch load it. Submodules are private.
"""

import importlib
import os
from typing import Any

__version__ = "0.1.0"

# By default PyTorch's threads spin for milliseconds after each operation, on the cores that volnet's own
# threads and other processes need. Its OpenMP library, GNU's or LLVM's, reads these as it loads.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    os.environ.setdefault("KMP_BLOCKTIME", "0")

_COMMANDS = (
    "bench",
    "convert",
    "demo",
    "describe",
    "evaluate",
    "export",
    "from_torch",
    "import_onnx",
    "import_znn",
    "infer",
    "init",
    "measure",
    "mesh",
    "predict",
    "proofread",
    "segment",
    "skeletonize",
    "train",
    "view",
)
_HOMES = {name: f"commands.{name}" for name in _COMMANDS} | {
    "InputError": "errors",
    "VolnetError": "errors",
    "read_volume": "volumes",
    "write_volume": "jobs.copying",
    "load_model": "network.model",
    "open_graph": "segmentation.graph_folder",
    "zalis": "affinities.zalis",
    "affinities_from_labels": "targets.affinities",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'volnet' has no attribute {name!r}")
    return getattr(importlib.import_module(f"volnet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
