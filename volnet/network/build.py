"""Build a graph's module on the chosen engine and device."""

import torch

from volnet.errors import InputError
from volnet.machine import usable_cores
from volnet.network.module import Network
from volnet.network.runtime import Runtime
from volnet.spec.graph import Graph


def find_device(name: str) -> torch.device:
    """The device that `--device` names, if this machine has it."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(
            f"--device {name}: PyTorch {torch.__version__} finds {count} CUDA devices here. "
            "Use --device cpu, or install a CUDA build of PyTorch on a machine with a GPU."
        )
    return device


def build_network(graph: Graph, runtime: Runtime, *, seed: int = 0) -> Network:
    """A freshly initialised net. The same seed gives the same weights on every engine and device."""
    torch.set_num_threads(runtime.threads or usable_cores())
    return Network(graph, seed=seed).to(find_device(runtime.device))
