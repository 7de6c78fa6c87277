import errno
import threading

import pytest

from volnet.blocks import run
from volnet.blocks.ledger import Ledger
from volnet.blocks.run import BlockJob, run_blocks
from volnet.blocks.tiling import Tiling
from volnet.errors import InputError, Interrupted, VolnetError
from volnet.geometry import Box

SIX = Tiling(Box.of((1, 1, 6)), (1, 1, 1))


class Disk:
    """Blocks that are written count only once they are flushed. `failing` raises at a step and block."""

    def __init__(self, failing=None):
        self.cached, self.durable, self.failing = [], [], failing or {}

    def step(self, name, index):
        if error := self.failing.pop((name, index), None):
            raise error
        return index

    def flush(self):
        cached, self.cached = self.cached, []
        self.step("flush", cached[-1])
        self.durable += cached

    def job(self):
        return BlockJob(
            "Copying",
            SIX,
            lambda box: self.step("read", box.start[2]),
            lambda box, index: self.cached.append(self.step("write", index)),
            lambda box, index: self.step("compute", index),
            self.flush,
        )


def test_the_next_block_is_read_and_the_last_written_while_one_is_computed():
    together, threads = threading.Barrier(3, timeout=60), {}

    def meet(step, box, at):
        if box.start[2] == at:
            threads[step] = threading.current_thread()
            together.wait()

    read, write = lambda box: meet("read", box, 3), lambda box, _: meet("write", box, 1)
    run_blocks(BlockJob("Copying", SIX, read, write, lambda box, _: meet("compute", box, 2)))
    assert threads["compute"] is threading.current_thread()


@pytest.mark.parametrize("step", ["read", "write", "flush"])
def test_a_failing_disk_names_the_block_and_the_ledger_holds_only_durable_ones(tmp_path, monkeypatch, step):
    monkeypatch.setattr(run, "SECONDS_BETWEEN_RECORDS", 0)
    disk = Disk({(step, 3): OSError(errno.ENOSPC, "full")})
    with pytest.raises(VolnetError, match=r"block 3 \(0:1,0:1,3:4\): No space left"):
        run_blocks(disk.job(), Ledger(tmp_path))
    assert Ledger(tmp_path).done == set(disk.durable) == {0, 1, 2}
    updates = []
    run_blocks(disk.job(), Ledger(tmp_path), updates.append)
    assert disk.durable == [0, 1, 2, 3, 4, 5]
    assert [(update.done, update.total) for update in updates] == [(3, 6), (4, 6), (5, 6), (6, 6)]


def test_an_interrupt_keeps_every_block_that_was_computed(tmp_path):
    with pytest.raises(Interrupted, match="4 of 6 blocks are kept"):
        run_blocks(Disk({("compute", 4): KeyboardInterrupt()}).job(), Ledger(tmp_path))
    assert Ledger(tmp_path).done == {0, 1, 2, 3}


def test_a_line_torn_by_a_kill_costs_only_its_own_blocks(tmp_path):
    ledger = Ledger(tmp_path)
    ledger.record([0, 1], {"layer": "fft"})
    ledger.record([2, 30], {})
    (log,) = tmp_path.glob("blocks-*")
    log.write_bytes(log.read_bytes()[:-18])
    Ledger(tmp_path).record([5], {})
    assert (Ledger(tmp_path).done, Ledger(tmp_path).notes) == ({0, 1, 5}, {"layer": "fft"})


def test_a_plan_binds_later_runs_once_it_has_finished_a_block(tmp_path):
    Ledger(tmp_path).plan(lambda: {"block": (9, 9, 9)})
    ledger = Ledger(tmp_path)
    assert ledger.plan(lambda: {"block": (2, 2, 2)}) == {"block": [2, 2, 2]}
    ledger.record([0], {})
    assert Ledger(tmp_path).plan(lambda: {"block": (3, 3, 3)}) == {"block": [2, 2, 2]}


def test_a_damaged_plan_voids_its_blocks_and_a_newer_one_is_refused(tmp_path):
    Ledger(tmp_path).record([0], {})
    (tmp_path / "plan.json").write_text("{")
    Ledger(tmp_path).record([1], {})
    assert Ledger(tmp_path).done == {1}
    (tmp_path / "plan.json").write_text('{"version": 2}')
    with pytest.raises(InputError, match="format version 2"):
        Ledger(tmp_path)
