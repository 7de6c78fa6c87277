"""What `volnet infer` does with images that are not clean, for models with repairs and without."""

import dataclasses
import json
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from inference_samples import NEAREST, chain, conv, save_model, tissue

import volnet
from volnet.inference.images import gate
from volnet.inference.images.contrast import polarity
from volnet.inference.images.scaling import repaired_scaling
from volnet.network.manifest import Images
from volnet.network.model import read_model, write_model
from volnet.spec.load import parse_spec
from volnet.spec.normalization import Normalization
from volnet.volumes import ArrayVolume

IMAGE = tissue((12, 56, 72))
Z, Y, X = np.ogrid[:12, :56, :72]
NETWORK = chain(conv(3), conv(1))
VOLUME = ArrayVolume(tissue((12, 56, 72), seed=1))
REPAIRED = {"input": Images(polarities=[polarity(VOLUME, repaired_scaling(VOLUME, Normalization()))])}
SPOILT = {
    "hot or dead": np.where((Z == 3) & (Y == 9) & (X % 30 == 7), 65535, IMAGE.astype(np.uint16)),
    "blank margins": np.where(X < 10, 0, IMAGE),
    "margins": np.where(X < 10, np.random.default_rng(0).poisson(3, IMAGE.shape), IMAGE),
    "blank or saturated sections": np.where(Z == 5, 255, IMAGE),
    "brightness": IMAGE * (1 - Z / 17),
}


@pytest.fixture
def infer(tmp_path, monkeypatch, cli):
    """The prediction for an array, or the refusal. The models `old` and `new` have the same weights."""
    monkeypatch.chdir(tmp_path)
    save_model("old", NETWORK, offsets=NEAREST)
    save_model("new", NETWORK, offsets=NEAREST, images=REPAIRED)

    def run(model, image, *options, code=0):
        np.save("in.npy", image)
        done = cli("infer", model, "in.npy", "out.h5", "--overwrite", "--engine=direct", *options, code=code)
        return done.stderr.partition("Error:")[2] if code else volnet.read_volume("out.h5")

    return run


def name_training_image(model):
    data = {"train": {"raw": str(Path("trained_on.npy").resolve()), "labels": "x"}}
    spec = parse_spec(json.dumps({"network": NETWORK, "data": data}))
    write_model(model, dataclasses.replace(read_model(model), spec=spec))


def advice(message):
    return [each.split() for each in re.findall(r"--\w+ \w+", message)]


@pytest.mark.parametrize("cause", SPOILT)
def test_an_old_model_is_refused_a_spoilt_image_and_both_ways_on_work(infer, cause):
    image = SPOILT[cause]
    message = infer("old", image, code=2)
    assert cause in message
    assert not list(Path().glob("out.h5*"))
    repaired, kept = (infer("old", image, *option) for option in advice(message))
    np.testing.assert_array_equal(repaired, infer("new", image))
    standard = (image - image.mean()) / image.std()
    np.testing.assert_allclose(kept, infer("old", standard, "--normalize=none"), atol=1e-4)
    clean = infer("old", IMAGE)
    assert np.abs(repaired - clean)[..., 12:].mean() < np.abs(kept - clean)[..., 12:].mean() / 2


def test_an_old_model_is_refused_flicker_unless_it_is_for_serial_sections(infer):
    image = IMAGE + 35.0 * (Z == 5)
    save_model("cubic", NETWORK, offsets=NEAREST, voxel_size=(8, 8, 8))
    save_model("serial", NETWORK, offsets=NEAREST, voxel_size=(40, 4, 4))
    assert "brightness" in infer("cubic", image, code=2)
    np.testing.assert_array_equal(infer("serial", image), infer("cubic", image, "--defects=keep"))


def test_a_large_image_is_judged_by_a_sample(infer, monkeypatch):
    monkeypatch.setattr(gate, "_SAMPLE_SIDE", 48)
    monkeypatch.setattr(gate, "_SAMPLE_VOXELS", 8 * 48 * 48)
    assert "margins" in infer("old", np.where(Y > 50, 0, IMAGE), code=2)
    np.testing.assert_allclose(infer("old", IMAGE), infer("new", IMAGE), atol=1e-5)


def test_an_old_model_takes_a_margin_that_is_masked(infer):
    np.save("mask.npy", np.broadcast_to(X >= 10, IMAGE.shape))
    found = infer("old", SPOILT["blank margins"], "--mask=mask.npy")
    assert not found[..., :10].any() and found[:, 1:, 1:, 11:].all()


@pytest.mark.parametrize(
    "name", ["snemi3d.h5:/train", "isbi2012.h5:", "nuclei.h5:/embryo_8", "nuclei.h5:/plant_a"]
)
def test_an_old_model_takes_real_images(infer, shared, name):
    path, _, group = name.partition(":")
    with h5py.File(shared / "data" / path) as file:
        assert infer("old", file[f"{group}/raw"][:, :128, :128], "--region=0:2,0:2,0:2")[:, 1, 1, 1].all()


@pytest.mark.parametrize("model", ["new", "old"])
def test_inverted_contrast_is_refused_and_both_ways_on_work(infer, model):
    np.save("trained_on.npy", VOLUME.array)
    name_training_image("old")
    message = infer(model, 255 - IMAGE, code=2)
    assert "inverted contrast" in message
    inverted, same = (infer(model, 255 - IMAGE, *option) for option in advice(message))
    np.testing.assert_allclose(inverted, infer(model, IMAGE), atol=1e-5)
    np.testing.assert_allclose(same, infer(model, IMAGE, "--contrast=inverted"), atol=1e-5)


@pytest.mark.parametrize("model", ["new", "old"])
@pytest.mark.parametrize("inverted", [Z == 5, Z >= 5], ids=["one", "half"])
def test_inverted_sections_are_refused_unless_the_user_insists(infer, model, inverted):
    image = np.where(inverted, 300 - IMAGE.astype(int), IMAGE)
    message = infer(model, image, "--defects=keep", code=2)
    assert "at z = 5" in message
    insisted = infer(model, image, "--defects=keep", *advice(message)[0])
    standard = (image - image.mean()) / image.std()
    np.testing.assert_allclose(insisted, infer(model, standard, "--normalize=none"), atol=1e-4)


def test_objects_that_dim_with_depth_are_left_so_for_a_model_that_was_trained_on_such(infer):
    even = np.random.default_rng(0).poisson(200 + 800 * (np.hypot(Y - 20, X - 30) + abs(Z - 6) < 8))
    np.save("trained_on.npy", image := even * (1 - Z / 16))
    assert repaired_scaling(ArrayVolume(image), Normalization()).fades
    assert "brightness" in infer("old", image, code=2)
    kept = infer("old", image, "--defects=keep")
    levelled, clean = (infer("new", each, "--contrast=same") for each in (image, even))
    assert np.abs(levelled - clean).mean() < np.abs(kept - clean).mean() / 2
    save_model("fading", NETWORK, offsets=NEAREST, images={"input": Images(fades=True)})
    assert np.abs(infer("fading", image) - kept).mean() < 0.005
    name_training_image("old")
    np.testing.assert_array_equal(infer("old", image), kept)


def test_blocks_and_regions_change_nothing(infer):
    image = np.where((X < Z + 20) | (Z == 5) | (Y == 30), 0, SPOILT["hot or dead"] * (1 - Z / 17))
    whole = infer("new", image)
    np.testing.assert_allclose(infer("new", image, "--block=5,30,17"), whole, atol=1e-6)
    np.testing.assert_allclose(
        infer("new", image, "--region=5:7,29:,25:40"), whole[:, 5:7, 29:, 25:40], atol=1e-6
    )


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
def test_just_the_edges_that_touch_a_blank_voxel_are_0(infer, dtype):
    certain = chain(conv(3), conv(1), activation={"type": "linear", "args": [0, 0]})
    save_model("certain", certain, offsets=NEAREST, images=REPAIRED)
    shown = np.pad(np.ones(IMAGE.shape, np.uint8), ((0, 3), (0, 0), (20, 6)))
    found = infer("certain", np.pad(IMAGE, ((0, 3), (0, 0), (20, 6))), "--dtype", dtype, "--block=20,60,16")
    np.testing.assert_array_equal(found > 0, volnet.affinities_from_labels(shown) > 0)


def test_blank_voxels_end_as_label_0(infer):
    infer("new", SPOILT["blank margins"])
    volnet.segment("out.h5", "labels.h5")
    np.testing.assert_array_equal(volnet.read_volume("labels.h5") > 0, np.broadcast_to(X >= 10, IMAGE.shape))
    assert not infer("new", np.full_like(IMAGE, 9)).any()


def test_a_boundary_map_is_1_where_nothing_is_predicted(infer):
    save_model("map", chain(conv(3), channels=1), images=REPAIRED, outputs={"output": {"layout": "boundary"}})
    np.save("mask.npy", np.broadcast_to(Y < 20, IMAGE.shape))
    found = infer("map", SPOILT["blank margins"], "--mask=mask.npy", "--block=12,16,72")
    np.testing.assert_array_equal(found == 1, np.broadcast_to((Y >= 20) | (X < 10), IMAGE.shape))


def test_a_2d_net_bridges_no_section(infer):
    save_model("flat", chain(conv([1, 3, 3]), channels=1), images=REPAIRED)
    found = infer("flat", SPOILT["blank or saturated sections"])
    np.testing.assert_array_equal(found == 0, np.broadcast_to(Z == 5, IMAGE.shape))


def test_a_net_with_instance_norm_keeps_to_blocks_of_its_training_patch(infer):
    network = chain(conv(3), conv(1), hidden={"norm": "instance"})
    save_model("normed", network, images=REPAIRED)
    spec = parse_spec(json.dumps({"network": network, "train": {"patch": [8, 32, 32]}}))
    write_model("normed", dataclasses.replace(read_model("normed"), spec=spec))
    whole = infer("normed", IMAGE, "--block=8,32,32")
    for memory in ("8M", "1G"):
        np.testing.assert_array_equal(infer("normed", IMAGE, "--memory", memory), whole)
    np.testing.assert_array_equal(infer("normed", IMAGE, "--region=9:,40:,20:50"), whole[:, 9:, 40:, 20:50])


def test_channels_of_unknown_meaning_are_not_turned_unless_the_user_insists(infer):
    save_model("unknown", NETWORK)
    image = IMAGE[:4, :5, :6]
    assert "--tta-as-images" in infer("unknown", image, "--tta", code=2)
    found, flipped = (infer("unknown", each, "--tta", "--tta-as-images") for each in (image, image[::-1]))
    np.testing.assert_allclose(found, flipped[:, ::-1], atol=1e-5)
