"""How much of the engine's speed the whole `volnet infer` command keeps, and how much memory it takes.

    python benchmarks/infer_command.py                about four minutes
    python benchmarks/infer_command.py --small 60     memory at ten times a minute's volume

Speed is in output voxels a second, from the start of the process to its end. The engine is timed through
`volnet.load_model`, before and after the command, on the net's benchmark input and on the command's own
block. The first time on a machine, the command also times the engines for that block.
It needs Linux or macOS.
"""

import argparse
import math
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import torch

import volnet
from volnet.geometry import format_shape, parse_triple
from volnet.machine import format_bytes, parse_bytes
from volnet.network.benchmark import NETS, bench_spec, inference, random_inputs, seconds
from volnet.network.model import Model, write_model
from volnet.network.module import Network

# A child counts the memory of the process that started it, so a small one stands in between.
MEASURED = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - start, peak * (1 if sys.platform == "darwin" else 1024))
"""


@dataclass
class Run:
    seconds: float
    peak: int
    block_input: tuple[int, int, int]


def engine_speeds(model, size, runs=3):
    network = volnet.load_model(model)
    call = inference(network, random_inputs(network, size))
    voxels = math.prod(call().shape[2:])
    return [voxels / seconds(call) for _ in range(runs)]


def volume_shape(voxels):
    """Half as deep as wide, and odd, so that no block divides it by luck."""
    side = round((2 * voxels) ** (1 / 3)) | 1
    return side // 2 | 1, side, side + 2


def run_command(folder, shape, output, *options):
    random = np.random.default_rng(0)
    with h5py.File(folder / "raw.h5", "w") as file:
        raw = file.create_dataset("raw", shape, np.uint8, chunks=True)
        for z in range(0, shape[0], raw.chunks[0]):
            slab = (min(raw.chunks[0], shape[0] - z), *shape[1:])
            raw[z : z + slab[0]] = random.integers(0, 256, slab, np.uint8)
    command = [
        Path(sys.executable).with_name("volnet"),
        "infer",
        "model",
        "raw.h5",
        output,
        "--overwrite",
        "-v",
    ]
    line = [sys.executable, "-c", MEASURED, *command, "--device", "cpu", *options]
    done = subprocess.run(line, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    took, peak = done.stdout.split()
    return Run(float(took), int(peak), parse_triple(re.search(r"pass reads ([0-9 x]+) of", done.stderr)[1]))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--net", choices=NETS, default="unet")
    parser.add_argument("--seconds", type=float, default=60, help="the engine's time on the volume for speed")
    parser.add_argument(
        "--small", type=float, default=8, help="the same for memory, also run ten times larger"
    )
    parser.add_argument("--memory", default="1G", help="the limit in the runs for memory")
    parser.add_argument("--output", default="out.h5", help="a name in the format to write")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    threads, size = ("--threads", str(args.threads)), NETS[args.net][0]

    with tempfile.TemporaryDirectory() as name:
        folder, spec = Path(name), bench_spec(args.net)
        write_model(model := folder / "model", Model(spec, Network(spec.graph).state_dict()))
        speeds = engine_speeds(model, size)  # this also compiles the kernels
        shape = volume_shape(args.seconds * statistics.median(speeds))
        run = run_command(folder, shape, args.output, *threads)
        engine, ours = statistics.median(speeds + engine_speeds(model, size)), math.prod(shape) / run.seconds
        own = statistics.median(engine_speeds(model, run.block_input, runs=2))
        print(f"Command on {format_shape(shape)}: {run.seconds:.1f} s, {ours / 1e3:.0f} thousand voxels/s")
        for each, speed in ((size, engine), (run.block_input, own)):
            print(f"  {ours / speed:.0%} of the engine on {format_shape(each)}, {speed / 1e3:.0f} thousand")

        limit = parse_bytes(args.memory)
        print(f"Peak memory with --memory {args.memory}:")
        for factor in (1, 10):
            shape = volume_shape(factor * args.small * engine)
            run = run_command(folder, shape, args.output, *threads, "--memory", args.memory)
            over = format_bytes(max(run.peak - limit, 0))
            print(f"  {format_shape(shape)} in {run.seconds:.0f} s: {format_bytes(run.peak)}, {over} over")


if __name__ == "__main__":
    main()
