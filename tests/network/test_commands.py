"""Whole nets through `train` and `infer`: 2D, several inputs and outputs, and one net feeding another."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from volnet import load_model, read_volume, write_volume

FLAT = """\
network:
  unet: {widths: [2, 4], kernel: [3, 3], pool: [2, 2], convs: 1, norm: none}
target: {offsets: [[0, -1, 0], [0, 0, -1]]}
"""
DENSE = """\
network:
  nodes: {input: {}, hidden: {channels: 3, activation: elu}, wide: {}, output: {activation: sigmoid}}
  edges:
    a: {type: conv, from: input, to: hidden, size: [1, 3, 3]}
    b: {type: max_filter, from: hidden, to: wide, size: [1, 2, 2], dilate_after: [1, 2, 2]}
    c: {type: conv, from: wide, to: output, size: [1, 2, 2]}
"""
FORKED = """\
network:
  nodes:
    input: {}
    hint: {channels: 2}
    hidden: {channels: 4, norm: instance, activation: gelu}
    affinities: {activation: sigmoid}
    membrane: {activation: sigmoid}
  edges:
    a: {type: conv, from: input, to: hidden, size: 3}
    b: {type: conv, from: hint, to: hidden, size: [1, 5, 5]}
    c: {type: conv, from: hidden, to: affinities, size: 1}
    d: {type: conv, from: hidden, to: membrane, size: [1, 3, 3]}
target: {outputs: {membrane: {type: boundary}}}
train: {patch: [2, 8, 8]}
"""
DATA = "--raw", "raw.h5", "--labels", "labels.h5"
QUICK = "--steps", 2, "--engine", "direct", "--set", "data.holdout=0"


@pytest.fixture(autouse=True)
def sample(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    write_volume("raw.h5", generator.integers(0, 255, (4, 20, 24), np.uint8))
    write_volume("labels.h5", generator.integers(1, 9, (4, 5, 6), np.uint8).repeat(4, 1).repeat(4, 2))


@pytest.mark.parametrize(
    ("patch", "nearest"), [("1,1,1", "is 1,2,2"), ("2,2,2", None), ("3,7,5", "are 3,6,4 and 3,8,6")]
)
def test_2d_nets_take_any_patch_or_name_the_nearest(cli, patch, nearest):
    for name, text in (("dense", DENSE), ("flat", FLAT)):
        Path(f"{name}.yaml").write_text(text)
        refused = name == "flat" and nearest
        result = cli(
            "train", f"{name}.yaml", *DATA, *QUICK, "--set", f"train.patch={patch}", code=2 if refused else 0
        )
        assert nearest in result.stderr if refused else Path("runs", name, "weights.safetensors").exists()


def test_a_2d_image(cli):
    Path("flat.yaml").write_text(FLAT)
    for name in ("raw", "labels"):
        Image.fromarray(read_volume(f"{name}.h5")[0]).save(f"{name}.png")
    cli("train", "flat.yaml", "--raw", "raw.png", "--labels", "labels.png", *QUICK)
    cli("infer", "runs/flat", "raw.png", "out.h5", "--engine", "direct")
    assert read_volume("out.h5").shape == (2, 1, 20, 24)


def test_several_inputs_and_outputs_by_name(cli):
    Path("forked.yaml").write_text(FORKED)
    write_volume("three.h5", np.random.default_rng(1).random((3, 4, 20, 24), np.float32))
    inputs = "input=raw.h5", "hint=three.h5@c=1:3"
    cli("train", "forked.yaml", *(f"--raw={each}" for each in inputs), "--labels", "labels.h5", *QUICK)
    outputs = "--output", "membrane=membrane.h5", "--output", "affinities=affinities.h5"
    result = cli(
        "infer", "runs/forked", *(f"--input={each}" for each in inputs), *outputs, "--engine", "direct"
    )
    assert "blocks of 2 x 8 x 8" in result.stderr  # the training patch, because of the instance norm
    assert read_volume("affinities.h5").shape == (3, 4, 20, 24)
    assert read_volume("membrane.h5").shape[-3:] == (4, 20, 24)


def test_a_shell_script_feeds_vd2d_to_vd2d3d(cli, installed):
    quick = ["--labels=labels.h5", "--steps=1", "--set=train.patch=1,4,4", "--set=data.holdout=0"]
    cli("train", "vd2d", "--raw=raw.h5", *quick, "--engine=direct")
    cli("infer", "runs/vd2d", "raw.h5", "seen.h5", "--engine=direct")
    both = ["--raw=input=raw.h5", "--raw=boundary=seen.h5@c=1"]
    cli("train", "vd2d3d", *both, *quick, "--set=train.start_from=runs/vd2d", "--engine=direct")
    script = """
        set -e
        volnet infer runs/vd2d raw.h5 first.h5 --engine direct
        volnet infer runs/vd2d3d --input input=raw.h5 --input boundary=first.h5@c=1 \\
            --output output=second.h5 --engine direct
    """
    path = os.pathsep.join([str(Path(installed).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["sh", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr

    raw = read_volume("raw.h5").astype(np.float32)
    inputs = {
        "input": (raw - raw.mean((1, 2), keepdims=True)) / raw.std((1, 2), keepdims=True),
        "boundary": 2 * read_volume("first.h5")[1] - 1,
    }
    mirrored = {name: np.pad(x, [(2, 2), (42, 42), (42, 42)], "symmetric") for name, x in inputs.items()}
    with torch.no_grad():
        network = load_model("runs/vd2d3d", engine="direct")
        expected = network({name: torch.from_numpy(x)[None, None] for name, x in mirrored.items()})[0]
    np.testing.assert_allclose(read_volume("second.h5"), expected, atol=1e-5)
