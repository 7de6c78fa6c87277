"""The threads that run the kernels, and the machine code that they run."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from volnet.kernels.net.jobs import address_of, parallel
from volnet.kernels.net.threads import set_threads
from volnet.kernels.net.vectors import Code, Int, Pointer
from volnet.network.tuned.memory import assign


@parallel
def _count_visits(code: Code, piece: Int, scratch: Pointer, visits: Pointer, turns: Int) -> None:
    """Counts in its scratch memory, so two threads that shared it would spoil the count."""
    scratch.set_entry(0, 0)
    with code.range(turns) as turn:
        scratch.set_entry(1 + turn % 7, scratch.entry(0))
        scratch.set_entry(0, scratch.entry(0) + 1)
    visits.set_entry(piece, visits.entry(piece) + scratch.entry(0))


@pytest.mark.parametrize("threads", [1, 2, 9])
def test_each_piece_runs_once_whoever_calls(threads):
    set_threads(threads)

    def call(pieces):
        visits = np.zeros(pieces + 1, np.int64)
        _count_visits()(pieces, address_of(visits), 1000, scratch=16)
        return visits.tolist() == [1000] * pieces + [0]

    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(call, [0, 1, 2, 7, 100] * 100))


@given(st.lists(st.sampled_from([0, 1, 2, 3, 5, 16]), min_size=1, max_size=5), st.randoms())
def test_copies_in_any_layout(shape, random):
    set_threads(2)

    def laid_out():
        order = random.sample(range(len(shape)), len(shape)) if random.random() < 0.7 else range(len(shape))
        return torch.rand([shape[axis] for axis in order]).permute(*np.argsort(order))

    source = laid_out()
    assert torch.equal(assign(laid_out(), source), source)


_SPIN = """
import logging, os, sys
from volnet.kernels.net import peak, threads
logging.basicConfig(level="INFO", stream=sys.stdout)
threads.set_threads(2)
peak.spin(10**5)
if hasattr(os, "fork") and os.fork():
    sys.exit(bool(os.wait()[1]))
peak.spin(10**5)
assert not {"torch", "numba"} & set(sys.modules)
"""


def test_code_is_kept_unless_damaged_and_runs_in_a_forked_child(tmp_path):
    def compiles():
        environment = os.environ | {"VOLNET_CACHE": str(tmp_path)}
        return b"Compiling" in subprocess.check_output([sys.executable, "-c", _SPIN], env=environment)

    assert [compiles(), compiles()] == [True, False]
    for path in tmp_path.rglob("*.o"):
        path.write_bytes(path.read_bytes()[:-99])
    assert [compiles(), compiles()] == [True, False]
