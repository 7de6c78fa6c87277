"""Whole commands, from the start of the process to its end, with the shipped `unet` on FIB-25.

    python benchmarks/commands.py train --release OLD/volnet     300 steps, against an earlier release
    python benchmarks/commands.py predict --release OLD/volnet   against that one's infer and segment
    python benchmarks/commands.py threads      train on two threads against one
    python benchmarks/commands.py busy         train and infer beside a process that keeps a core busy
    python benchmarks/commands.py workers      the benchmark U-Net on two one-thread workers against one
    python benchmarks/commands.py repeat       infer and predict with nothing to do
    python benchmarks/commands.py memory       the peak of infer and predict under --memory

Give several parts at once, or a --folder, to train the models only once. Each side has its own model, and
has compiled its kernels and timed its engines before it is timed. It needs ../shared, and Linux or macOS.
"""

import argparse
import contextlib
import json
import math
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from volnet.geometry import Box, format_shape
from volnet.machine import format_bytes
from volnet.network.benchmark import bench_spec
from volnet.network.model import Model, write_model
from volnet.network.module import Network

VOLNET = Path(sys.executable).with_name("volnet")
FIB = Path(__file__).resolve().parents[2] / "shared/data/fib25.h5"
TRAIN = ("train", "unet", f"--raw={FIB}:/train/raw", f"--labels={FIB}:/train/labels", "--overwrite", "--json")

# A child counts the memory of the process that started it, so a small one stands in between.
MEASURED = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - start, peak * (1 if sys.platform == "darwin" else 1024))
"""


class Run(NamedTuple):
    seconds: float
    peak: int
    printed: str


def run(program, *words):
    done = subprocess.run([sys.executable, "-c", MEASURED, program, *words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    printed, _, measured = done.stdout.rstrip().rpartition("\n")
    seconds, peak = measured.split()
    return Run(float(seconds), int(peak), printed)


def compare(title, sides, runs):
    """Two functions that give seconds take turns. Print their medians, and the first over the second."""
    times = np.array([[side() for side in sides.values()] for _ in range(runs)])
    first, second = medians = np.median(times, 0)
    each = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in zip(sides, medians, strict=True))
    print(
        f"{title}: {each}, {first / second:.2f}x (turns: {(times[:, 0] / times[:, 1]).round(2)})", flush=True
    )


def image(voxels):
    """The training image, mirrored to about so many voxels in a shape that no block divides by luck."""
    side = math.ceil((voxels / 0.8) ** (1 / 3)) | 1
    shape = math.ceil(0.8 * side) | 1, side, side + 2
    if not Path(name := "x".join(map(str, shape)) + ".h5").exists():
        with h5py.File(FIB) as source, h5py.File(name, "w") as file:
            raw = source["train/raw"]
            more = [(0, max(size - own, 0)) for size, own in zip(shape, raw.shape, strict=True)]
            values = np.pad(raw[:], more, "symmetric")[Box.of(shape).slices]
            file.create_dataset("raw", data=values, chunks=True).attrs.update(raw.attrs)
    return name, format_shape(shape)


def trained(program, args):
    """The name of the model that `train` leaves for a program."""
    if not Path(model := model_of(program)).exists():
        run(program, *TRAIN, f"--steps={args.steps}", f"--out={model}")
    return model


def model_of(program):
    return "model" if program == VOLNET else "release_model"


def warm_training(program, *words):
    shutil.rmtree("warm", ignore_errors=True)
    run(program, *TRAIN, "--steps=2", "--set=train.validate_every=2", "--out=warm", *words)


def training_seconds(steps, *words):
    """From the end of the first step to that of the last, before the only validation."""
    done = run(
        VOLNET, *TRAIN, f"--steps={steps}", f"--set=train.validate_every={steps}", "--out=warm", *words
    )
    return 60 * json.loads(done.printed)["minutes"]


def train(args):
    def whole(program):
        shutil.rmtree(model_of(program), ignore_errors=True)  # version 1's --overwrite keeps finished work
        done = run(program, *TRAIN, f"--steps={args.steps}", f"--out={model_of(program)}")
        validation = json.loads(done.printed)["validation"]
        print(f"  {program}: loss {validation['loss']:.4f}, VOI {validation['outputs']['output']['voi']:.3f}")
        return done.seconds

    for program in (args.release, VOLNET):
        warm_training(program)
    sides = {"release": lambda: whole(args.release), "now": lambda: whole(VOLNET)}
    compare(f"train, {args.steps} steps", sides, args.runs)


def predict(args):
    name, shape = image(args.voxels or 5e7)
    old, new = (trained(program, args) for program in (args.release, VOLNET))

    def in_two():
        steps = ("infer", old, name, "affinities.h5"), ("segment", "affinities.h5", "old.h5")
        for words in steps:
            Path(words[-1]).unlink(missing_ok=True)
        return sum(run(args.release, *words).seconds for words in steps)

    def in_one():
        return run(VOLNET, "predict", new, name, "new.h5", "--overwrite").seconds

    in_two(), in_one()
    compare(f"Labels for {shape}", {"the release's infer and segment": in_two, "predict": in_one}, args.runs)


def threads(args):
    for count in (1, 2):
        warm_training(VOLNET, f"--threads={count}")
    sides = {
        "one thread": lambda: training_seconds(args.steps // 3, "--threads=1"),
        "two": lambda: training_seconds(args.steps // 3, "--threads=2"),
    }
    compare(f"{args.steps // 3} steps of train", sides, args.runs)


def busy(args):
    def beside_a_loop(work):
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
            try:
                return work()
            finally:
                loop.kill()

    (name, shape), model = image(args.voxels or 5e7), trained(VOLNET, args)
    works = {
        f"{args.steps // 3} steps of train": lambda: training_seconds(args.steps // 3),
        f"infer on {shape}": lambda: run(VOLNET, "infer", model, name, "out.h5", "--overwrite").seconds,
    }
    for title, work in works.items():
        work()
        compare(title, {"quiet": work, "busy": lambda work=work: beside_a_loop(work)}, args.runs)


def workers(args):
    (name, shape), spec = image(args.voxels or 1e8), bench_spec("unet")
    write_model("wide_model", Model(spec, Network(spec.graph).state_dict()))
    job = ("infer", "wide_model", name, "out.zarr", "--threads=1", "--overwrite")
    for count in (1, 2):
        run(VOLNET, *job, f"--workers={count}", "--dry-run")  # which times the engines
    sides = {
        "one worker": lambda: run(VOLNET, *job, "--workers=1").seconds,
        "two": lambda: run(VOLNET, *job, "--workers=2").seconds,
    }
    compare(f"infer on {shape}", sides, args.runs)


def repeat(args):
    (name, shape), model = image(args.voxels or 5e7), trained(VOLNET, args)
    for command in ("infer", "predict"):
        _, *again = (run(VOLNET, command, model, name, f"{command}_{name}").seconds for _ in range(8))
        print(f"A repeated {command} on {shape}: {statistics.median(again):.2f} s")


def memory(args):
    model = trained(VOLNET, args)
    for name, shape in map(image, np.multiply(args.voxels or 5e7, (0.1, 1))):
        for command in ("infer", "predict"):
            done = run(VOLNET, command, model, name, "out.h5", "--overwrite", "--memory=1G")
            print(f"{command} --memory 1G on {shape}: {format_bytes(done.peak)} in {done.seconds:.0f} s")


def main():
    parts = {part.__name__: part for part in (train, predict, threads, busy, workers, repeat, memory)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--release", type=lambda name: Path(name).absolute(), help="its volnet program")
    parser.add_argument("--folder", type=Path, help="where models and volumes are kept between runs")
    parser.add_argument("--runs", type=int, default=3, help="the turns that each side takes")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--voxels", type=float, help="instead of the part's own")
    args = parser.parse_args()
    if not args.release and {"train", "predict"} & set(args.parts):
        parser.error("train and predict need --release")
    with tempfile.TemporaryDirectory() as temporary:
        (folder := args.folder or Path(temporary)).mkdir(exist_ok=True)
        with contextlib.chdir(folder):
            for part in args.parts:
                parts[part](args)


if __name__ == "__main__":
    main()
