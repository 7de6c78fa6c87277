"""Volumes as labs keep them, through train, infer, segment and evaluate."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image

import volnet
from volnet import read_volume, write_volume

SPEC = """
network:
  nodes: {input: {channels: 1}, output: {channels: 3, activation: sigmoid}}
  edges: {conv: {type: conv, from: input, to: output, size: 3}}
train: {patch: [2, 4, 4]}
"""
PLAIN = ("--engine", "direct", "--threads", "1")
COMPONENTS = ("--method", "components", "--threshold", "0.5")
HUGE = np.array([2**24, 2**24 + 1, 2**32 + 1, 2**53, 2**53 + 1, 2**64 - 4], "uint64")
IMAGE = np.random.default_rng(0).integers(0, 256, (10, 16, 18), "uint8")


def bars(ids, shape):
    """Labels in slabs along x."""
    return np.broadcast_to(np.repeat(ids, shape[2] // len(ids)), shape)


@pytest.fixture
def train(cli):
    def run(raw, labels, out="model", steps=0, *more, code=0):
        Path("net.yaml").write_text(SPEC)
        return cli(
            "train",
            "net.yaml",
            "--raw",
            raw,
            "--labels",
            labels,
            "--out",
            out,
            "--steps",
            steps,
            *PLAIN,
            *more,
            code=code,
        )

    return run


@pytest.fixture
def model(train):
    write_volume("train.h5:/raw", IMAGE)
    write_volume("train.h5:/labels", bars([1, 2, 3], IMAGE.shape))
    train("train.h5:/raw", "train.h5:/labels")
    return "model"


@pytest.fixture
def scores(cli):
    return lambda *args: json.loads(cli("evaluate", *args, "--json").stdout)


def test_huge_ids_stay_distinct(cli, describe, scores, train):
    labels = bars(HUGE, IMAGE.shape)
    np.save("v.npy", labels)
    for name in ("v.h5", "v.raw", "v.zarr", "v.n5", "v.precomputed", "v.tif", "slices/"):
        cli("convert", "v.npy", name)
        assert describe(name)["range"] == [2**24, 2**64 - 4]
        np.testing.assert_array_equal(read_volume(name), labels)
    assert scores("v.tif", "v.zarr")["voi_merge"] == 0
    write_volume("one.h5", np.ones_like(IMAGE))
    assert scores("one.h5", "v.h5")["voi_merge"] == pytest.approx(np.log2(6))
    assert scores("v.h5", "one.h5")["voi_split"] == pytest.approx(np.log2(6))
    write_volume("affinities.h5", volnet.affinities_from_labels(labels).astype("float32"))
    cli("segment", "affinities.h5", "joined.h5", "--fragments", "v.raw", "--threshold", "0.5")
    np.testing.assert_array_equal(read_volume("joined.h5"), bars(range(1, 7), IMAGE.shape))
    np.save("raw.npy", IMAGE)
    train("raw.npy", "v.h5", "huge", 3)
    train("raw.npy", "joined.h5", "small", 3)
    for name in ("huge", "small"):
        cli("infer", name, "raw.npy", f"{name}.npy", *PLAIN)
    np.testing.assert_array_equal(np.load("huge.npy"), np.load("small.npy"))


def test_cremis_padded_layout(cli, describe, scores, train):
    inside, labels = np.s_[2:8, 3:13, 4:16], bars([7, 8, 9], (6, 10, 12))
    with h5py.File("sample.hdf", "w") as file:
        for name, array in (("volumes/raw", IMAGE), ("volumes/labels/neuron_ids", labels.astype("uint64"))):
            file.create_dataset(name, data=array, compression="gzip").attrs["resolution"] = [40.0, 4.0, 4.0]
        file["volumes/labels/neuron_ids"].attrs["offset"] = [80.0, 12.0, 16.0]
    raw, truth = "sample.hdf:/volumes/raw", "sample.hdf:/volumes/labels/neuron_ids"
    train(raw, truth, "model", 2)
    cli("infer", "model", raw, "whole.zarr", *PLAIN)
    for _ in range(2):
        said = cli(
            "infer", "model", raw, "sample.hdf:/volumes/affinities", "--region-of", truth, *PLAIN
        ).stderr
    assert "already finished" in said
    part = read_volume("sample.hdf:/volumes/affinities")
    np.testing.assert_allclose(
        part[:, 1:, 1:, 1:], read_volume("whole.zarr")[:, *inside][:, 1:, 1:, 1:], atol=1e-6
    )
    cli("segment", "sample.hdf:/volumes/affinities", "a.n5/labels", *COMPONENTS)
    cli("segment", "whole.zarr", "b.tif", "--region-of", truth, *COMPONENTS)
    for name in ("sample.hdf:/volumes/affinities", "a.n5/labels", "b.tif"):
        found = describe(name)
        assert (found["shape"][-3:], found["voxel_size"], found["offset"]) == (
            [6, 10, 12],
            [40, 4, 4],
            [80, 12, 16],
        )
    # Right inside the labelled box and wrong all around it, so any misplacement costs something.
    padded = np.ones(IMAGE.shape, "uint32")
    padded[inside] = labels
    write_volume("padded.h5", padded, voxel_size=(40, 4, 4))
    for region in ([], ["--region", "3:6,:,:"], ["--region-of", "b.tif"]):
        assert scores("padded.h5", truth, *region)["voi"] == 0
    write_volume("shifted.h5", padded, voxel_size=(40, 4, 4), offset=(0, 0, 4))
    assert scores("shifted.h5", truth)["voi"] > 0.5


def test_one_image_however_it_was_saved(cli, model):
    cli("infer", model, "train.h5:/raw", "expected.npy", *PLAIN)
    tifffile.imwrite("wide.TIF", IMAGE.astype("uint16") * 257, byteorder=">")
    tifffile.imwrite("rgb.tif", np.stack([IMAGE] * 3, -1), photometric="rgb")
    np.save("narrow.npy", IMAGE.astype("uint16"))
    np.save("signed.npy", (IMAGE.astype("int16") - 128).astype("int8")[..., np.newaxis])
    np.save("float.npy", IMAGE / 255)
    write_volume("slices/*.png", IMAGE)
    for index, name in enumerate(("wide.TIF", "rgb.tif", "narrow.npy", "signed.npy", "float.npy", "slices")):
        cli("infer", model, name, f"{index}.npy", *PLAIN)
        np.testing.assert_allclose(np.load(f"{index}.npy"), np.load("expected.npy"), atol=1e-5)
    Image.fromarray(IMAGE[0]).save("one.png")
    cli("infer", model, "one.png", "one.h5", *PLAIN)
    assert read_volume("one.h5").shape == (3, 1, 16, 18)


def test_labels_however_they_were_saved(scores, train):
    labels = bars([1, 2, 3], IMAGE.shape)
    np.save("ids.npy", labels)
    np.save("floats.npy", labels.astype("float32"))
    tifffile.imwrite("colours.tif", (np.eye(4, dtype="uint8") * 255)[labels][..., 1:], photometric="rgb")
    np.save("raw.npy", IMAGE)
    for name in ("floats.npy", "colours.tif"):
        assert scores(name, "ids.npy")["voi"] == scores("ids.npy", name)["voi"] == 0
        train("raw.npy", name, f"model of {name}", 1)
    np.save("bits.npy", labels > 1)
    assert scores("ids.npy", "bits.npy")["voi_split"] == pytest.approx(1)


def test_labels_of_another_shape(refused, train):
    np.save("raw.npy", IMAGE)
    np.save("turned.npy", bars([1, 2, 3], IMAGE.shape).T)
    assert "transposed" in train("raw.npy", "turned.npy", code=2).stderr
    assert "transposed" in refused("evaluate", "raw.npy", "turned.npy")


def test_axes_and_voxel_size_follow_the_data(cli, describe, model):
    np.save("xyz.npy", IMAGE.T)
    cli(
        "infer",
        model,
        "xyz.npy",
        "affinities.raw",
        "--axes",
        "xyz",
        "--voxel-size",
        "30,6,6",
        "--region",
        "1:,2:,3:",
        *PLAIN,
    )
    cli("segment", "affinities.raw", "labels.precomputed", *COMPONENTS)
    found = describe("labels.precomputed")
    assert (found["shape"], found["voxel_size"], found["offset"]) == ([9, 14, 15], [30, 6, 6], [30, 12, 18])


@pytest.mark.parametrize("folder", ["my data", "12:30", "lr=0.1", "données 細胞"])
def test_awkward_paths(cli, scores, train, folder):
    raw, labels = f"{folder}/{folder}.zarr/{folder}", f"{folder}/{folder}.h5:/{folder}"
    write_volume(f"{folder}/slices {folder}/", IMAGE)
    write_volume(labels, bars([1, 2, 3], IMAGE.shape))
    cli("convert", f"{folder}/slices {folder}", raw)
    train(raw, labels, f"{folder}/model {folder}", 1)
    cli("infer", f"{folder}/model {folder}", raw, f"{folder}/{folder}.h5:/affinities", *PLAIN)
    cli("segment", f"{folder}/{folder}.h5:/affinities", f"{folder}/{folder}.tif", *COMPONENTS)
    assert scores(f"{folder}/{folder}.tif", labels)["voi"] >= 0
