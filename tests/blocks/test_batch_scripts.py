"""The example batch scripts, with stand-ins for Slurm's commands."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import volnet

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")

STAND_INS = {
    "sbatch": """
        [ "$1" = --wait ] && last=${2#--array=0-} && shift 2 && echo "$last ${@: -1}" >> submitted
        for id in $(seq 0 "$last"); do
            SLURM_ARRAY_TASK_ID=$id SLURM_ARRAY_TASK_COUNT=$((last + 1)) bash "$@" & tasks+=($!)
        done
        for task in "${tasks[@]}"; do wait "$task" || exit; done
    """,
    "srun": 'exec "$@"',
    "hostname": "echo 127.0.0.1",
}


@pytest.fixture
def submit():
    """Run a script's body on a job of `segment`, which must give what one process does."""
    shutil.copytree(Path(__file__).parents[2] / "docs/slurm", ".", dirs_exist_ok=True)
    Path("bin").mkdir()
    for name, body in STAND_INS.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    path = os.pathsep.join([str(Path("bin").resolve()), str(Path(sys.executable).parent), os.environ["PATH"]])
    affinities = np.random.default_rng(0).random((3, 9, 10, 11), np.float32)
    volnet.write_volume("my affinities.npy", affinities)
    expected = volnet.segment(affinities, method="components", threshold=0.8)

    def run(script, **variables):
        job = ["segment", "my affinities.npy", "labels.zarr", "--method=components", "--threshold=0.8"]
        environment = os.environ | {"PATH": path} | variables
        done = subprocess.run(
            ["bash", script, *job, "--block=6"], env=environment, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stderr
        np.testing.assert_array_equal(volnet.read_volume("labels.zarr"), expected)

    return run


def test_an_array_of_shards_for_each_stage(submit):
    submit("stages.sh", SHARDS="2")
    submit("stages.sh", SHARDS="2")
    assert Path("submitted").read_text().splitlines() == ["1 fragments", "0 graph", "1 labels"]


def test_a_dask_cluster_within_an_allocation(submit):
    pytest.importorskip("distributed")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    submit("dask.sh", PORT=port, SLURM_CPUS_PER_TASK="1")
