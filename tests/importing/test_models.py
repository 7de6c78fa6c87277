"""What an imported model predicts, and that it is an ordinary one."""

import os

import numpy as np
import pytest
import torch
from inference_samples import infer, ramp, run, standard
from network.random_nets import named, random_inputs
from onnx_samples import Lambda, perturbed, save_module
from torch import nn

import volnet
from volnet.network.model import Model, read_model, write_model
from volnet.network.module import Network
from volnet.network.runtime import Runtime
from volnet.spec.dump import network_section
from volnet.spec.load import load_spec, shipped_specs
from volnet.spec.normalization import Normalization
from volnet.synthetic import generate_tissue

PATCH = (8, 12, 16)


def small_unet(channels, *last, norm=nn.InstanceNorm3d):
    first = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), norm(4), nn.PReLU(4))
    inner = nn.Sequential(nn.Conv3d(4, 4, 3, 2, 1, groups=2), nn.SiLU(), nn.ConvTranspose3d(4, 4, 3, 2, 1, 1))
    return perturbed(
        nn.Sequential(
            first, Lambda(lambda x, f: torch.cat([x, f(x)], 1), inner), nn.Conv3d(8, channels, 1), *last
        )
    )


def import_module(folder, module, shape=(1, *PATCH), *, free=False, **options):
    volnet.import_onnx(
        save_module(folder / "net.onnx", module, shape, free=free), folder / "model", **options
    )
    return module


def test_a_net_that_sees_its_patch_runs_at_that_patch_whatever_the_memory(tmp_path):
    module = import_module(
        tmp_path, small_unet(2), free=True, patch=PATCH, halo=(2, 3, 4), normalize="volume"
    )
    np.save(tmp_path / "in.npy", image := ramp((7, 17, 21)))
    wide, expected = np.pad(standard(image), ((0, 1), (3, 9), (4, 12)), "symmetric"), np.zeros((2, 8, 18, 24))
    for y, x in np.ndindex(3, 3):
        whole = run(module, wide[:, 6 * y : 6 * y + 12, 8 * x : 8 * x + 16])
        expected[..., 6 * y : 6 * y + 6, 8 * x : 8 * x + 8] = whole[..., 3:-3, 4:-4]
    found = infer(tmp_path, "a.npy", memory="1G", defects="keep")
    np.testing.assert_allclose(found, expected[:, :7, :17, :21], atol=1e-4)
    np.testing.assert_array_equal(infer(tmp_path, "b.npy", memory="20M", block=4, defects="keep"), found)
    np.testing.assert_array_equal(
        infer(tmp_path, "c.npy", region="1:5,7:15,9:", defects="keep"), found[:, 1:5, 7:15, 9:]
    )


def test_a_volume_of_the_patch_s_size_is_run_as_it_is(tmp_path):
    module = import_module(tmp_path, small_unet(2))
    np.save(tmp_path / "in.npy", image := standard(ramp(PATCH)))
    np.testing.assert_allclose(infer(tmp_path, "a.npy", defects="keep"), run(module, image), atol=1e-4)
    flips = [[axis for axis in range(3) if each[axis]] for each in np.ndindex(2, 2, 2)]
    turned = [np.flip(run(module, np.flip(image, axes)), [axis + 1 for axis in axes]) for axes in flips]
    found = infer(tmp_path, "b.npy", defects="keep", tta=True, voxel_size=(40, 10, 4))
    np.testing.assert_allclose(found, np.mean(turned, 0), atol=1e-4)


def test_a_net_without_such_a_norm_is_exact_in_any_blocks(tmp_path):
    module = import_module(tmp_path, small_unet(2, norm=nn.BatchNorm3d), normalize="none")
    np.save(tmp_path / "in.npy", image := standard(ramp((7, 10, 13))))
    expected = run(module, np.pad(image, ((8, 9), (8, 8), (8, 9)), "symmetric"))[:, 8:15, 8:18, 8:21]
    for block in (4, 64):
        np.testing.assert_allclose(infer(tmp_path, f"{block}.npy", block=block), expected, atol=1e-4)


def test_nothing_is_guessed_and_the_advice_works(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_module("net.onnx", small_unet(1, nn.Sigmoid()), (1, *PATCH), free=True)
    np.save("in.npy", generate_tissue(PATCH, 0)[0])
    assert "--patch" in cli("import-onnx", "net.onnx", "--out", "bare").stderr
    quick = "--engine", "direct"
    assert "--normalize" in cli("infer", "bare", "in.npy", "p.h5", code=2).stderr
    assert "--normalize" in cli("predict", "bare", "in.npy", "l.h5", "--layout", "boundary", code=2).stderr
    assert "--target" in cli("predict", "bare", "in.npy", "l.h5", "--normalize", "none", code=2).stderr
    cli("infer", "bare", "in.npy", "p.h5", "--normalize", "none", *quick)
    assert "--layout" in cli("segment", "p.h5", "l.h5", code=2).stderr
    cli("segment", "p.h5", "l.h5", "--layout", "boundary")
    stated = "import-onnx", "net.onnx", "--out", "model", "--normalize", "volume", "--target", "boundary"
    assert "--patch" in cli(*stated, code=2).stderr
    cli(*stated, "--patch", "8,12,16")
    cli("predict", "model", "in.npy", "labels.h5", *quick)
    assert volnet.read_volume("labels.h5").shape == PATCH


@pytest.mark.parametrize(
    ("channels", "options", "expected", "stamp"),
    [
        (
            3,
            {"target": "affinities", "layout": "elf"},
            lambda p: 1 - p,
            {"offsets": [[-1, 0, 0], [0, -1, 0], [0, 0, -1]]},
        ),
        (
            3,
            {"target": "affinities", "layout": "znn"},
            lambda p: p,
            {"offsets": [[0, 0, -1], [0, -1, 0], [-1, 0, 0]]},
        ),
        (
            2,
            {"target": "foreground,affinities", "layout": "volnet", "offsets": "0,0,2"},
            lambda p: p[:1] * p[1:],
            {"offsets": [[0, 0, 2]]},
        ),
        (2, {"target": "foreground,boundary"}, lambda p: [p[0], 1 - p[1]], {"layout": "objects"}),
        (3, {"target": "other,boundary,other"}, lambda p: p[1:2], {"layout": "boundary"}),
        (
            2,
            {"target": "background,foreground", "activation": "softmax"},
            lambda p: p[1:],
            {"layout": "interior", "method": "components", "threshold": 0.5},
        ),
        (
            3,
            {"target": "background,interior,boundary", "activation": "softmax"},
            lambda p: [1 - p[0], p[1]],
            {"layout": "objects"},
        ),
        (3, {"target": "classes", "activation": "softmax"}, lambda p: p, {"layout": "classes"}),
    ],
)
def test_channels_become_volnet_s_own(tmp_path, channels, options, expected, stamp):
    options = {"activation": "sigmoid", "normalize": "volume"} | options
    module, model = import_module(tmp_path, small_unet(channels), **options), read_model(tmp_path / "model")
    logits = torch.from_numpy(run(module, image := standard(ramp(PATCH))))
    theirs = logits.softmax(0) if options["activation"] == "softmax" else logits.sigmoid()
    ours = run(model.network(Runtime("direct", "cpu")), image)
    np.testing.assert_allclose(ours, expected(theirs.numpy()), atol=1e-5)
    assert list(model.outputs.values()) == [stamp] and model.target(model.spec.graph.outputs[0])


def between(image, *ends, axis=(1, 2, 3)):
    low, high = np.percentile(image, ends, axis, keepdims=True)
    return (image - low) / (high - low)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize(
    ("flat", "options", "expected"),
    [
        (
            False,
            {"normalize": "fixed", "subtract": "9,20", "divide": 4, "clip": "-1,30"},
            lambda v: ((v - [[[[9]]], [[[20]]]]) / 4).clip(-1, 30),
        ),
        (
            False,
            {"normalize": "percentile", "percentiles": "1,99.8", "subtract": 0.5},
            lambda v: between(v, 1, 99.8) - 0.5,
        ),
        (
            True,
            {"normalize": "percentile", "percentiles": "0,90", "clip": "0,1"},
            lambda v: between(v, 0, 90, axis=(2, 3)).clip(0, 1),
        ),
    ],
)
def test_scalings(tmp_path, flat, options, expected, dtype):
    import_module(tmp_path, nn.Identity(), (2, *PATCH[flat:]), **options)
    image = np.stack([ramp((5, 9, 11), seed) // (1 + seed) for seed in (0, 1)])
    image = (
        image
        if dtype == "uint8"
        else (image - 70 + np.random.default_rng(0).random(image.shape)).astype(dtype)
    )
    np.save(tmp_path / "in.npy", image)
    found = infer(tmp_path, "out.npy", axes="czyx", defects="keep", block=4)
    np.testing.assert_allclose(found, expected(image.astype(float)), atol=1e-5)


def test_steps_of_a_scaling_fold_into_its_keys():
    folded = Normalization(method="none").then([2, 4], 1).clipped(0, 9).then(0.5, -1).clipped(0, 8)
    assert folded == Normalization(method="fixed", mean=(0.5, 0.25), std=(1, 0.5), clip=(0, 3.5))
    with pytest.raises(ValueError, match="after clipping"):
        folded.then([1, 2], 0)


def test_fine_tuning_starts_from_the_imported_weights_and_keeps_the_patch(tmp_path):
    import_module(tmp_path, small_unet(3, nn.Sigmoid()))
    for name, array in zip(("raw.npy", "labels.npy"), generate_tissue((24, 24, 32), 0), strict=True):
        np.save(tmp_path / name, array)
    data = {"raw": tmp_path / "raw.npy", "labels": tmp_path / "labels.npy"}
    volnet.train(tmp_path / "model", steps=2, out=tmp_path / "tuned", engine="winograd", **data)
    before, after = read_model(tmp_path / "model"), read_model(tmp_path / "tuned")
    moved = [
        (after.weights[key] - value).abs().max() for key, value in before.weights.items() if value.ndim == 5
    ]
    assert 0 < min(moved) <= max(moved) < 0.01
    assert network_section(after.spec.graph) == network_section(before.spec.graph)
    volnet.predict(tmp_path / "tuned", data["raw"], tmp_path / "out.h5", engine="direct")


# An export takes seconds, so only these two run by default. They have all that the others have.
@pytest.mark.parametrize(
    "name", shipped_specs() if os.environ.get("VOLNET_ALL_SPECS") else ["rsunet", "vd2d3d"]
)
def test_a_shipped_spec_survives_export_and_import(tmp_path, name):
    spec = load_spec(name)
    network, graph = perturbed(Network(spec.graph)), spec.graph
    stamps = {node: spec.target.of(node).stamp(graph.nodes[node].channels) for node in graph.outputs}
    write_model(
        tmp_path / "before", before := Model(spec, network.state_dict(), outputs=stamps, voxel_size=(8, 4, 4))
    )
    volnet.export(tmp_path / "before", tmp_path / "net.onnx")
    volnet.import_onnx(tmp_path / "net.onnx", tmp_path / "after")
    after, inputs = read_model(tmp_path / "after"), random_inputs(graph, (2, 9, 12))
    with torch.no_grad():
        ours, theirs = (
            named(graph, net(inputs)) for net in (after.network(Runtime("direct", "cpu")), network)
        )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
    assert (after.normalization, after.outputs, after.voxel_size) == (before.normalization, stamps, (8, 4, 4))
    assert after.spec.graph.patches.input_sizes(graph.patches.smallest) == graph.patches.input_sizes(
        graph.patches.smallest
    )


def test_a_live_module_of_monai_s(tmp_path):
    from monai.networks.nets import SegResNet

    module = perturbed(SegResNet(3, 8, blocks_down=(1, 1), blocks_up=(1,), dropout_prob=0.5)).train()
    x = torch.randn(1, 1, *PATCH, generator=torch.Generator().manual_seed(0))
    ours = volnet.from_torch(module, x, tmp_path / "model", normalize="volume")
    assert module.training and read_model(tmp_path / "model").spec.graph.patch == PATCH
    with torch.no_grad():
        torch.testing.assert_close(ours(x), module.eval()(x), rtol=1e-4, atol=1e-4)
    with pytest.raises(volnet.InputError, match="cannot run or export this SegResNet"):
        volnet.from_torch(module, x[0, 0])
    with pytest.raises(volnet.InputError, match="not a module"):
        volnet.from_torch(module.state_dict(), x)
