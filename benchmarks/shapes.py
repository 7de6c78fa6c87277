"""What a head of shape descriptors adds to a training step of the planned nets, in CPU time on one thread.

python benchmarks/shapes.py [--steps 8]
"""

import argparse
import contextlib
import logging
import time
from pathlib import Path

import numpy as np

from volnet.network.build import build_network
from volnet.network.runtime import Runtime
from volnet.progress import silent
from volnet.spec.load import parse_spec
from volnet.training.dataset import open_dataset
from volnet.training.learner import Learner
from volnet.training.options import SourceOptions
from volnet.training.planning.text import plan_spec

DATA = Path(__file__).resolve().parents[2] / "shared/data"
# A region, and 80 nm in the voxels of the levels 1 and 2.
SETS = {
    "fib25": ("0:120,:,:", {1: [4, 4, 4], 2: [2, 2, 2]}),
    "snemi3d": ("0:40,0:384,0:384", {1: [2.7, 6.7, 6.7], 2: [2.7, 3.3, 3.3]}),
}
HEADS = (1, 0), (2, 0), (2, "null")  # the level and the margin


def seconds(text: str, variants: list[list[str]], steps: int) -> np.ndarray:
    """For each variant of a spec, the mean time to draw a batch and the median time to learn from it."""
    with contextlib.ExitStack() as closer:
        runs = []
        for overrides in variants:
            dataset = closer.enter_context(open_dataset(parse_spec(text, overrides=overrides)))
            network = build_network(dataset.spec.graph, Runtime(threads=1), seed=0)
            runs.append(
                (dataset.load(silent).sampler, Learner(network, dataset.objectives, dataset.spec.train))
            )
        times = np.zeros((steps + 1, len(runs), 2))
        for step, turns in enumerate(times):
            for (sampler, learner), own in zip(runs, turns, strict=True):
                began, batch, drawn = time.process_time(), sampler.draw(step), time.process_time()
                learner.step(batch, step, 0.1)
                own[:] = drawn - began, time.process_time() - drawn
    return np.stack([times[1:, :, 0].mean(axis=0), np.median(times[1:, :, 1], axis=0)], axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=8)
    steps = parser.parse_args().steps
    logging.disable()
    for name, (region, sigmas) in SETS.items():
        stack = {key: f"{DATA}/{name}.h5:/train/{key}" for key in ("raw", "labels")}
        variants = [
            [
                f"network.unet.heads={{shapes: {level}}}",
                f"target.outputs.shapes={{type: shapes, sigma: {sigmas[level]}, margin: {margin}}}",
            ]
            for level, margin in HEADS
        ]
        plain, *others = seconds(
            plan_spec([stack], Path(), SourceOptions(region), 15), [[], *variants], steps
        )
        print(f"{name}: a step takes {1000 * plain.sum():.0f} ms")
        for (level, margin), own in zip(HEADS, others, strict=True):
            drawing, learning = (own - plain) / plain.sum()
            print(f"  level {level}, margin {margin}: {drawing:+.1%} to draw, {learning:+.1%} to learn")


if __name__ == "__main__":
    main()
