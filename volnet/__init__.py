"""Turn 3D microscopy into segmented objects.

The names in `__all__` are the public interface. Each is imported on first use, so that `import volnet`
costs nothing and only the jobs that need PyTorch load it. Submodules are private.
"""

import importlib.util
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "InputError": "errors",
    "VolnetError": "errors",
    "convert": "commands.convert",
    "read_volume": "volumes",
    "write_volume": "jobs.copying",
    "export": "network.export",
    "import_znn": "network.znn",
    "load_model": "network.model",
    "infer": "inference.infer",
    "segment": "segmentation.segment",
    "evaluate": "metrics.evaluate",
    "zalis": "affinities.zalis",
    "affinities_from_labels": "targets.affinities",
    "train": "training.job",
    "init": "commands.init",
    "demo": "commands.demo",
    "view": "commands.view",
    "describe": "commands.describe",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'volnet' has no attribute {name!r}")
    if importlib.util.find_spec(f"volnet.commands.{name}"):
        return getattr(importlib.import_module(f"volnet.commands.{name}"), name)
    return getattr(importlib.import_module(f"volnet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
