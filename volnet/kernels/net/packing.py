"""Weights between PyTorch's layout and vectors of output channels."""

from typing import NamedTuple

from volnet.kernels.net.jobs import parallel
from volnet.kernels.net.vectors import LANES, Code, Int, Pointer, Register

CHUNK = 128  # floats of each matrix in a piece of work


class Packing(NamedTuple):
    """Where the weights of some matrices lie, as offsets. Each matrix has `floats` floats once packed."""

    starts: int  # a table: the first weight of each matrix
    matrices: int
    vectors: int  # a table: from there to each vector's first lane, and to its last one that has a weight
    floats: int
    lane_step: int

    @property
    def pieces(self) -> int:
        return -(-self.floats // CHUNK)

    def lanes(self, code: Code, position: Int) -> list[Int]:
        """Lanes past the last channel repeat it."""
        first, last = (code.pointer(self.vectors).entry(position // LANES * 2 + i) for i in range(2))
        return [code.min(first + lane * self.lane_step, last) for lane in range(LANES)]


def pack_chunk(
    code: Code, packing: Packing, weights: Pointer, start: Int, floats: Int, target: Pointer, step: Int | int
) -> None:
    """These floats of each matrix, to places `step` apart."""
    with code.range(floats, step=LANES) as position:
        lanes = packing.lanes(code, start + position)
        with code.range(packing.matrices) as matrix:
            target[matrix * step + position] = (weights + code.pointer(packing.starts).entry(matrix)).gather(
                lanes
            )


@parallel
def pack(
    code: Code, piece: Int, scratch: Pointer, packing: Packing, weights: Pointer, target: Pointer
) -> None:
    start = piece * CHUNK
    pack_chunk(
        code, packing, weights, start, code.min(CHUNK, packing.floats - start), target + start, packing.floats
    )


@parallel
def unpack_sum(
    code: Code, piece: Int, scratch: Pointer, packing: Packing, shares: Pointer, count: Int, weights: Pointer
) -> None:
    """Add up several sets of packed matrices, in order, into the weights' places."""
    stop = code.min((piece + 1) * CHUNK, packing.floats)
    with code.range(stop, start=piece * CHUNK, step=LANES) as position:
        lanes = packing.lanes(code, position)
        with code.range(packing.matrices) as matrix:
            total = Register(code.zero())
            with code.range(count) as share:
                total.value += shares[(share * packing.matrices + matrix) * packing.floats + position]
            (weights + code.pointer(packing.starts).entry(matrix)).scatter(lanes, total.value)
