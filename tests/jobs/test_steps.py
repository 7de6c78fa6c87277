"""Stages of several steps, which shards claim, and jobs of very many tasks."""

import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from staged_job import TWELVE, assert_finished, centre, computed, fail, paused, wait_until

from volnet.errors import InputError, VolnetError
from volnet.jobs.executors import shard
from volnet.jobs.ledger import Ledger
from volnet.jobs.stages import Stage
from volnet.jobs.task_sets import TaskSet

BEFORE = {"sum": "subtract", "mean": "subtract"}
AFTER = {"mean": "sum", "subtract": "sum"}
GROUPED = {"sum": "average", "mean": "average"}


def assert_each_task_once(name):
    assert [computed(stage) for stage in ("sum", "mean", "subtract")] == [TWELVE, [0], TWELVE]
    assert_finished(name)


@pytest.mark.parametrize("part_of", [BEFORE, AFTER])
@pytest.mark.parametrize("at_once", [1, 3])
def test_one_array_finishes_a_stage_with_steps_before_or_after_its_own(part_of, at_once):
    with ThreadPoolExecutor(at_once) as pool:
        reports = list(pool.map(lambda index: centre("o.zarr", shard=(index, 3), part_of=part_of), range(3)))
    assert sum(report["finished"] for report in reports) == 1
    assert_each_task_once("o.zarr")


def test_users_know_only_the_stage():
    rows = [("average", 13, 0), ("subtract", 12, 0)]
    for how in ({"dry_run": True}, {"stage": "plan"}):
        report = centre("o.h5", part_of=GROUPED, **how)
        assert [(row["name"], row["tasks"], row["done"]) for row in report["stages"]] == rows
    with pytest.raises(InputError, match='no stage "mean"'):
        centre("o.h5", part_of=GROUPED, stage="mean")
    with pytest.raises(InputError, match='"average" lacks 13 of its 13'):
        centre("o.h5", part_of=GROUPED, stage="subtract")
    assert centre("o.h5", part_of=GROUPED, shard="7/9", stage="average")["next_stage"] == "subtract"
    centre("o.h5", part_of=GROUPED, stage="subtract", writing={"overwrite": True})
    assert_each_task_once("o.h5")


@pytest.mark.parametrize("portions", [5, 1024])
def test_stealing_shards_of_mixed_counts_do_each_task_once(portions, monkeypatch):
    monkeypatch.setattr(shard, "PORTIONS", portions)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda each: centre("o.zarr", shard=each, steal=True), ["0/2", "1/2", "0/3", "6/7"]))
    assert_each_task_once("o.zarr")


def test_a_shard_waits_for_a_held_task_and_takes_it_once_its_holder_is_gone():
    def pause_and_fail():
        Path("paused").touch()
        wait_until(lambda: len(computed("sum")) == 11)
        fail()

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(centre, "o.zarr", shard="0/2", steal=True, at={("sum", 0): pause_and_fail})
        wait_until(lambda: Path("paused").exists() or first.done())
        report = centre("o.zarr", shard="1/2", steal=True)
        with pytest.raises(VolnetError, match="block 0"):
            first.result()
    assert report["next_stage"] is None
    centre("o.zarr", shard="1/2")  # in case the first left last
    assert_each_task_once("o.zarr")


def test_a_shard_does_not_wait_for_a_fixed_share():
    with paused("o.zarr", ("sum", 0), shard="0/2", part_of=AFTER):
        assert not centre("o.zarr", shard="1/2", part_of=AFTER)["finished"]
    assert_each_task_once("o.zarr")


def test_stealing_needs_a_shard():
    with pytest.raises(InputError, match="--steal is for shards"):
        centre("o.zarr", steal=True)


def ledger_with(folder, **counts):
    ledger = Ledger(folder)
    ledger.store({"block": 4}, [Stage(name, "", count) for name, count in counts.items()])
    return ledger


@pytest.mark.parametrize(
    ("counts", "kept"),
    [({"a": 2, "new": 1, "c": 2}, [2, 0, 0]), ({"a": 2, "c": 2}, [2, 1]), ({"a": 3, "b": 1}, [0, 0])],
)
def test_other_steps_keep_the_plan_and_the_work_before_the_first_new_one(tmp_path, counts, kept):
    ledger = ledger_with(tmp_path, a=2, b=1, c=2)
    for step, tasks in {"a": [0, 1], "b": [0], "c": [1]}.items():
        ledger.record(step, tasks)
    ledger.change_steps([Stage(name, "", count) for name, count in counts.items()])
    ledger = Ledger(tmp_path).read_done()
    assert (ledger.plan, ledger.counts, [*map(len, ledger.done.values())]) == ({"block": 4}, counts, kept)


def test_the_share_done_follows_the_seconds_of_the_steps(tmp_path):
    ledger = Ledger(tmp_path)
    ledger.store({}, [Stage("a", "", 2, seconds=14), Stage("b", "", 6, seconds=2), Stage("c", "", 2)])
    ledger.record("a", [1])
    assert Ledger(tmp_path).read_done().share_done() == pytest.approx(7 / (14 + 2 + 2 * 2))


def test_a_ledger_takes_a_few_bytes_for_a_task(tmp_path):
    ledger = ledger_with(tmp_path, a=1_000_000)
    for first in range(0, 100_000, 1000):
        ledger.record("a", list(range(first, first + 1000)))
    tracemalloc.start()
    todo = Ledger(tmp_path).read_done().done["a"].missing(range(1_000_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(todo), next(iter(todo))) == (900_000, 100_000) and peak < 3_000_000


@pytest.mark.parametrize("seed", range(20))
def test_a_set_of_tasks_is_like_a_set(seed):
    chance = random.Random(seed)
    count = chance.randint(1, 12)
    given, tasks = chance.choices(range(count), k=chance.randint(0, 20)), TaskSet(count)
    tasks.update(given)
    among, run = range(chance.randint(0, 14), count, chance.randint(1, 3)), range(count // 2, count)
    missing = [index for index in among if index not in given]
    assert tasks == set(given) and tasks.covers(run) == (set(run) <= set(given))
    assert (list(tasks.missing(among)), len(tasks.missing(among))) == (missing, len(missing))


@pytest.mark.parametrize("seed", range(10))
def test_batches_hand_out_each_task_until_it_is_done(seed):
    pytest.importorskip("distributed")
    from volnet.jobs.executors.batches import Batches

    chance, waiting, running, done, submitted = random.Random(seed), Batches(range(5000)), [], [], 0
    while waiting or running:
        while batch := waiting.take(3, len(running)):
            running.append(batch)
            submitted += 1
        batch = running.pop(chance.randrange(len(running)))
        count = chance.choice([len(batch), chance.randint(1, len(batch))])
        waiting.ended(batch, count, 0.001 * count)
        done += batch[:count]
    assert sorted(done) == list(range(5000)) and submitted < 500
