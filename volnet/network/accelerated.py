"""The net on PyTorch's own fast paths, for GPUs and for bf16: channels-last, optional FFT convolution."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from volnet.geometry import Box
from volnet.network.module import Network
from volnet.spec.edges import Conv
from volnet.spec.graph import Graph

_AXES = (-3, -2, -1)
# Tiles overlap, and their spectra are copied several times, so only this many values are transformed at once.
_GROUP = 1 << 23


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


class SpectralConvolution:
    """The `fft` engine as a valid correlation, which keeps its kernel's spectra until the weights change.

    Overlap-save: the input is cut into overlapping tiles, whose spectra are multiplied with the kernels' and
    summed over the input channels before one inverse transform per output channel. Autograd gives gradients.
    """

    def __init__(self) -> None:
        self._kept: tuple[list[int], Tensor, Tensor] | None = None

    def __call__(self, x: Tensor, weight: Tensor, dilation: Sequence[int]) -> Tensor:
        kernel = weight.shape[2:]
        size = [n - (k - 1) * d for n, k, d in zip(x.shape[2:], kernel, dilation, strict=True)]
        # A dilated convolution is an ordinary one on each interleaved subvolume. Make those a batch.
        x = _pad_behind(x, [-n % d for n, d in zip(x.shape[2:], dilation, strict=True)])
        for axis in (2, 1, 0):
            x = x.unflatten(2 + axis, (-1, dilation[axis]))
        phases = self._correlate(x.permute(0, 3, 5, 7, 1, 2, 4, 6).flatten(0, 3), weight)
        y = _interleave(phases.unflatten(0, (-1, *dilation)).permute(0, 4, 5, 1, 6, 2, 7, 3))
        return y[..., *Box.of(size).slices]

    def _correlate(self, x: Tensor, weight: Tensor) -> Tensor:
        kernel = weight.shape[2:]
        size = [n - k + 1 for n, k in zip(x.shape[2:], kernel, strict=True)]
        tile, step = _tile(x.shape[2:], kernel)
        x = _pad_behind(x, [-n % s for n, s in zip(size, step, strict=True)])
        for axis in range(3):
            x = x.unfold(2 + axis, tile[axis], step[axis])
        tiles = _multiply(x, self._spectra(weight, tile), step)
        return _interleave(tiles.permute(0, 1, 2, 5, 3, 6, 4, 7))[..., *Box.of(size).slices]

    def _spectra(self, weight: Tensor, tile: list[int]) -> Tensor:
        if weight.is_meta or (weight.requires_grad and torch.is_grad_enabled()):
            return torch.fft.rfftn(weight, tile, dim=_AXES).conj()
        kept = self._kept
        same_form = kept and kept[0] == tile and kept[1].type() == weight.type()
        if not (kept and same_form and torch.equal(kept[1], weight)):
            with torch.inference_mode(False), torch.no_grad():  # so that a later backward pass may use them
                spectra = torch.fft.rfftn(weight, tile, dim=_AXES).conj_physical()
                kept = self._kept = tile, weight.clone(), spectra
        return kept[2]


def _tile(size: Sequence[int], kernel: Sequence[int]) -> tuple[list[int], list[int]]:
    """The size of a tile, and of its result."""
    from scipy.fft import next_fast_len  # slow to import, and only this engine needs it

    tile = [next_fast_len(min(n, 3 * k - 2), real=True) for n, k in zip(size, kernel, strict=True)]
    return tile, [t - k + 1 for t, k in zip(tile, kernel, strict=True)]


def _multiply(tiles: Tensor, spectra: Tensor, step: list[int]) -> Tensor:
    """The results of `(n, c, a, b, c, z, y, x)` tiles, half after half until they are few enough."""
    axis = max((0, 2, 3, 4), key=tiles.size)
    if tiles.size(axis) > 1 and tiles[:, 0].numel() * max(spectra.shape[:2]) > _GROUP:
        return torch.cat([_multiply(half, spectra, step) for half in tiles.chunk(2, axis)], axis)
    product = torch.einsum("niabczyx,oizyx->noabczyx", torch.fft.rfftn(tiles, dim=_AXES), spectra)
    return torch.fft.irfftn(product, tiles.shape[-3:], dim=_AXES)[..., *Box.of(step).slices].contiguous()


def spectral_floats(size: Sequence[int], weight: Sequence[int], dilation: Sequence[int]) -> tuple[int, int]:
    """The floats that a convolution of this padded size keeps, and the most that it holds as it works."""
    outputs, inputs, *kernel = weight
    phase = [-(-n // d) for n, d in zip(size, dilation, strict=True)]
    tile, step = _tile(phase, kernel)
    counts = [-(-(n - k + 1) // s) for n, k, s in zip(phase, kernel, step, strict=True)]
    tiles, spectrum = math.prod((*counts, *dilation)), math.prod(tile[:2]) * (tile[2] // 2 + 1) * 2
    whole = math.prod((*dilation, *(c * s + k - 1 for c, s, k in zip(counts, step, kernel, strict=True))))
    group = min(tiles, max(_GROUP // (max(inputs, outputs) * math.prod(tile)), 1))
    kept = outputs * inputs * spectrum
    # Padded, parted by phase and padded again; the result and its rearrangement; a group with cuFFT's copies.
    held = 3 * inputs * whole + 2 * outputs * tiles * math.prod(step)
    return kept + math.prod(weight), held + 2 * kept + group * spectrum * (2 * inputs + 4 * outputs)


def _pad_behind(x: Tensor, counts: Sequence[int]) -> Tensor:
    return torch.nn.functional.pad(x, [n for count in reversed(counts) for n in (0, count)])


def _interleave(x: Tensor) -> Tensor:
    """(n, c, z, z', y, y', x, x') as (n, c, z z', y y', x x')."""
    return x.flatten(6, 7).flatten(4, 5).flatten(2, 3)
