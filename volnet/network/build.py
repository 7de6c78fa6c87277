"""Build a graph's module on the chosen engine and device."""

import logging

import torch

from volnet.errors import InputError
from volnet.machine import local_rank, usable_cores
from volnet.network.accelerated import AcceleratedNetwork
from volnet.network.module import Network
from volnet.network.runtime import Runtime
from volnet.spec.graph import Graph

log = logging.getLogger(__name__)


def find_device(name: str, rank: int | None = None) -> torch.device:
    """The device that `--device` names, if this machine has it. A machine's workers take its GPUs in turn."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(
            f"--device {name}: PyTorch {torch.__version__} finds {count} CUDA devices here. "
            "Use --device cpu, or install a CUDA build of PyTorch on a machine with a GPU."
        )
    rank = local_rank() if rank is None else rank
    if device.type == "cuda" and device.index is None and rank is not None:
        return torch.device("cuda", rank % count)
    return device


def has_bf16(device: torch.device) -> bool:
    """Whether the device multiplies in bf16. Emulating it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "cpu":
        from volnet.kernels.processor import cpu_features

        return bool({"avx512bf16", "amx-bf16", "bf16"} & cpu_features())
    return True


def build_network(graph: Graph, runtime: Runtime, *, seed: int = 0) -> Network:
    """A freshly initialised net. The same seed gives the same weights on every engine and device."""
    torch.set_num_threads(runtime.threads or min(torch.get_num_threads(), usable_cores()))
    device = find_device(runtime.device)
    bf16 = runtime.precision == "bf16"
    if bf16 and not has_bf16(device):
        log.warning("This %s has no bf16 arithmetic, so the net runs in float32.", device.type.upper())
        bf16 = False
    if device.type == "cpu" and not bf16:
        if runtime.engine == "direct":
            return Network(graph, seed)
        from volnet.network.tuned.inference import InferringNetwork  # LLVM loads only where it is used

        return InferringNetwork(graph, seed, runtime.engine)
    if runtime.engine == "winograd":
        raise InputError(
            "The winograd engine runs on a CPU in float32. Use --engine auto, or --device cpu without bf16."
        )
    return AcceleratedNetwork(graph, seed, fft=runtime.engine == "fft", bf16=bf16).to(device)
