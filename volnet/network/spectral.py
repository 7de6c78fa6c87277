"""The `fft` engine in PyTorch's own operations, for devices that the vector kernels do not serve.

Overlap-save: the input is cut into overlapping tiles, whose spectra are multiplied with the kernels' and
summed over the input channels before one inverse transform per output channel. Autograd gives the gradients.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from volnet.geometry import Box

_AXES = (-3, -2, -1)
# Tiles overlap, and their spectra are copied several times, so only this many values are transformed at once.
_GROUP = 1 << 23


class SpectralConvolution:
    """A valid correlation that keeps its kernel's spectra until the weights change."""

    def __init__(self) -> None:
        self._kept: tuple[list[int], Tensor, Tensor] | None = None

    def __call__(self, x: Tensor, weight: Tensor, dilation: Sequence[int]) -> Tensor:
        kernel = weight.shape[2:]
        size = [n - (k - 1) * d for n, k, d in zip(x.shape[2:], kernel, dilation, strict=True)]
        phases = _split_phases(x, dilation)
        return _join_phases(self._correlate(phases, weight), dilation)[..., *Box.of(size).slices]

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
        if not (
            kept and kept[0] == tile and kept[1].type() == weight.type() and torch.equal(kept[1], weight)
        ):
            with torch.inference_mode(False), torch.no_grad():  # so that a later backward pass may use them
                kept = self._kept = (
                    tile,
                    weight.clone(),
                    torch.fft.rfftn(weight, tile, dim=_AXES).conj_physical(),
                )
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


def _split_phases(x: Tensor, dilation: Sequence[int]) -> Tensor:
    """A dilated convolution is an ordinary one on each interleaved subvolume. Make those a batch."""
    x = _pad_behind(x, [-n % d for n, d in zip(x.shape[2:], dilation, strict=True)])
    for axis in (2, 1, 0):
        x = x.unflatten(2 + axis, (-1, dilation[axis]))
    return x.permute(0, 3, 5, 7, 1, 2, 4, 6).flatten(0, 3)


def _join_phases(x: Tensor, dilation: Sequence[int]) -> Tensor:
    return _interleave(x.unflatten(0, (-1, *dilation)).permute(0, 4, 5, 1, 6, 2, 7, 3))
