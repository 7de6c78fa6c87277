"""A file that cannot be imported gets one message, and leaves nothing behind."""

import pickle

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx.helper import make_node
from onnx_samples import Lambda, perturbed, save_module, save_operators
from torch import nn

import volnet
from volnet.network.onnx_import import operators
from volnet.network.onnx_import.model import Facts, imported_model
from volnet.network.onnx_import.reading import parse_onnx

SHAPE = (2, 4, 6, 8)


@pytest.fixture
def refused(cli, tmp_path):
    def run(net, *options):
        message = cli("import-onnx", net, "--out", tmp_path / "model", *options, code=2).stderr
        assert message.count("Error: ") == 1 and not (tmp_path / "model").exists()
        return message

    return run


@pytest.fixture
def net(tmp_path):
    layers = nn.Conv3d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.MaxPool3d(2), nn.Upsample(scale_factor=2)
    return save_module(tmp_path / "net.onnx", perturbed(nn.Sequential(*layers, nn.GELU())), SHAPE)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (
            lambda x: x.sin(),
            'the Sin "/1/Sin" (operator 2 of 2) cannot be imported. It is an operator that volnet lacks',
        ),
        (lambda x: x.exp(), 'the Exp "/1/Exp" (operator 2 of 2) cannot be imported. It computes a function'),
        (lambda x: x / x.sum(1, keepdim=True), 'the Div "/1/Div"'),
        (lambda x: x.softmax(2), "an axis other than the channels"),
        (lambda x: x.argmax(1), "ArgMax"),
        (lambda x: x.flip(3), "reorders voxels"),
        (lambda x: x + torch.arange(8.0), "differs from voxel to voxel"),
        (lambda x: F.avg_pool3d(x.reshape(1, 1, 8, 6, 8), 2), "a Reshape has mixed"),
        (lambda x: F.avg_pool3d(x.transpose(1, 4), 2), "with the axes nxzyc"),
        (lambda x: x.flatten(), "is not an image"),
        (lambda x: F.conv3d(x, x), "weights that depend on the input"),
    ],
)
def test_an_operator_is_refused_by_name_and_place(tmp_path, refused, function, words):
    module = nn.Sequential(nn.Conv3d(2, 2, 1), Lambda(function)).eval()
    assert words in refused(save_module(tmp_path / "net.onnx", module, SHAPE))


def test_an_operator_of_another_domain_and_a_vast_constant_are_never_run(tmp_path, refused):
    path = save_operators(
        tmp_path / "net.onnx", [make_node("Relu", ["x"], ["y"], "call", domain="lab")], (1, *SHAPE)
    )
    proto = onnx.load(path)
    proto.opset_import.append(onnx.helper.make_opsetid("lab", 1))
    onnx.save(proto, path)
    assert 'the lab.Relu "call"' in refused(path)
    nodes = [make_node("ConstantOfShape", ["size"], ["vast"]), make_node("Add", ["x", "vast"], ["y"])]
    assert "1e+15 values" in refused(save_operators(path, nodes, (1, *SHAPE), size=[10**5] * 3))


def test_a_wrong_translation_is_caught(net, refused, monkeypatch):
    monkeypatch.setattr(operators, "short", lambda epsilon: 1e-2)
    assert "differs from ONNX Runtime's by" in refused(net)


def test_a_small_difference_is_refused_with_the_tolerance_that_accepts_it(net, refused, monkeypatch, cli):
    monkeypatch.setattr(operators, "short", lambda epsilon: epsilon + 3e-4)
    tolerance = refused(net).partition("give --max-difference ")[2].rstrip(".\n")
    cli("import-onnx", net, "--out", net.with_name("accepted"), "--max-difference", tolerance)


def test_a_checkpoint_is_not_unpickled(tmp_path, refused):
    torch.save(nn.Conv3d(1, 1, 1), tmp_path / "new.pt")
    (tmp_path / "old.pt").write_bytes(pickle.dumps({}, 2))
    assert all("never unpickles" in refused(tmp_path / name) for name in ("new.pt", "old.pt"))
    assert "does not exist" in refused(tmp_path / "absent.onnx")
    assert "is no bioimage.io package" in refused(tmp_path)


def test_a_cut_file(net, refused):
    content = net.read_bytes()
    for size in (0, 1, 20, len(content) // 2, len(content) - 4, len(content) - 1):
        net.write_bytes(content[:size])
        assert "cut short" in refused(net)


def test_a_damaged_file_is_refused_or_agrees(net):
    content, random, outcomes = net.read_bytes(), np.random.default_rng(0), set()
    for _ in range(150):
        damaged = bytearray(content)
        damaged[random.integers(len(content))] = random.integers(256)
        try:
            outcomes.add(bool(imported_model(parse_onnx(bytes(damaged), "net.onnx", bytes), Facts())))
        except volnet.InputError as error:
            outcomes.add(False)
            assert "net.onnx" in str(error) and "\n" not in str(error)
    assert outcomes == {True, False}


def test_weights_that_diverged(tmp_path, refused):
    nodes = [make_node("Conv", ["x", "w"], ["y"])]
    assert "NaN" in refused(
        save_operators(tmp_path / "net.onnx", nodes, (1, 1, 4, 4), w=np.full((1, 1, 1, 1), np.nan))
    )


def test_external_weights_are_read_only_from_beside_the_file(net, tmp_path, refused, cli):
    (folder := tmp_path / "net").mkdir()
    onnx.save(
        onnx.load(net), folder / "net.onnx", save_as_external_data=True, location="w.data", size_threshold=64
    )
    for source in (net, folder / "net.onnx"):  # the same model, so the second finds it done
        told = cli("import-onnx", source, "--out", tmp_path / "good").stderr
    assert "already" in told
    content = (folder / "w.data").read_bytes()
    (folder / "w.data").write_bytes(content[:-1])
    assert "cut short" in refused(folder / "net.onnx")
    (folder / "w.data").unlink()
    assert "copy it along" in refused(folder / "net.onnx")
    (tmp_path / "w.data").write_bytes(content)
    (folder / "w.data").symlink_to(tmp_path / "w.data")
    assert "outside its own folder" in refused(folder / "net.onnx")
    proto = onnx.load(folder / "net.onnx", load_external_data=False)
    for location in ("../w.data", str(tmp_path / "w.data")):
        next(each for each in proto.graph.initializer if each.external_data).external_data[0].value = location
        (folder / "net.onnx").write_bytes(proto.SerializeToString())
        assert "outside its own folder" in refused(folder / "net.onnx")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--target classes --activation softmax", "Give --normalize"),
        ("--target classes --normalize volume", "Give --activation"),
        ("--target boundary --normalize volume --activation sigmoid", "has 4 channels, and --target names 1"),
        ("--target affinities", "--layout"),
        ("--target membranes", "not what a channel can hold"),
        ("--normalize percentile", "--percentiles"),
        ("--normalize fixed --divide 0", "--divide"),
        ("--normalize fixed --subtract 1,2,3", "has 2 channels"),
        ("--subtract 3", "--normalize fixed"),
        ("--patch 8", "takes an input of 4 x 6 x 8"),
        ("--halo 2", "leaves nothing"),
        ("--axes nyxc", "has the shape 1 x 2 x 4 x 6 x 8"),
        ("--node logits", 'has no output "logits"'),
    ],
)
def test_options_that_do_not_fit(net, refused, options, words):
    assert words in refused(net, *options.split())


def test_another_model_is_replaced_only_on_request(net, tmp_path, cli):
    command = "import-onnx", net, "--out", tmp_path / "model"
    cli(*command)
    assert "--overwrite" in cli(*command, "--normalize", "volume", code=2).stderr
    cli(*command, "--normalize", "volume", "--overwrite")
