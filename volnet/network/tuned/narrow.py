"""At inference: layers at full resolution with too few channels to fill a vector, as a U-Net's last may be.

Their voxels are stored without gaps, and several along x are then taken as one voxel of more channels:

    2 channels    | a b | a b | a b | a b |        folded    | a b a b a b a b |
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from volnet.geometry import Box, triple
from volnet.kernels.net.vectors import LANES
from volnet.network.tuned.layer import Ending, Layer
from volnet.network.tuned.memory import assign, values
from volnet.network.tuned.parts import Rewritten, phases_along, with_taps
from volnet.network.tuned.voxelwise import apply_ending
from volnet.spec.windows import Window

_MOST_PAIRS = 1024  # of input and output channels


def can_fold(x: Tensor) -> bool:
    channels = x.shape[1]
    if channels >= LANES or LANES % channels or x.shape[4] * channels % LANES:
        return False
    return x.stride(4) == channels and (channels == 1 or x.stride(1) == 1)


def folded(x: Tensor) -> Tensor:
    shape = (len(x), LANES, *x.shape[2:4], x.shape[4] * x.shape[1] // LANES)
    return x.as_strided(shape, (x.stride(0), 1, *x.stride()[2:4], LANES))


def unfolded(x: Tensor, channels: int) -> Tensor:
    shape = (len(x), channels, *x.shape[2:4], x.shape[4] * LANES // channels)
    return x.as_strided(shape, (x.stride(0), 1, *x.stride()[2:4], channels))


class Folded(Rewritten):
    """A convolution that keeps its input's channels and width, as one between folded volumes."""

    @staticmethod
    def suits(layer: Layer, x: Tensor, ending: Ending) -> bool:
        keeps = (layer.outputs, layer.size[2], layer.stride[2], layer.dilation[2]) == (*x.shape[1::3], 1, 1)
        given = [each for each in (x, ending.addend) if each is not None]
        return keeps and ending.target is None and all(map(can_fold, given))

    def __call__(self, layer: Layer, x: Tensor, weight: Tensor, ending: Ending) -> Tensor:
        count, taps, before = LANES // layer.outputs, layer.kernel[2], layer.pad[2]
        pad = -(-before // count)
        width = pad + (count + taps - 2 - before) // count + 1

        def banded() -> np.ndarray:
            band = np.zeros((count, *weight.shape[:4], width * count), np.float32)
            for voxel in range(count):
                band[voxel, ..., pad * count + voxel - before :][..., :taps] = values(weight)
            return np.moveaxis(band.reshape(LANES, *weight.shape[1:4], width, count), -1, 1)

        size, kernel = (*layer.size[:2], layer.size[2] // count), (*layer.kernel[:2], width)
        layer = replace(
            layer, inputs=LANES, outputs=LANES, size=size, kernel=kernel, pad=(*layer.pad[:2], pad)
        )
        self.notice(weight)
        convolver, filters = self.part("folded", layer, banded)
        bias = None if ending.bias is None else ending.bias.repeat(count)
        addend = None if ending.addend is None else folded(ending.addend)
        return unfolded(
            convolver(layer, folded(x), filters, Ending(bias, addend, ending.function)), x.shape[1]
        )


class Shuffled(Rewritten):
    """A transposed convolution, as a plain one with channels for every phase, which are then put in place."""

    @staticmethod
    def suits(weight: Tensor) -> bool:
        """It transforms its input once for all phases, but multiplies by zeros, and has larger filters."""
        return weight.shape[1] < LANES or weight.shape[0] * weight.shape[1] <= _MOST_PAIRS

    def __call__(self, x: Tensor, weight: Tensor, windows: Sequence[Window], ending: Ending) -> Tensor:
        (inputs, outputs), strides = weight.shape[:2], [window.stride for window in windows]
        along = [list(phases_along(window, window.span, 1)) for window in windows]
        pad = triple(-min(each.first for each in phases) for phases in along)
        kernel = triple(
            n + max(p.first + len(p.taps) for p in phases) for n, phases in zip(pad, along, strict=True)
        )
        size = [window.size(n) for window, n in zip(windows, x.shape[2:], strict=True)]
        coarse, count = triple(-(np.negative(size) // strides)), int(np.prod(strides))
        layer = Layer(len(x), inputs, count * outputs, coarse, kernel, pad=pad)

        def merged() -> np.ndarray:
            whole = np.zeros((*strides, outputs, inputs, *kernel), np.float32)
            for index in np.ndindex(*strides):
                own = [phases[at] for phases, at in zip(along, index, strict=True)]
                box = Box.of((len(each.taps) for each in own), np.add([each.first for each in own], pad))
                whole[index][..., *box.slices] = with_taps(values(weight).swapaxes(0, 1), own)
            return whole

        self.notice(weight)
        convolver, filters = self.part("shuffled", layer, merged)
        fuses = ending.addend is None and ending.target is None
        bias = None if ending.bias is None else ending.bias.repeat(count)
        phases = convolver(layer, x, filters, Ending(bias, None, ending.function) if fuses else Ending())
        y = self.arena.floats(phases.numel()).view(len(x), *np.multiply(coarse, strides).tolist(), outputs)
        for n, z in np.ndindex(len(x), strides[0]):
            blocks = phases[n].unflatten(0, (*strides[:2], -1)).permute(3, 0, 4, 1, 5, 2)
            assign(y[n].view(blocks.shape)[:, z], blocks[:, z])
        y = y.permute(0, 4, 1, 2, 3)[..., *Box.of(size).slices]
        return y if fuses else apply_ending(y, ending, self.arena)
