"""Plans how a kernel's weights become the matrices that the products take, and their gradient comes back."""

import functools
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from volnet.kernels.net import packing
from volnet.kernels.net.jobs import address_of
from volnet.kernels.net.products import plan_panels
from volnet.kernels.net.vectors import LANES, padded
from volnet.network.tuned.layer import Layer
from volnet.network.tuned.memory import address


class Order(NamedTuple):
    """Axes of a stored (o, i, z, y, x) kernel, from the slowest. The columns take the one that is left."""

    matrices: str
    rows: str
    flipped: bool = False

    def reversed(self) -> "Order":
        """That of the layer that gives the input's gradient."""
        return Order(self.matrices, self.rows.replace("i", "o"), True)


@functools.lru_cache(maxsize=1024)
def plan_packing(
    shape: tuple[int, ...], strides: tuple[int, ...], order: Order, layout: Literal["panels", "rows"]
) -> tuple[packing.Packing, object]:
    """The kernels' record, and the tables that it points into."""
    along = {axis: np.arange(size) * step for axis, size, step in zip("oizyx", shape, strides, strict=True)}
    along |= {axis: along[axis][::-1] for axis in "zyx" if order.flipped}

    def offsets(axes: str) -> np.ndarray:
        return functools.reduce(np.add.outer, map(along.pop, axes), np.zeros(1, np.int64)).ravel()

    starts, rows = offsets(order.matrices), offsets(order.rows)
    ((axis, columns),) = along.items()
    ends = np.stack([columns[::LANES], np.full(padded(len(columns)) // LANES, columns[-1])], -1)
    width = plan_panels(padded(len(columns))).width if layout == "panels" else len(ends)
    vectors = np.concatenate(
        [np.add.outer(rows, ends[v : v + width]).ravel() for v in range(0, len(ends), width)]
    )
    tables = address_of(starts), len(starts), address_of(vectors), len(vectors) // 2 * LANES
    return packing.Packing(*tables, strides["oi".index(axis)]), (starts, vectors)


def weight_gradient_from(layer: Layer, order: Order, shares: Tensor, count: int) -> Tensor:
    """The sum of `count` shares, whose matrices are stored row by row."""
    ends = (layer.inputs, layer.outputs) if order.flipped else (layer.outputs, layer.inputs)
    gradient = torch.empty(*ends, *layer.kernel, dtype=torch.float32)
    plan, _held = plan_packing(gradient.shape, gradient.stride(), order, "rows")
    packing.unpack_sum()(plan.pieces, plan, address(shares), count, address(gradient))
    return gradient
