"""What a batch of small stacks costs beyond their computing time and one start-up.

    python benchmarks/batch.py MODEL VOLUME                     100 stacks of 32 x 96 x 96, cut from VOLUME
    python benchmarks/batch.py MODEL VOLUME --profile           where the batch's time goes

The computing time is that of scaling, predicting and segmenting each stack as an array in memory, with one
net, one plan and no file. The start-up is the whole command on one stack, less that stack's computing time.
Each of the three is taken twice, in turn, and the lesser counts. VOLUME must have the model's voxel size.
"""

import argparse
import cProfile
import pstats
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import volnet
from volnet.commands.predict import PredictOptions
from volnet.geometry import Box, format_shape, parse_triple
from volnet.inference.labels.stack import Stack
from volnet.inference.loaded import LoadedModel
from volnet.inference.sources import Inputs
from volnet.inference.stage import predict_stage
from volnet.jobs.job import TemporaryJob
from volnet.jobs.stores import InMemory
from volnet.kernels.graph.running import using_threads
from volnet.segmentation.cuts import cuts_of_one_block
from volnet.volumes import ArrayVolume, open_volume, read_padded


def cut_stacks(name, shape, count):
    random = np.random.default_rng(0)
    with open_volume(name) as volume:
        spare = np.maximum(np.subtract(volume.info.shape, shape), 0)
        boxes = [Box.of(shape, random.integers(spare + 1)) for _ in range(count)]
        return [read_padded(volume, box) for box in boxes]


def compute(loaded, arrays, threads):
    """The seconds of the arithmetic alone, and the labels."""
    options, seconds, found = PredictOptions.of({"threads": threads, "edge": "mirror"}), 0.0, []
    for array in arrays:
        image = ArrayVolume(array, voxel_size=loaded.model.voxel_size)
        stack = Stack(
            loaded, Inputs({loaded.model.spec.graph.inputs[0]: image}, image.info.box, None), options
        )
        with TemporaryJob() as job, using_threads(threads):
            planner, store = stack.planner(job), InMemory(stack.name, stack.kept.info)
            plan = planner.blocks()
            started = time.perf_counter()
            predictor = planner.predictor(plan, planner.scalings(plan, job.progress))
            stage = predict_stage(stack.sources, predictor, {stack.result: [store.write]}, job)
            for index in range(stage.count):
                stage.write(index, stage.compute(index, stage.read(index)))
            found.append(next(cuts_of_one_block(stack.surveyed(store), stack.thresholds)).labels())
            seconds += time.perf_counter() - started
    return seconds, found


def command(*words):
    started = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("volnet"), "predict", "-q", *map(str, words)], check=True)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("volume")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--shape", type=parse_triple, default=(32, 96, 96))
    parser.add_argument("--threads", type=int)
    parser.add_argument("--profile", action="store_true")
    args = parser.parse_args()
    loaded, arrays = LoadedModel(args.model), cut_stacks(args.volume, args.shape, args.count)
    compute(loaded, arrays[:2], args.threads)  # compiles and tunes
    threads = ["--threads", args.threads] if args.threads else []
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for index, array in enumerate(arrays):
            volnet.write_volume(f"{folder}/{index}.tif", array, voxel_size=loaded.model.voxel_size)
        names = args.model, f"{folder}/*.tif", f"{folder}/out/{{name}}.tif"
        if args.profile:
            with cProfile.Profile() as profile:
                volnet.predict(*names, threads=args.threads)
            pstats.Stats(profile).sort_stats("cumulative").print_stats("volnet|fsync", 90)
            return
        one = args.model, f"{folder}/0.tif", f"{folder}/out/one.tif", "--overwrite", *threads
        rounds = []
        for _ in range(2):
            shutil.rmtree(f"{folder}/out", ignore_errors=True)
            computing, labels = compute(loaded, arrays, args.threads)
            rounds.append((computing, command(*one), command(*names, *threads)))
        (computing, single, batch), repeat = np.min(rounds, 0), command(*names, *threads)
        for index, expected in enumerate(labels):
            np.testing.assert_array_equal(volnet.read_volume(f"{folder}/out/{index}.tif"), expected)
    start_up = single - computing / args.count
    print(f"{args.count} stacks of {format_shape(args.shape)}")
    print(
        f"computing {computing:.2f} s, start-up {start_up:.2f} s, batch {batch:.2f} s, repeat {repeat:.2f} s"
    )
    print(f"(batch - start-up) / computing = {(batch - start_up) / computing:.2f}")


if __name__ == "__main__":
    main()
