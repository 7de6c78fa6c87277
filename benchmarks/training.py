"""What each part of a training step of the shipped `unet` costs, beside the net itself.

    python benchmarks/training.py [MODEL]

ZALIS is faster on a trained net's affinities than on noise, so the net first trains for 100 steps, unless
a MODEL of that spec is named. Needs ../shared/data.
"""

import contextlib
import dataclasses
import statistics
import sys
import time
from pathlib import Path

import torch

from volnet.network.build import build_network
from volnet.network.model import read_model
from volnet.network.runtime import Runtime
from volnet.progress import silent
from volnet.spec.load import load_spec
from volnet.training.data.loading import load_stacks
from volnet.training.data.sampling import Sampler
from volnet.training.data.stacks import open_stacks
from volnet.training.data.voxel_index import split_data
from volnet.training.learner import Learner
from volnet.training.objectives.objective import plan_objectives

FIB = Path(__file__).resolve().parents[2] / "shared/data/fib25.h5"
DATA = f'data.train=[{{raw: "{FIB}:/train/raw", labels: "{FIB}:/train/labels"}}]'
ROUNDS, STEPS = 7, 6


def steps_of(learner, batches):
    """Seconds per step, at a rate of 0 so that every round meets the same net."""
    began = time.perf_counter()
    for step in range(STEPS):
        learner.step(next(batches), step, 0.0)
    return (time.perf_counter() - began) / STEPS


def main():
    spec = load_spec("unet", [DATA])
    objectives = plan_objectives(spec)
    with contextlib.ExitStack() as closer:
        stacks = load_stacks(
            open_stacks(spec, objectives, closer), {"input": spec.data.normalize}, 1 << 32, silent
        )
    data = split_data(spec, stacks)[0]
    sampler = Sampler(spec, objectives, data)
    warps = ["train.augment.rotate=1", "train.augment.elastic=1"]
    warping = Sampler(load_spec("unet", [DATA, *warps]), objectives, data)

    network = build_network(spec.graph, Runtime(device="cpu"))
    plain = Learner(network, objectives, spec.train)
    if sys.argv[1:]:
        network.load_state_dict(read_model(sys.argv[1]).weights)
    else:
        for step in range(100):
            plain.step(sampler.draw(step), step, min(step / 30, 1))
    mixed = {"output": dataclasses.replace(objectives["output"], losses={"bce": 1.0, "zalis": 0.5})}
    with_zalis = Learner(network, mixed, spec.train)

    ready = [sampler.draw(step) for step in range(STEPS)]
    with sampler.batches(0) as usual, warping.batches(0) as warped:
        runs = {
            "patches ready beforehand": lambda: steps_of(plain, iter(ready)),
            "with the spec's augmentation": lambda: steps_of(plain, usual),
            "with every patch rotated and warped": lambda: steps_of(plain, warped),
            "patches ready, with constrained ZALIS": lambda: steps_of(with_zalis, iter(ready)),
        }
        rounds = [[run() for run in runs.values()] for _ in range(1 + ROUNDS)][1:]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print(f"A step of the shipped unet on {torch.get_num_threads()} threads, median of {ROUNDS} rounds")
    for name, seconds in zip(runs, times, strict=True):
        print(f"{name:40}{1000 * seconds:6.0f} ms{1 - times[0] / seconds:7.0%} of it added")


if __name__ == "__main__":
    main()
