"""A job of several stages and outputs is killed at every step that changes the disk."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from killed_copies import assert_alike_after_any_kill, copied_at_each_rename
from staged_job import centre

import volnet
from volnet.volumes.formats.store import Store

SEGMENT = ("segment", "a.npy", "l.h5", "--threshold=0.85", "--block=4,6,4", "--threads=1")
SEGMENT += ("--favour-small=4000",)
EXTRAS = ("--save-fragments=f.zarr", "--save-graph=g.csv")


def results():
    labels, fragments = (volnet.read_volume(name).tolist() for name in ("l.h5", "f.zarr"))
    return labels, fragments, Path("g.csv").read_text()


def test_segment_by_shards_is_finished_alike_after_a_kill_at_any_rename(cli, tmp_path):
    (folder := tmp_path / "unbroken").mkdir()
    os.chdir(folder)
    volnet.write_volume("a.npy", np.random.default_rng(0).random((3, 4, 6, 7), np.float32))

    def by_shards():
        for stage in ("fragments", "graph", "labels"):
            cli(*SEGMENT, *EXTRAS, "--shard=0/1", "--stage", stage)

    with copied_at_each_rename(folder) as copies:
        by_shards()
    expected = results()
    assert len(copies) > 30 and np.max(expected[1]) > np.max(expected[0]) > 1
    for number, copy in enumerate(copies):
        os.chdir(copy)
        cli(*SEGMENT, *EXTRAS) if number % 8 else by_shards()
        assert results() == expected, copy
        assert not Path("l.h5.partial").exists() and not Path("f.zarr.partial").exists(), copy


def test_a_pyramid_is_finished_alike_after_a_kill_at_any_rename(tmp_path, monkeypatch):
    monkeypatch.setattr("volnet.jobs.finishing.TASK_BYTES", 1000)
    monkeypatch.setattr("volnet.jobs.copying.LARGEST_BLOCK_BYTES", 20_000)
    monkeypatch.setattr("volnet.jobs.runner.SECONDS_BETWEEN_RECORDS", 0)
    (folder := tmp_path / "unbroken").mkdir()
    os.chdir(folder)
    np.save("in.npy", np.arange(17 * 30 * 41, dtype=np.uint16).reshape(17, 30, 41))

    def chunks():
        files = filter(Path.is_file, Path("o.zarr").rglob("*"))
        return {path: path.read_bytes() for path in files}

    kills = assert_alike_after_any_kill(
        lambda: volnet.convert("in.npy", "o.zarr", chunks=8, pyramid=True), chunks
    )
    assert kills > 5 and Path("o.zarr/2").is_dir()


def test_scores_are_finished_alike_after_a_kill_at_any_rename(tmp_path):
    (folder := tmp_path / "unbroken").mkdir()
    os.chdir(folder)
    np.save("truth.npy", truth := np.indices((6, 12, 17)).sum(axis=0) // 7 + 1)
    np.save("a.npy", np.random.default_rng(0).random((3, *truth.shape), np.float32))
    options = {"layout": "volnet", "block": (6, 7, 9), "trust_labels": True, "thresholds": [0.5, 0.8]}
    kills = assert_alike_after_any_kill(
        lambda: volnet.evaluate("a.npy", "truth.npy", out="s.json", **options), Path("s.json").read_text
    )
    assert kills > 15


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.usefixtures("shared")
def test_commands_and_shards_that_are_killed_in_random_steps_give_the_same_labels():
    script = Path(__file__).parents[2] / "benchmarks/kills.py"
    done = subprocess.run(
        [sys.executable, script, "kills", "--kills=4", "--on-dask=0"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "4 kills, and 0 faults" in done.stdout, done.stdout + done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("name", ["o.zarr", "o.n5/v"])
def test_a_store_whose_metadata_find_no_room_fails_with_a_message(name):
    import resource

    store = Path(name.split("/")[0]).resolve()
    before, create = resource.getrlimit(resource.RLIMIT_FSIZE), Store.open

    def without_room(*args, **spec):
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
        try:
            return create(*args, **spec)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(volnet.VolnetError, match="Could not write"):
        patch.setattr(Store, "open", without_room)
        volnet.convert("in.npy", name)
    assert not store.exists()


def test_metadata_that_a_kill_left_half_written_are_not_published():
    centre("o.zarr", stage="sum")
    Path("o.zarr.partial/store/.0123456789abcdef.volnet-draft").touch()
    centre("o.zarr")
    assert not list(Path("o.zarr").glob(".*"))
    assert centre("o.zarr", writing={"overwrite": True})["finished"]
