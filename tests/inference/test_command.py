"""The options of `volnet infer`, and what it refuses."""

import dataclasses
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from inference_samples import NEAREST, chain, conv, in_one_pass, ramp, run, save_model, standard
from PIL import Image

import volnet
from volnet.inference.predict import Predictor
from volnet.network.model import read_model, write_model
from volnet.volumes import open_volume

IMAGE = ramp((6, 10, 12))
NETWORK = chain(conv(3), conv(1))
TWO_OF_EACH = {
    "nodes": {
        "image": {"channels": 1},
        "prior": {"channels": 1},
        "fine": {"channels": 2},
        "coarse": {"channels": 1},
    },
    "edges": {
        "a": {"from": "image", "to": "fine", **conv(3)},
        "b": {"from": "prior", "to": "fine", **conv(1)},
        "c": {"from": "image", "to": "coarse", **conv([3, 4, 4], stride=[1, 2, 2])},
    },
}


@pytest.fixture
def infer(tmp_path, monkeypatch, cli):
    """The command, in a folder with `model` for affinities and `in.h5`."""
    monkeypatch.chdir(tmp_path)
    save_model("model", NETWORK, offsets=NEAREST, voxel_size=(40, 4, 4))
    volnet.write_volume("in.h5", IMAGE, voxel_size=(40, 4, 4), offset=(400, 40, 4))
    return lambda line, code=0: cli("infer", *line.split(), "--engine", "direct", code=code).stderr


def info(name):
    with open_volume(name) as volume:
        return volume.info


def test_affinities_state_what_they_are_and_where_and_no_edge_leaves_the_volume(infer):
    infer("model in.h5 new/folder/out.h5 --block 4")
    stated = info("new/folder/out.h5")
    assert (stated.voxel_size, stated.offset, stated.dtype) == ((40, 4, 4), (400, 40, 4), np.float32)
    assert stated.attrs == {"offsets": NEAREST, "threshold": 0.4}
    leaves = np.indices(IMAGE.shape) == 0
    np.testing.assert_array_equal(volnet.read_volume("new/folder/out.h5") == 0, leaves)


def test_long_edges_in_either_direction_are_zeroed_where_they_leave(infer):
    offsets = [[-7, 0, 0], [0, 3, -2], [1, 0, 11]]
    save_model("long", NETWORK, offsets=offsets)
    infer("long in.h5 out.h5 --block 4")
    inside = volnet.affinities_from_labels(np.ones(IMAGE.shape, int), offsets=offsets)
    np.testing.assert_array_equal(volnet.read_volume("out.h5") > 0, inside)


def test_a_raw_tensor_has_znns_channel_order(infer):
    infer("model in.h5 out.h5")
    infer("model in.h5 out.raw --dtype float64")
    assert np.fromfile("out.raw.size", "<u4").tolist() == [12, 10, 6, 3]
    np.testing.assert_array_equal(np.fromfile("out.raw", "<f8"), volnet.read_volume("out.h5")[::-1].ravel())
    assert info("out.raw").attrs["offsets"] == NEAREST[::-1]


def test_narrow_types_are_rounded_and_never_wrapped(infer):
    for dtype in ("float32", "float16", "uint8"):
        infer(f"model in.h5 {dtype}.npy --dtype {dtype}")
    np.testing.assert_array_equal(np.load("float16.npy"), np.load("float32.npy").astype(np.float16))
    np.testing.assert_array_equal(np.load("uint8.npy"), np.rint(np.load("float32.npy") * 255))
    save_model("signed", chain(conv(3), activation="tanh"))
    assert "uint8 holds predictions from 0 to 1" in infer("signed in.h5 out.h5 --dtype uint8", 2)
    assert not list(Path().glob("out*"))


def test_without_normalisation_the_net_gets_the_values_as_they_are(infer):
    net = save_model("plain", chain(conv(1), activation="linear"))
    infer("plain in.h5 out.npy --normalize none")
    np.testing.assert_allclose(np.load("out.npy"), run(net, IMAGE.astype(np.float32)), rtol=1e-5)


def test_an_output_that_overflows_is_an_error(infer):
    np.save("huge.npy", np.full((2, 3, 4), 3e38, np.float32))
    save_model("plain", chain(conv(3), activation={"type": "linear", "args": [1e6, 0]}), normalize="none")
    assert "is not finite at z,y,x = 0,0,0" in infer("plain huge.npy out.h5", 1)


def test_a_2d_image_goes_through_a_2d_net_whatever_its_thickness(infer):
    net = save_model("flat", chain(conv([1, 3, 3]), channels=1), voxel_size=(50, 4, 4))
    Image.fromarray(IMAGE[0]).convert("RGB").save("section.PNG")
    infer("flat section.PNG out.npy --voxel-size 4")
    expected = run(net, np.pad(standard(IMAGE[:1]), [(0, 0), (1, 1), (1, 1)], "symmetric"))
    np.testing.assert_allclose(np.load("out.npy"), expected[0], atol=1e-5)


def test_another_voxel_size_is_refused_unless_the_user_insists(infer):
    message = infer("model in.h5 out.h5 --voxel-size 40,8,8", 2)
    assert "40 x 8 x 8 nm, but the model was trained on 40 x 4 x 4 nm" in message
    infer("model in.h5 out.h5 --voxel-size 40,8,8 --ignore-voxel-size")
    infer("model in.h5 near.h5 --voxel-size 45,3.6,3.6")
    assert info("out.h5").voxel_size == (40, 8, 8)


def test_region_of_finds_labels_placed_as_in_cremi(infer):
    with h5py.File("cremi.h5", "w") as file:
        file["volumes/raw"], file["volumes/labels"] = IMAGE, np.ones((3, 4, 5), np.uint64)
        file["volumes/raw"].attrs["resolution"] = file["volumes/labels"].attrs["resolution"] = (40, 4, 4)
        file["volumes/labels"].attrs["offset"] = (80, 12, 16)
    infer("model in.h5 whole.h5")
    infer("model cremi.h5:/volumes/raw cremi.h5:/volumes/affinities --region-of cremi.h5:/volumes/labels")
    assert info("cremi.h5:/volumes/affinities").offset == (80, 12, 16)
    expected = volnet.read_volume("whole.h5", region="2:5,3:7,4:9")
    np.testing.assert_allclose(volnet.read_volume("cremi.h5:/volumes/affinities"), expected, atol=1e-6)


def test_a_coarse_mask_zeroes_all_that_leaves_it_and_its_empty_blocks_are_skipped(infer, monkeypatch):
    coarse = np.zeros((3, 5, 6), np.uint8)
    coarse[0, :2, :2] = coarse[2, 4, 5] = 255
    volnet.write_volume("mask.h5", coarse, voxel_size=(80, 8, 8), offset=(400, 40, 4))
    mask = np.kron(coarse, np.ones((2, 2, 2))) > 0
    computed, compute = [], Predictor.compute
    monkeypatch.setattr(Predictor, "compute", lambda *args: computed.append(args[1]) or compute(*args))
    infer("model in.h5 out.npy --mask mask.h5 --block 2,4,4")
    assert len(computed) == 2
    scaled = ((IMAGE - IMAGE[mask].mean()) / IMAGE[mask].std()).astype(np.float32)
    expected = run(volnet.load_model("model", engine="direct"), np.pad(scaled, 1, "symmetric"))
    inside = volnet.affinities_from_labels(mask.astype(int))
    np.testing.assert_allclose(np.load("out.npy"), expected * inside, atol=1e-5)

    assert "1 block of 2 x 4 x 4" in infer("model in.h5 top.npy --mask mask.h5 --region 0:4,:,:")
    np.testing.assert_allclose(np.load("top.npy"), np.load("out.npy")[:, :4], atol=1e-5)
    assert "0 throughout the region" in infer("model in.h5 none.npy --mask mask.h5 --region 2:4,:,:")
    assert not np.load("none.npy").any()


def test_several_inputs_and_outputs_go_by_name_with_channels_picked(infer):
    net = save_model("second", TWO_OF_EACH)
    infer("model in.h5 first.h5")
    inputs = "second --input prior=first.h5@c=1 --input image=in.h5"
    infer(f"{inputs} --output coarse=out.h5:/coarse --output fine=out.h5:/a=b --block 4")
    assert info("out.h5:/a=b").array_shape == (2, 6, 10, 12)
    coarse = info("out.h5:/coarse")
    assert (coarse.array_shape, coarse.voxel_size, coarse.offset) == ((6, 5, 6), (40, 8, 8), (400, 40, 4))
    images = {"image": IMAGE, "prior": volnet.read_volume("first.h5")[1]}
    expected = in_one_pass(net, {node: standard(image)[None] for node, image in images.items()}, 2)
    np.testing.assert_allclose(volnet.read_volume("out.h5:/a=b"), expected["fine"], atol=1e-5)
    infer(f"{inputs} --output coarse=alone.npy")
    np.testing.assert_allclose(np.load("alone.npy"), expected["coarse"][0], atol=1e-5)

    assert "--output fine=VOLUME --output coarse=VOLUME" in infer(f"{inputs} out.npy", 2)
    assert 'Did you mean "fine"?' in infer(f"{inputs} --output fin=o.npy", 2)
    assert "the same name" in infer(f"{inputs} --output fine=o.h5 --output coarse=./o.h5:/main", 2)
    assert "--input prior=VOLUME" in infer("second in.h5 --output fine=o.npy", 2)


def test_a_smaller_second_input_narrows_the_region(infer):
    save_model("second", TWO_OF_EACH)
    infer("model in.h5 first.h5 --edge valid")
    inputs = "second --input prior=first.h5@c=0 --input image=in.h5"
    assert "1:5,1:9,1:11" in infer(f"{inputs} --output fine=out.h5")
    assert info("out.h5").offset == info("first.h5").offset == (440, 44, 8)
    assert "covers only 1:5,1:9,1:11" in infer(f"{inputs} --output fine=o.h5 --region 0:3,:,:", 2)


def test_a_model_may_ask_for_valid_edges(infer):
    write_model("imported", dataclasses.replace(read_model("model"), edge="valid"))
    infer("imported in.h5 valid.h5")
    infer("imported in.h5 mirror.h5 --edge mirror")
    assert (info("valid.h5").shape, info("mirror.h5").shape) == ((4, 8, 10), (6, 10, 12))


def test_a_net_that_sees_its_whole_block_gives_one_result_for_any_memory_and_its_block_counts(infer):
    save_model("normed", chain(conv(3), conv(1), hidden={"norm": "instance"}))
    assert infer("normed in.h5 o.h5 -q") == ""
    assert "smaller --block" in infer("normed in.h5 tight.h5 --memory 100K", 2)
    infer("normed in.h5 tight.h5 --memory 100K --block 2")
    infer("normed in.h5 ample.h5 --memory 1G")
    np.testing.assert_array_equal(volnet.read_volume("ample.h5"), volnet.read_volume("o.h5"))
    assert "--overwrite" in infer("normed in.h5 o.h5 --block 4", 2)
    assert infer("model in.h5 out.h5 -q") == ""


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model in.h5", "give INPUT and OUTPUT"),
        ("model in.h5 out.h5 --input input=in.h5", "give OUTPUT"),
        ("model --input in.h5 out.h5", "is not NODE=VOLUME"),
        ("model --input a=in.h5 --input a=in.h5 out.h5", "given twice"),
        ("nowhere in.h5 out.h5", "nowhere"),
        ("model in.h5 in.h5", "also the input"),
        ("model in.h5 two.npy/out.h5", "cannot be written"),
        ("model two.npy out.h5", 'has 2 channels of 6 x 10 x 12, and the net\'s input "input" takes 1'),
        ("model in.h5 out.h5 --edge valid --region 0:1,:,:", "--edge valid leaves nothing"),
        ("model in.h5 out.h5 --region 0:7,:,:", "reaches outside"),
        ("model in.h5 out.h5 --memory 0.1K", "too little"),
        ("model in.h5 out.h5 --memory 10K --block 100", "Give a smaller --block"),
        ("model in.h5 out.h5 --device cuda:99", "CUDA devices"),
    ],
)
def test_bad_input_gets_a_message_before_any_work_and_leaves_nothing(infer, monkeypatch, line, message):
    np.save("two.npy", np.stack([IMAGE, IMAGE]))
    monkeypatch.delattr(Predictor, "compute")
    before = sorted(Path().iterdir())
    assert message in infer(line, 2)
    assert sorted(Path().iterdir()) == before


def test_the_function_checks_its_options(infer):
    with pytest.raises(volnet.InputError, match='Did you mean "mirror"'):
        volnet.infer("model", "in.h5", "out.h5", edge="mirrored")
    with pytest.raises(volnet.InputError, match="not a size"):
        volnet.infer("model", "in.h5", "out.h5", block=(4, 4))
    volnet.infer("model", "in.h5", "out.h5", dtype=np.uint8, memory="10M", engine="direct")
    assert info("out.h5").dtype == np.uint8


def test_a_full_gpu_is_a_message_and_binds_no_plan(infer, monkeypatch):
    def full(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Predictor, "compute", full)
    assert "GPU ran out of memory" in infer("model in.h5 out.h5", code=1)
    assert not list(Path().glob("out.h5*"))
