"""A job of several stages and outputs is killed at every step that changes the disk."""

import contextlib
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import volnet

SEGMENT = ("segment", "a.npy", "l.h5", "--threshold=0.85", "--block=4,6,4", "--threads=1")
SEGMENT += ("--favour-small=4000",)
EXTRAS = ("--save-fragments=f.zarr", "--save-graph=g.csv")


@contextlib.contextmanager
def copied_at_each_rename(folder):
    """Keep the folder as a kill would leave it, with nothing tidied away, just after each rename."""
    copies, lock = [], threading.Lock()

    def copying(rename):
        def wrapped(source, target):
            with lock:
                rename(source, target)
                copies.append(shutil.copytree(folder, folder.with_name(f"killed-{len(copies)}")))

        return wrapped

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", copying(Path.replace))
        patch.setattr(Path, "rename", copying(Path.rename))
        yield copies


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
