"""Nuclei and mitochondria by `volnet train` and `volnet predict`, beside a classical baseline and StarDist.

    taskset -c 0,1 python benchmarks/objects.py FOLDER [--seeds 0 1 2] [--minutes 5] [--sets plant embryo]
                                                [--peer-python PEER/bin/python] [--methods volnet]

Each method learns from one TIFF stack and is scored on another. FOLDER keeps the stacks, models, labels and
logs, and a repeat skips each run that is there. So after a change of code, delete its runs or name another.
"""

import argparse
import itertools
import json
import logging
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage
from skimage.filters import threshold_otsu
from skimage.segmentation import watershed

import volnet
from volnet.geometry import Spacing
from volnet.metrics.titles import OBJECT_TITLES
from volnet.volumes import open_volume

DATA = Path(__file__).resolve().parents[2] / "shared/data"
VOLNET = Path(sys.executable).with_name("volnet")
STARDIST = Path(__file__).with_name("objects_stardist.py")
METHODS = ("watershed", "volnet", "stardist")
# The baseline's grid: the blur in voxels of the finest axis, how far a seed must be the deepest voxel in the
# median object's radii, and the least size as a share of the median object's.
SIGMAS, REACHES, LEAST_SIZES = (0.5, 1, 2, 3, 5), (0.3, 0.5, 0.75, 1, 1.5), (0, 0.03, 0.1, 0.3)


@dataclass(frozen=True)
class Task:
    """Two groups in a file, each with `raw` and `labels`. If they are one, it is cut in half along z."""

    file: str
    train: str
    test: str
    labels: str
    score: str = "f1"


TASKS = {
    "plant": Task("nuclei.h5", "plant_a", "plant_b", "labels"),
    "embryo": Task("nuclei.h5", "embryo_8", "embryo_16", "mask"),
    "lightsheet": Task("nuclei.h5", "lightsheet", "lightsheet", "labels"),
    "mitochondria": Task("mitochondria.h5", "train", "test", "mask", "foreground_iou"),
}


def write_stacks(task: Task, data: Path, folder: Path) -> None:
    """They keep the voxel size, where the source states one."""
    for group, dataset, half, name in (
        (task.train, "raw", 0, "stack.tif"),
        (task.train, task.labels, 0, "labels.tif"),
        (task.test, "raw", 1, "stacks/test.tif"),
        (task.test, task.labels, 1, "truth.tif"),
    ):
        if not (folder / name).exists():
            with open_volume(f"{data / task.file}:/{group}/{dataset}") as volume:
                array = np.split(volume.read(), 2)[half] if task.train == task.test else volume.read()
                volnet.write_volume(folder / name, array, voxel_size=volume.info.voxel_size)


def classical(
    image: np.ndarray,
    size: Spacing,
    voxels: float,
    sigmas: Sequence[float],
    reaches: Sequence[float],
    least_sizes: Sequence[float],
) -> Iterator[tuple[tuple[float, float, float], np.ndarray]]:
    """Gaussian, Otsu, distance transform and watershed, for bright objects of about so many `voxels`."""
    steps = np.divide(size, min(size))
    radius = (3 * voxels * steps.prod() / (4 * np.pi)) ** (1 / 3)
    for sigma in sigmas:
        smooth = ndimage.gaussian_filter(image, sigma / steps)
        inside = ndimage.binary_fill_holes(smooth > threshold_otsu(smooth))
        depth = ndimage.gaussian_filter(ndimage.distance_transform_edt(inside, steps), 1 / steps)
        for reach in reaches:
            deepest = ndimage.maximum_filter(depth, 2 * np.ceil(reach * radius / steps).astype(int) + 1)
            seeds = ndimage.label(inside & (depth == deepest), np.ones((3, 3, 3)))[0]
            labels = watershed(-depth, seeds, mask=inside)
            for least in least_sizes:
                yield (sigma, reach, least), labels * (np.bincount(labels.ravel()) >= least * voxels)[labels]


def run_watershed(task: Task, folder: Path, run: Path) -> None:
    """With the parameters that score best on the training stack."""
    with open_volume(folder / "stack.tif") as volume:
        image, size = volume.read().astype(np.float32), volume.info.voxel_size or (1, 1, 1)
    truth = volnet.read_volume(folder / "labels.tif")
    truth = ndimage.label(truth)[0] if task.labels == "mask" else truth
    sign = 1 if image[truth > 0].mean() > image.mean() else -1
    voxels = float(np.median(np.unique(truth[truth > 0], return_counts=True)[1]))
    merits, reaches = {}, REACHES if task.score == "f1" else [1]  # seeds hardly change the foreground
    for chosen, labels in classical(sign * image, size, voxels, SIGMAS, reaches, LEAST_SIZES):
        scores = volnet.evaluate(labels, truth, trust_labels=True)
        merits[chosen] = scores[task.score], scores["panoptic_quality"]
    best = max(merits, key=merits.__getitem__)
    (run / "log.txt").write_text(
        f"sigma, reach and least size {best} give {merits[best][0]:.3f} in training\n"
    )
    image = volnet.read_volume(folder / "stacks/test.tif").astype(np.float32)
    _, labels = next(classical(sign * image, size, voxels, *zip(best)))
    volnet.write_volume(run / "out/test.tif", labels, overwrite=True)


def commands(
    method: str, folder: Path, run: Path, seed: int, options: argparse.Namespace
) -> list[list[object]]:
    image, labels, model = folder / "stack.tif", folder / "labels.tif", run / "model"
    budget = "--minutes", options.minutes, "--seed", seed
    if method == "stardist":
        names = image, labels, model, folder / "stacks/test.tif", run / "out/test.tif"
        return [[options.peer_python, STARDIST, *names, *budget, "--patch", *options.peer_patch]]
    return [
        [
            VOLNET,
            "train",
            "--raw",
            image,
            "--labels",
            labels,
            "--zero",
            "background",
            *budget,
            "--out",
            model,
        ],
        [VOLNET, "predict", model, folder / "stacks/*.tif", run / "out/{name}.tif"],
    ]


def measure(
    task: Task, folder: Path, method: str, seed: int, options: argparse.Namespace
) -> dict[str, float]:
    """The scores of one run, and its seconds from the start of training to the labels."""
    patch = f"-{'x'.join(map(str, options.peer_patch))}" * (method == "stardist")
    run = folder / (method if method == "watershed" else f"{method}{patch}-{options.minutes:g}min-seed{seed}")
    if not (done := run / "done.json").exists():
        (run / "out").mkdir(parents=True, exist_ok=True)
        began = time.monotonic()
        if method == "watershed":
            run_watershed(task, folder, run)
        else:
            with (run / "log.txt").open("a") as log:
                for command in commands(method, folder, run, seed, options):
                    if subprocess.run([*map(str, command)], stdout=log, stderr=log, check=False).returncode:
                        sys.exit(f"{method} failed. See {log.name}")
        done.write_text(json.dumps({"seconds": time.monotonic() - began}))
    scores = volnet.evaluate(run / "out/test.tif", folder / "truth.tif", zero="background", worst=0)
    return scores | json.loads(done.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--sets", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, help="default: all that can run")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--peer-python", help="that of an environment with requirements-objects.txt")
    parser.add_argument(
        "--peer-patch", nargs=3, type=int, default=[48, 96, 96], help="default: its example's"
    )
    options = parser.parse_args()
    methods = options.methods or [each for each in METHODS if each != "stardist" or options.peer_python]
    if "stardist" in methods and not options.peer_python:
        parser.error("stardist needs --peer-python")
    logging.disable()

    def row(*cells: object) -> None:
        print("|", " | ".join(f"{c:.3f}" if isinstance(c, float) else str(c) for c in cells), "|", flush=True)

    def head(*cells: str) -> None:
        row(*cells)
        row(*["---"] * len(cells))

    head("Set", "Method", "Seed", *OBJECT_TITLES.values(), "Objects", "Seconds")
    found: dict[tuple[str, str], list[float]] = {}
    for name, method in itertools.product(options.sets, methods):
        write_stacks(task := TASKS[name], options.data, folder := options.folder / name)
        for seed in options.seeds[: 1 if method == "watershed" else None]:
            scores = measure(task, folder, method, seed, options)
            found.setdefault((name, method), []).append(scores[task.score])
            counts = f"{scores['predicted']} for {scores['objects']}", round(scores["seconds"])
            row(name, method, "" if method == "watershed" else seed, *map(scores.get, OBJECT_TITLES), *counts)
    print()
    head("Set", "Median of", *methods)
    for name in options.sets:
        row(
            name,
            OBJECT_TITLES[TASKS[name].score],
            *(statistics.median(found[name, each]) for each in methods),
        )


if __name__ == "__main__":
    main()
