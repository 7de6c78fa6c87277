"""At inference: products and maxima of volumes, and depthwise convolution."""

import numpy as np
from torch import Tensor

from volnet.kernels.net import channelwise
from volnet.kernels.net.jobs import address_of, cut_rows
from volnet.kernels.net.vectors import padded
from volnet.network.tuned.layer import Ending, Finishing, Layer
from volnet.network.tuned.memory import Arena, values, view


def pair(operation: str, first: Tensor, second: Tensor, ending: Ending, arena: Arena) -> Tensor:
    """Axes of size 1 are broadcast."""
    shape = tuple(map(max, first.shape, second.shape))
    single = tuple(x.shape[1] == 1 for x in (first, second))
    given = [
        arena.readable(x, vectors=x.shape[1] > 1).expand(shape[0], -1, *shape[2:]) for x in (first, second)
    ]
    rows = cut_rows(view(given[0]).rows)
    finishing, run = (
        Finishing(ending, shape, rows.pieces, arena),
        channelwise.pair(operation, single, ending.form),
    )
    run(rows.pieces, rows, *map(view, given), finishing.record)
    return finishing.outcome()


def depthwise(layer: Layer, x: Tensor, weight: Tensor, ending: Ending, arena: Arena) -> Tensor:
    """`x` has its padding."""
    filters = np.zeros((weight[0].numel(), padded(layer.outputs)), np.float32)
    filters[:, : layer.outputs] = values(weight).reshape(layer.outputs, -1).T
    source, _held = layer.windows(x := arena.readable(x))
    rows = cut_rows(source.firsts.rows)
    finishing = Finishing(ending, layer.shape, rows.pieces, arena)
    channelwise.depthwise(ending.form)(rows.pieces, rows, source, address_of(filters), finishing.record)
    return finishing.outcome()
