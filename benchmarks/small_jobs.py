"""Small jobs that have the steps of large ones, for kills.py. Making one loads its kernels."""

import sys
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from forking import command

import volnet
from volnet.jobs import finishing, sharing
from volnet.segmentation.budget import swept_bytes
from volnet.segmentation.sharded import planning
from volnet.volumes import cutting

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT.parent / "shared/data"
PLACE = Path("outputs")


@dataclass
class SmallJob:
    """`expected` has the volumes that its `words` must write, and first the labels."""

    words: list[str]
    stages: list[str]
    expected: dict[str, np.ndarray]
    megabytes: int = 32

    @property
    def labels(self):
        return next(iter(self.expected))

    def check(self):
        for name, expected in self.expected.items():
            assert expected.max() > 3
            np.testing.assert_array_equal(volnet.read_volume(name), expected, name)


def lower_limits():
    """A pyramid in steps, and a tree of three levels whose sweeps have room for a part of the graph."""
    finishing.TASK_BYTES, finishing.FILES_OF_A_LARGE_STORE = 30_000, 1
    tree = {"levels": [(1, 2, 2), (1, 1, 2), (1, 1, 1)], "sweeps": 2, "memory": 60 * swept_bytes(False)}
    planning.plan_graph = lambda *_: tree


def segment():
    with h5py.File(DATA / "fib25_affinities.h5") as file:
        np.save("affinities.npy", file["main"][:3, 20:44, 40:88, 90:144])
    start, options = ["segment", "affinities.npy"], ["--threshold=0.6", "--threads=1", "--layout=volnet"]
    command(*start, "labels.npy", *options, "--save-fragments=fragments.npy", "--quiet")
    lower_limits()
    options += ["--block=12,24,18", "--voxel-size=8"]
    command(*start, "warm.npy", *options, "--save-graph=warm.graph", "--quiet")
    labels, fragments = f"{PLACE}/labels.zarr", f"{PLACE}/fragments.zarr"
    options += [
        f"--save-fragments={fragments}",
        "--chunks=12,12,18",
        "--pyramid",
        f"--save-graph={PLACE}/g.graph",
    ]
    expected = {labels: np.load("labels.npy"), fragments: np.load("fragments.npy")}
    return SmallJob([*start, labels, *options], ["fragments", "graph", "labels"], expected)


def predict():
    """Its statistics are shared, its prediction goes in slabs, and its output is one file."""
    sys.path.insert(0, str(ROOT / "tests"))
    from inference_samples import save_membrane_finder, tissue

    from volnet.inference.images import statistics
    from volnet.inference.labels import slabs

    save_membrane_finder("model")
    np.save("image.npy", tissue((96, 26, 28)))
    start, options = ["predict", "model", "image.npy"], ["--engine=direct", "--threads=1", "--block=16,13,14"]
    command(*start, "labels.npy", *options, "--quiet")
    lower_limits()
    slabs.SLAB_BYTES, slabs._BLOCKS_PER_WORKER, sharing.PART_VOXELS = 1, 1, 20_000
    statistics.piece_shape = lambda *args: cutting.piece_shape(*args, 40_000)
    command(*start, "warm.npy", *options, "--quiet")
    labels = f"{PLACE}/labels.h5"
    stages = ["predict", "graph", "labels"]  # each slab makes its own fragments
    return SmallJob([*start, labels, *options], stages, {labels: np.load("labels.npy")})


JOBS = {job.__name__: job for job in (segment, predict)}
