"""Accuracy on dense tissue: `volnet train` with no spec, for several seeds, scored on labels it never saw.

    python benchmarks/accuracy.py FOLDER [--sets NAME ...] [--seeds 0 1 2] [--minutes 15 | --steps N]
        [--set KEY=VALUE] [--variant NAME KEY=VALUE ...] [--cut NAME OPTION=VALUE ...] [--test]

Each run trains on a part of a training volume, of which `train` holds out its own validation data, and is
scored on the rest. With --test, which is for final figures only, it trains on all and is scored on `test`.

The sets are fib25, snemi3d, and snemi3d-sparse, which has five evenly spaced sections with ids of their own.

A variant is another way to train, by overrides of the planned spec. A cut is another way to segment the
same prediction, by options of `volnet.evaluate`:

    --variant default --variant wide network.unet.widths=[32,64,128] --cut default --cut learned learned=yes

FOLDER/SET/VARIANT-BUDGET-seedN keeps each model, its log and its predictions. A repeat resumes the training
and skips the predictions that are there, so more cuts cost no training. A changed variant needs a new name.

The error is split in two. "Fragments" is the VOI that is left when each fragment gets the true id that it
overlaps most, and "Merging" is the rest. "Threshold" is the part of that which the best threshold would save.
"""

import argparse
import itertools
import logging
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from skimage import measure as regions

import volnet
from volnet.metrics.scores import count_overlap, score

DATA = Path(__file__).resolve().parents[2] / "shared/data"
VOLNET = Path(sys.executable).with_name("volnet")
COLUMNS = ("VOI", "Split", "Merge", "Adapted Rand error", "Fragments", "Merging", "Threshold")
WHOLE = ":,:,:"


@dataclass(frozen=True)
class Part:
    """A region of a group that holds `raw` and `labels`."""

    group: str
    region: str = WHOLE

    def volume(self, data: Path, dataset: str) -> str:
        return f"{data}/{self.group}/{dataset}"


@dataclass(frozen=True)
class Task:
    train: Part
    scored: Mapping[str, Part]
    sections: int | None = None
    """How many keep their labels."""


FIB25, SNEMI3D = "fib25.h5:/train", "snemi3d.h5:/train"
HELD_OUT = {
    "fib25": Task(
        Part(FIB25, "0:120,:,:"), {"rest": Part(FIB25, "120:170,:,:"), "gala": Part("gala_train.h5:")}
    ),
    "snemi3d": Task(
        Part(SNEMI3D, ":,0:640,:"),
        {"left": Part(SNEMI3D, ":,640:1024,0:512"), "right": Part(SNEMI3D, ":,640:1024,512:1024")},
    ),
}
TEST = {name: Task(Part(f"{name}.h5:/train"), {"test": Part(f"{name}.h5:/test")}) for name in HELD_OUT}
for tasks in (HELD_OUT, TEST):
    tasks["snemi3d-sparse"] = replace(tasks["snemi3d"], sections=5)


def run_volnet(run: Path, *arguments: object) -> None:
    with (run / "log.txt").open("a") as log:
        if subprocess.run([VOLNET, *map(str, arguments)], stdout=log, stderr=log, check=False).returncode:
            sys.exit(f"volnet {arguments[0]} failed. See {log.name}")


def write_sections(labels: str, count: int, output: Path) -> None:
    dense = volnet.read_volume(labels)
    sparse = np.zeros_like(dense)
    for z in (2 * np.arange(count) + 1) * len(dense) // (2 * count):
        sparse[z] = regions.label(dense[z], connectivity=1)
    volnet.write_volume(output, sparse)


def predictions(
    task: Task, run: Path, training: Sequence[object], options: argparse.Namespace
) -> Iterator[tuple[str, Path]]:
    """Train and predict what is not there yet. Both commands resume, and refuse the outputs of another."""
    run.mkdir(parents=True, exist_ok=True)
    raw, labels = (task.train.volume(options.data, dataset) for dataset in ("raw", "labels"))
    if task.sections:
        if not (painted := run / "sections.h5").exists():
            write_sections(labels, task.sections, painted)
        labels = str(painted)
    threads = ["--threads", options.threads] if options.threads else []
    data = "--raw", raw, "--labels", labels, "--region", task.train.region
    run_volnet(run, "train", *data, *training, *threads, "--out", run / "model")
    for name, part in task.scored.items():
        if not (output := run / f"{name}.h5").exists():
            image = part.volume(options.data, "raw")
            run_volnet(
                run, "infer", run / "model", image, output, "--region", part.region, "--dtype=uint8", *threads
            )
        yield name, output


def best_merging(fragments: np.ndarray, truth: np.ndarray) -> float:
    """The VOI once each fragment has the true id that it overlaps most."""
    table = count_overlap(fragments, truth).labelled()
    ids, rising = np.zeros(fragments.max() + 1, np.int64), np.argsort(table.voxels)
    ids[table.prediction[rising]] = table.truth[rising]
    return score(table.merged(ids))["voi"]


def measure(prediction: Path, truth: np.ndarray, cut: Mapping[str, Any]) -> list[float]:
    """The `COLUMNS`."""
    found = volnet.evaluate(prediction, truth, zalis=False, worst=0, trust_labels=True, **cut)
    best = min(row["voi"] for row in found["sweep"])
    kept = prediction.with_name("fragments.h5")
    per_section = cut.get("fragments_per_section")
    volnet.segment(
        prediction, kept, method="watershed", threshold=1, fragments_per_section=per_section, overwrite=True
    )
    lost = best_merging(volnet.read_volume(kept), truth)
    scores = [found[key] for key in ("voi", "voi_split", "voi_merge", "adapted_rand_error")]
    return [*scores, lost, found["voi"] - lost, found["voi"] - best]


def row(*cells: object) -> None:
    print("|", " | ".join(f"{c:.3f}" if isinstance(c, float) else str(c) for c in cells), "|", flush=True)


def head(*cells: str) -> None:
    row(*cells)
    row(*["---"] * len(cells))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--sets", nargs="+", choices=HELD_OUT, default=list(HELD_OUT))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--minutes", type=float, default=15)
    budget.add_argument("--steps", type=int, help="which repeat exactly, on a busy machine too")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for all variants")
    parser.add_argument("--variant", nargs="+", action="append", metavar=("NAME", "KEY=VALUE"))
    parser.add_argument("--cut", nargs="+", action="append", metavar=("NAME", "OPTION=VALUE"))
    parser.add_argument("--test", action="store_true", help="never to choose anything")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    variants = {name: [*options.set, *changes] for name, *changes in options.variant or [["default"]]}
    cuts = {
        name: {key: yaml.safe_load(value) for key, value in (each.split("=", 1) for each in given)}
        for name, *given in options.cut or [["default"]]
    }
    unit, amount = ("steps", options.steps) if options.steps else ("minutes", options.minutes)
    logging.disable()

    head("Set", "Variant", "Cut", "Seed", "Part", *COLUMNS)
    found: dict[tuple[str, str, str], dict[int, list[list[float]]]] = {}
    for seed, name, variant in itertools.product(options.seeds, options.sets, variants):
        task = (TEST if options.test else HELD_OUT)[name]
        run = options.folder / f"{name}{'-test' * options.test}" / f"{variant}-{amount:g}{unit}-seed{seed}"
        training = [f"--{unit}={amount}", f"--seed={seed}", *(f"--set={each}" for each in variants[variant])]
        for part, prediction in predictions(task, run, training, options):
            scored = task.scored[part]
            truth = volnet.read_volume(scored.volume(options.data, "labels"), region=scored.region)
            for cut, given in cuts.items():
                scores = measure(prediction, truth, given)
                found.setdefault((name, variant, cut), {}).setdefault(seed, []).append(scores)
                row(name, variant, cut, seed, part, *scores)

    print("\nThe median of the seeds, each the mean of its parts:\n")
    head("Set", "Variant", "Cut", *COLUMNS, "Range of VOI")
    for key, seeds in found.items():
        means = np.mean(list(seeds.values()), axis=1)
        row(*key, *np.median(means, axis=0), f"{means[:, 0].min():.3f} to {means[:, 0].max():.3f}")


if __name__ == "__main__":
    main()
