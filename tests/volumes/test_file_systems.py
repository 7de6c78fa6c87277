"""A disk that fills, and a file system that has no locks."""

import errno
import fcntl
import multiprocessing
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from volumes.listing import entries
from volumes.outputs import open_output

from volnet import read_volume, write_volume
from volnet.files import locks
from volnet.volumes import VolumeInfo

NOISE = np.random.default_rng(0).integers(0, 256, (3, 16, 64, 64), np.uint8)


@pytest.mark.parametrize(
    ("command", "kilobytes"),
    [
        ("convert in.npy em.h5:/new", 300),  # while the copy is added to
        ("convert in.npy em.h5:/new --in-place", 300),
        ("convert in.npy new.h5", 100),
        ("convert in.npy new.tif --compression gzip", 195),
        ("segment in.npy new.zarr --threshold 0.5 --block 16,32,32 --layout volnet", 20),
    ],
)
def test_a_full_disk_is_one_line_with_the_file_and_the_cause(installed, cli, command, kilobytes):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (kilobytes << 10,) * 2)

    np.save("in.npy", NOISE)
    write_volume("em.h5:/raw", NOISE)
    done = subprocess.run(
        [installed, *command.split(), "-q"], capture_output=True, text=True, preexec_fn=limit
    )
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and command.split()[2] in line and "File too large" in line
    np.testing.assert_array_equal(read_volume("em.h5:/raw"), NOISE)
    cli(*command.split())
    assert read_volume(command.split()[2]).shape[-3:] == NOISE.shape[1:]


@pytest.fixture(params=[errno.ENOLCK, errno.ENOSYS])
def no_locks(request, monkeypatch):
    def flock(file, operation):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "_has_locks_by_device", {})


def test_without_locks_one_job_writes_and_a_second_is_refused(no_locks, cli, refused, ramp):
    np.save("in.npy", ramp())
    with open_output("o.h5", VolumeInfo((5, 6, 7), "uint16"), fingerprint=""):
        assert "another job" in refused("convert", "in.npy", "o.h5")
    cli("convert", "in.npy", "o.h5")
    np.testing.assert_array_equal(read_volume("o.h5"), ramp())
    assert entries() == ["in.npy", "o.h5"]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_without_locks_a_killed_jobs_lock_is_cleared_here_and_named_elsewhere(no_locks, cli, refused, ramp):
    def die():
        with locks.exclusive(lock, "o.h5"):
            os._exit(0)

    np.save("in.npy", ramp())
    lock = locks.lock_beside(Path("o.h5").absolute())
    process = multiprocessing.get_context("fork").Process(target=die)
    process.start()
    process.join()
    here = lock.read_text()
    cli("convert", "in.npy", "o.h5")
    lock.write_text(here.replace(here.splitlines()[1], "another-machine"))
    assert f"delete {lock}" in refused("convert", "in.npy", "o.h5", "--overwrite")
    lock.unlink()
    cli("convert", "in.npy", "o.h5", "--overwrite")
