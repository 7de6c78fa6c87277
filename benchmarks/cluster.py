"""What `infer` and `segment` do on several workers, with real processes.

    python benchmarks/cluster.py hosts     network namespaces as separate hosts; a minute. It needs root
    python benchmarks/cluster.py plan      a million blocks, and the cost of one; a minute

Each exits non-zero if an output is wrong. It needs Linux.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

import volnet
from volnet.files.keys import ensure_key
from volnet.network.model import Model, write_model
from volnet.network.module import Network
from volnet.spec.load import parse_spec
from volnet.synthetic import generate_tissue

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from hosts import separate_hosts

VOLNET, DASK = (str(Path(sys.executable).with_name(name)) for name in ("volnet", "dask"))
SMALL_NET = '{"network": {"unet": {"widths": [8, 8], "convs": 1, "norm": "none"}}}'
INFER = ("infer", "model", "raw.zarr", "--engine=direct", "--threads=1", "--block=32")
SEGMENT = ("segment", "affinities.zarr", "--threshold=0.5", "--threads=1", "--block=32")


def secure():
    """Dask's options for the key that volnet will use."""
    os.environ["VOLNET_KEY"] = key = str(ensure_key(Path("key.pem").resolve()))
    tls = [f"--tls-{part}={key}" for part in ("ca-file", "cert", "key")]
    return [*tls, "--protocol=tls", "--no-dashboard", "--preload=volnet.jobs.executors.no_http"]


def make_model(spec):
    write_model("model", Model(spec, Network(spec.graph).state_dict()))


def make_small_jobs(side, jobs=(INFER, SEGMENT)):
    """The inputs of INFER and SEGMENT, and what one process makes of them."""
    make_model(parse_spec(SMALL_NET))
    raw, labels = (np.tile(each, (2, 2, 2)) for each in generate_tissue((side // 2,) * 3, 0))
    noise = np.random.default_rng(1).random((3, *labels.shape), np.float32)
    volnet.write_volume("raw.zarr", raw, chunks=32)
    volnet.write_volume(
        "affinities.zarr", 0.7 * volnet.affinities_from_labels(labels) + 0.3 * noise, chunks=32
    )
    for job in jobs:
        run(*job, f"{job[0]}.npy")


def start(*words):
    return subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, process_group=0)


def kill(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run(*words, on=None):
    """The seconds that a command takes, and what it prints. It must succeed."""
    started = time.perf_counter()
    line = on.command(VOLNET, *words) if on else [VOLNET, *words]
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"volnet {' '.join(words)}\n{done.stderr}")
    return time.perf_counter() - started, done.stdout


def check(name, job):
    """Say that an output is that of one process, bit for bit, and delete it."""
    if not np.array_equal(volnet.read_volume(name), np.load(f"{job[0]}.npy")):
        sys.exit(f"{name} differs from what one process gives")
    shutil.rmtree(name) if Path(name).is_dir() else Path(name).unlink()
    return "identical"


def hosts(args):
    make_small_jobs(args.side or 96)
    with separate_hosts(4) as (head, *nodes), contextlib.ExitStack() as stack:
        address = f"tls://{head.address}:8786"
        stack.callback(kill, start(*head.command(DASK, "scheduler", f"--host={address}", *secure())))
        for node in nodes:
            stack.callback(kill, start(*node.command(DASK, "worker", address, "--nthreads=1", *secure())))
        for job in (INFER, SEGMENT):
            before = [node.bytes_sent() for node in nodes]
            run(*job, "out.zarr", f"--scheduler={address}", on=head)
            sent = ", ".join(
                f"{(node.bytes_sent() - at) >> 10}" for node, at in zip(nodes, before, strict=True)
            )
            print(f"{job[0]} on three hosts: {check('out.zarr', job)}; they sent {sent} KB")


def plan(args):
    make_model(parse_spec(SMALL_NET))
    side = args.side or 10000
    zarr.create_array("raw.zarr", shape=(side,) * 3, chunks=(100,) * 3, dtype="uint8")
    affinities = zarr.create_array(
        "affinities.zarr", shape=(3, *(side,) * 3), chunks=(1, 100, 100, 100), dtype="uint8"
    )
    affinities[0, 0, 0, 0] = 100  # or all would be read, to see whether they are only 0 and 1
    for job in ((*INFER[:-1], "--normalize=none"), SEGMENT[:-1]):
        for how in ("--dry-run", "--stage=plan"):
            seconds, said = run(*job, f"{job[0]}.zarr", "--block=100", "--shard=0/100", how, "--json")
            print(f"{job[0]} {how}: {json.loads(said)['stages'][0]['tasks']:,} blocks in {seconds:.1f} s")
    # A mask of two corners leaves the blocks between them nothing to do but be run and recorded.
    mask = np.zeros((8, 8, 8 * 4000), np.uint8)
    mask[0, 0, 0] = mask[-1, -1, -1] = 1
    np.save("mask.npy", mask)
    job = ("infer", "model", "mask.npy", "--mask=mask.npy", "--engine=direct", "--normalize=none")
    for who, where in (("--quiet", "in one process"), ("--workers=2", "on Dask")):
        few, many = (
            run(*job, "out.zarr", who, "--overwrite", f"--chunks=8,8,{x}", f"--block=8,8,{x}")[0]
            for x in (800, 8)
        )
        print(f"An empty block costs {(many - few) / 3960 * 1e3:.1f} ms {where}")


def main():
    parts = {part.__name__: part for part in (hosts, plan)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--side", type=int, help="the volume's length in voxels")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no scheduler is left behind
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        parts[args.part](args)


if __name__ == "__main__":
    main()
