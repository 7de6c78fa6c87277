"""Write a tiny example of each stored format into a folder, as this version of volnet does.

    python tests/compatibility/write_files.py tests/compatibility/version_1

Run it once for each new format version. A released version's folder stands for users' files: never remake it.
"""

import contextlib
import hashlib
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
from volnet.cli.main import volnet as group

import volnet
from volnet.synthetic import generate_tissue

SPEC = """\
volnet: 1
network:
  nodes:
    input: {channels: 1}
    hidden: {channels: 3, norm: batch, activation: relu}
    pooled: {}
    output: {activation: sigmoid}
  edges:
    conv1: {type: conv, from: input, to: hidden, size: [1, 3, 3], flip: true}
    pool1: {type: max_filter, from: hidden, to: pooled, size: [1, 2, 2], dilate_after: [1, 2, 2]}
    conv2: {type: conv, from: pooled, to: output, size: [3, 2, 2]}
data:
  train: [{raw: raw.npy, labels: labels.npy}]
  holdout: 0.3
target:
  type: affinities
  offsets: [[-1, 0, 0], [0, -1, 0], [0, 0, -1], [0, 0, -3]]
train: {steps: 6, patch: [4, 8, 8], schedule: {warmup: 2}, optimizer: {rate: 0.03}}
"""
PLAIN = {"engine": "direct", "threads": 1}


def run(command):
    group(command.split(), standalone_mode=False)


def stop_after(unit, count):
    """A progress callback that presses Ctrl-C."""

    def progress(update):
        if update.unit == unit and count <= update.done < update.total:
            signal.raise_signal(signal.SIGINT)

    return progress


def write_files():
    raw, labels = generate_tissue((8, 14, 20), 0)
    volnet.write_volume("raw.npy", raw, voxel_size=(20, 10, 10))
    np.save("labels.npy", labels.astype(np.uint8))
    Path("spec.yaml").write_text(SPEC)

    volnet.train("spec.yaml", out="model", **PLAIN)
    volnet.infer("model", "raw.npy", "affinities.h5", **PLAIN)
    saving = "--save-fragments fragments.npy --save-graph graph.csv"
    run(f"segment affinities.h5 segments.npy --threshold 0.97 {saving}")

    share = "--block 4,14,20 --stage fragments --shard 0/2"
    run(f"segment affinities.h5 half_segmented.zarr --threshold 0.97 {share}")
    with contextlib.suppress(KeyboardInterrupt):
        volnet.train("spec.yaml", out="half_trained", progress=stop_after("steps", 3), **PLAIN)
    with contextlib.suppress(KeyboardInterrupt):
        halfway = stop_after("blocks", 2)
        volnet.infer("model", "raw.npy", "half_predicted.h5", block=(2, 14, 20), progress=halfway, **PLAIN)


def rename_data_folder(model, old, new):
    """A model's spec names its training data by absolute paths, and its manifest holds the spec's hash."""
    spec, manifest = model / "spec.yaml", model / "model.json"
    before = spec.read_bytes()
    spec.write_bytes(after := before.replace(old.encode(), new.encode()))
    manifest.write_text(
        manifest.read_text().replace(*(hashlib.sha256(each).hexdigest() for each in (before, after)))
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as made:
        with contextlib.chdir(made):
            write_files()
            for model in ("model", "half_trained"):
                rename_data_folder(Path(model), str(Path.cwd()), "/elsewhere")
        for folder in sorted(Path(made).rglob("*/"), reverse=True):
            with contextlib.suppress(OSError):  # git keeps no empty folder, so the tests must not see one
                folder.rmdir()
        shutil.copytree(made, sys.argv[1], ignore=shutil.ignore_patterns("*.html", "*.png", ".lock"))
