"""The net on PyTorch's own fast paths, for GPUs and for bf16: channels-last, optional FFT convolution."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from volnet.network.module import Network
from volnet.network.spectral import SpectralConvolution
from volnet.spec.edges import Conv
from volnet.spec.graph import Graph


@contextlib.contextmanager
def _full_float32() -> Iterator[None]:
    """By default cuDNN rounds float32 operands to 10 bits, so that blocks would agree only to 1e-3.

    cuBLAS does too in NVIDIA's containers. Once `fp32_precision` has been set, PyTorch refuses `allow_tf32`.
    """
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    name, full = ("fp32_precision", "ieee") if hasattr(cudnn, "conv") else ("allow_tf32", False)
    with contextlib.ExitStack() as undoing:
        for backend in (getattr(cudnn, "conv", cudnn), matmul):
            undoing.callback(setattr, backend, name, getattr(backend, name))
            setattr(backend, name, full)
        yield


class AcceleratedNetwork(Network):
    """Weights, inputs and outputs are float32 at either precision."""

    def __init__(self, graph: Graph, seed: int = 0, *, fft: bool = False, bf16: bool = False) -> None:
        super().__init__(graph, seed)
        self._bf16 = bf16
        self.spectral = {
            name: SpectralConvolution()
            for name, edge in graph.edges.items()
            if fft and type(edge) is Conv and edge.stride == (1, 1, 1) and edge.size != (1, 1, 1)
        }

    def compute(self, values: dict[str, Tensor], logits: bool) -> dict[str, Tensor]:
        first = next(iter(values.values()))
        lowered = self._bf16 and not first.is_meta
        with torch.autocast(first.device.type, torch.bfloat16) if lowered else _full_float32():
            outputs = super().compute(values, logits)
        return {name: y.to(first.dtype).contiguous() for name, y in outputs.items()}

    def kernel(self, edge_name: str) -> Tensor:
        """A channels-last kernel makes a convolution's result channels-last too."""
        return super().kernel(edge_name).to(memory_format=torch.channels_last_3d)

    def apply_edge(self, edge_name: str, x: Tensor) -> Tensor:
        if edge_name not in self.spectral:
            return super().apply_edge(edge_name, x)
        kernel = self.kernel(edge_name)
        whole = self.context(edge_name).pad(x.to(kernel.dtype))  # there is no FFT in bf16
        return self.spectral[edge_name](whole, kernel, self.graph.dilation(edge_name))
