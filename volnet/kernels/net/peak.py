"""Multiply-adds that touch no memory: the most arithmetic that this processor can do."""

from volnet.kernels.net.jobs import parallel
from volnet.kernels.net.threads import thread_count
from volnet.kernels.net.vectors import LANES, Code, Int, Pointer, Register

_CHAINS = 12  # independent sums, enough to hide the latency of each


@parallel
def _spin(code: Code, piece: Int, memory: Pointer, rounds: Int) -> None:
    factor = memory[_CHAINS * LANES] * 0  # LLVM cannot tell that these are zeros, since one might be NaN
    sums = [Register(memory[chain * LANES] * 0) for chain in range(_CHAINS)]
    with code.range(rounds):
        for total in sums:
            total.value = total.value * factor + factor
    for chain, total in enumerate(sums):
        memory[chain * LANES] = total.value


def spin(rounds: int) -> int:
    """Keep every thread busy, and return the floating-point operations that each did."""
    _spin()(thread_count(), rounds, scratch=(_CHAINS + 1) * LANES)
    return 2 * LANES * _CHAINS * rounds
