import errno
import threading
from types import SimpleNamespace

import pytest

from volnet.errors import InputError, Interrupted, VolnetError
from volnet.geometry import Box
from volnet.jobs import runner
from volnet.jobs.executors.local import run_stage
from volnet.jobs.job import Job
from volnet.jobs.ledger import Ledger
from volnet.jobs.stages import Stage, block_stage
from volnet.jobs.tiling import Tiling
from volnet.progress import silent

SIX = Tiling(Box.of((1, 1, 6)), (1, 1, 1))


class Disk:
    """Blocks that are written count only once they are flushed. `failing` raises at a step and block."""

    finished = False
    status = SimpleNamespace(note=lambda **_: None)

    def __init__(self, failing=None):
        self.cached, self.durable, self.failing = [], [], failing or {}

    def step(self, name, index):
        if error := self.failing.pop((name, index), None):
            raise error
        return index

    def flush(self, share):
        cached, self.cached = self.cached, []
        self.step("flush", cached[-1])
        self.durable += cached

    def run(self, folder, progress=silent):
        stage = block_stage(
            "copy",
            "Copying",
            SIX,
            read=lambda box: self.step("read", box.start[2]),
            write=lambda box, index: self.cached.append(self.step("write", index)),
            compute=lambda box, index: self.step("compute", index),
        )
        job = Job(progress=progress)
        job.outputs, job.ledger = [self], ledger_of(folder)
        runner.run_share(job, stage)


def ledger_of(folder):
    ledger = Ledger(folder).read_done()
    if ledger.plan is None:
        ledger.store({}, [Stage("copy", "Copying", 6)])
    return ledger


def test_the_next_block_is_read_and_the_last_written_while_one_is_computed():
    together, threads = threading.Barrier(3, timeout=60), {}

    def meet(step, box, at):
        if box.start[2] == at:
            threads[step] = threading.current_thread()
            together.wait()

    read, write = lambda box: meet("read", box, 3), lambda box, _: meet("write", box, 1)
    run_stage(
        block_stage(
            "copy", "Copying", SIX, read=read, write=write, compute=lambda box, _: meet("compute", box, 2)
        )
    )
    assert threads["compute"] is threading.current_thread()


@pytest.mark.parametrize("step", ["read", "write", "flush"])
def test_a_failing_disk_names_the_block_and_the_ledger_holds_only_durable_ones(tmp_path, monkeypatch, step):
    monkeypatch.setattr(runner, "SECONDS_BETWEEN_RECORDS", 0)
    disk = Disk({(step, 3): OSError(errno.ENOSPC, "full")})
    with pytest.raises(VolnetError, match=r"block 3 \(0:1,0:1,3:4\): No space left"):
        disk.run(tmp_path)
    assert ledger_of(tmp_path).done["copy"] == set(disk.durable) == {0, 1, 2}
    updates = []
    disk.run(tmp_path, updates.append)
    assert disk.durable == [0, 1, 2, 3, 4, 5]
    assert [(update.done, update.total) for update in updates] == [(3, 6), (4, 6), (5, 6), (6, 6)]


def test_an_interrupt_keeps_every_block_that_was_computed(tmp_path):
    with pytest.raises(Interrupted, match="4 of 6 blocks are kept"):
        Disk({("compute", 4): KeyboardInterrupt()}).run(tmp_path)
    assert ledger_of(tmp_path).done["copy"] == {0, 1, 2, 3}


def test_a_line_torn_by_a_kill_costs_only_its_own_blocks(tmp_path):
    ledger = ledger_of(tmp_path)
    ledger.record("copy", [0, 1])
    ledger.record("copy", [2, 3])
    (log,) = tmp_path.glob("done-*")
    log.write_bytes(log.read_bytes()[:-4])
    ledger_of(tmp_path).record("copy", [5])
    assert ledger_of(tmp_path).done == {"copy": {0, 1, 5}}


def test_the_first_notes_stand(tmp_path):
    assert ledger_of(tmp_path).notes() == {}
    assert ledger_of(tmp_path).notes({"layer": "fft"}) == {"layer": "fft"}
    assert ledger_of(tmp_path).notes({"layer": "direct"}) == {"layer": "fft"}


def test_a_damaged_plan_voids_its_blocks_and_a_newer_one_is_refused(tmp_path):
    ledger_of(tmp_path).record("copy", [0])
    (tmp_path / "plan.json").write_text("{")
    ledger_of(tmp_path).record("copy", [1])
    assert ledger_of(tmp_path).done == {"copy": {1}}
    (tmp_path / "plan.json").write_text('{"version": 2}')
    with pytest.raises(InputError, match="format version 2"):
        Ledger(tmp_path)
