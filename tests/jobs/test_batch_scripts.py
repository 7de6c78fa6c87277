"""The example batch scripts, with stand-ins for Slurm's commands."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ports import assert_only_keys_admit, listening
from staged_job import wait_until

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
    "srun": """
        echo "$*" > step
        exec "$@"
    """,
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

    def run(script, meanwhile=lambda pid: None, **variables):
        job = ["segment", "my affinities.npy", "labels.zarr", "--method=components", "--threshold=0.8"]
        environment = os.environ | {"PATH": path} | variables
        command = ["bash", script, *job, "--block=6"]
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
            try:
                meanwhile(process.pid)
            finally:
                Path("go").touch()
                said = process.communicate(timeout=600)[1]
        assert process.returncode == 0, said
        np.testing.assert_array_equal(volnet.read_volume("labels.zarr"), expected)

    return run


def test_an_array_of_shards_for_each_stage(submit):
    submit("stages.sh", SHARDS="2")
    submit("stages.sh", SHARDS="2")
    assert Path("submitted").read_text().splitlines() == ["1 fragments", "0 graph", "1 labels"]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_dask_cluster_within_an_allocation_admits_only_its_own_key(submit):
    pytest.importorskip("distributed")
    held = f'until [ -e go ]; do sleep 0.1; done; exec {Path(sys.executable).with_name("volnet")} "$@"'
    Path("bin/volnet").write_text(f"#!/bin/bash\n{held}\n")
    Path("bin/volnet").chmod(0o755)

    def meanwhile(pid):
        wait_until(lambda: len({port for _, port in listening(pid)}) >= 3)
        assert_only_keys_admit(pid, 3)  # the scheduler, the worker and its nanny
        (key,) = Path().glob(".volnet-job-*/key.pem")
        assert (key.stat().st_mode & 0o777, key.parent.stat().st_mode & 0o777) == (0o600, 0o700)

    submit("dask.sh", meanwhile, KEYS=str(Path.cwd()), SLURM_CPUS_PER_TASK="1", SLURM_MEM_PER_CPU="3000")
    assert "--memory-limit 3000MiB" in Path("step").read_text()
    assert not list(Path().glob(".volnet-job-*"))
