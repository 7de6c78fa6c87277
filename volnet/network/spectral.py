"""The `fft` engine in PyTorch's own operations, for devices that the vector kernels do not serve.

Overlap-save: the input is cut into overlapping tiles, whose spectra are multiplied with the kernels' and
summed over the input channels before one inverse transform per output channel. Autograd gives the gradients.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from volnet.geometry import Box

_AXES = (-3, -2, -1)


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
        from scipy.fft import next_fast_len  # slow to import, and only this engine needs it

        kernel = weight.shape[2:]
        size = [n - k + 1 for n, k in zip(x.shape[2:], kernel, strict=True)]
        tile = [next_fast_len(min(n, 3 * k - 2), real=True) for n, k in zip(x.shape[2:], kernel, strict=True)]
        step = [t - k + 1 for t, k in zip(tile, kernel, strict=True)]
        x = _pad_behind(x, [-n % s for n, s in zip(size, step, strict=True)])
        for axis in range(3):
            x = x.unfold(2 + axis, tile[axis], step[axis])
        spectra = torch.einsum(
            "niabczyx,oizyx->noabczyx", torch.fft.rfftn(x, dim=_AXES), self._spectra(weight, tile)
        )
        tiles = torch.fft.irfftn(spectra, tile, dim=_AXES)[..., *Box.of(step).slices]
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
