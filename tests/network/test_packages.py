"""bioimage.io packages, both ways, with bioimageio.core as the peer."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml
from bioimageio import core
from bioimageio.core.digest_spec import get_test_input_sample
from bioimageio.spec import load_description, settings
from inference_samples import NEAREST, conv, save_model, tissue
from onnx import TensorProto, helper, numpy_helper

import volnet
from volnet.network.model import read_model
from volnet.zoo.example import run_example

UNET = {"unet": {"widths": [3, 4], "padding": "same", "norm": "none", "convs": 1}}
STRIDED = {
    "nodes": {"Raw image": {"channels": 2}, "out": {"channels": 2}},
    "edges": {"e": {"from": "Raw image", "to": "out", **conv([3, 2, 2], stride=[1, 2, 2])}},
}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(settings, "cache_path", tmp_path / "cache")


def assert_passes(name):
    summary = core.test_description(Path(name).resolve())
    assert summary.status == "passed", summary.format()


def test_an_exported_unet_passes_tiles_without_seams_and_comes_back(cli):
    save_model("model", UNET, offsets=NEAREST, voxel_size=(47.5, 4.6, 4.6))
    cli("export", "model", "net.zip", "--author", "Zoë O'Neill", "--license", "CC-BY-4.0")
    assert_passes("net.zip")
    assert (
        "already"
        in cli("export", "model", "net.zip", "--author", "Zoë O'Neill", "--license", "CC-BY-4.0").stderr
    )
    assert "--overwrite" in cli("export", "model", "net.zip", code=2).stderr

    image = tissue((24, 40, 44))
    volnet.write_volume("image.h5", image)
    volnet.infer("model", "image.h5", "ours.h5", engine="direct", defects="keep", dtype="float32")
    described = load_description(Path("net.zip").resolve())
    theirs = core.predict(model=described, inputs=image[None, None].astype("float32"), blocksize_parameter=5)
    (theirs,) = (each.data.to_numpy()[0] for each in theirs.members.values())
    inner = (..., *[slice(10, -10)] * 3)  # the two pad a volume's faces in their own ways
    np.testing.assert_allclose(theirs[inner], volnet.read_volume("ours.h5")[inner], atol=1e-4)

    cli("import-onnx", "net.zip", "--out", "back")
    back = read_model("back")
    assert back.voxel_size == (47.5, 4.6, 4.6) and list(back.outputs.values()) == [
        *read_model("model").outputs.values()
    ]
    volnet.infer("back", "image.h5", "back.h5", engine="direct", defects="keep", dtype="float32")
    np.testing.assert_allclose(volnet.read_volume("back.h5"), volnet.read_volume("ours.h5"), atol=1e-4)


def test_a_net_that_crops_and_subsamples_passes():
    save_model("model", STRIDED, normalize={"range": [0, 255]})
    volnet.export("model", "net.zip")
    assert_passes("net.zip")


def onnx_net(rank, channels):
    """A padded convolution, with its weights in a file of their own."""
    weight = np.random.default_rng(0).normal(size=(2, channels, *[3] * rank)).astype("float32") / 4
    ends = [
        helper.make_tensor_value_info(n, TensorProto.FLOAT, ["n", c, *"zyx"[-rank:]])
        for n, c in (("raw", channels), ("out", 2))
    ]
    node = helper.make_node("Conv", ["raw", "w"], ["out"], pads=[1] * 2 * rank)
    graph = helper.make_graph([node], "net", ends[:1], ends[1:], [numpy_helper.from_array(weight, "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def described_05(letters, channels, preprocessing, postprocessing):
    def axes(count, size):
        space = [{"type": "space", "id": letter, "size": size(letter)} for letter in letters]
        return [
            {"type": "batch"},
            {"type": "channel", "channel_names": [f"c{n}" for n in range(count)]},
            *space,
        ]

    raw = {"id": "raw", "axes": axes(channels, lambda letter: {"min": 2, "step": 1})}
    out = {"id": "out", "axes": axes(2, lambda letter: {"tensor_id": "raw", "axis_id": letter})}
    return {
        "format_version": "0.5.5",
        "inputs": [raw | {"test_tensor": {"source": "in.npy"}, "preprocessing": preprocessing}],
        "outputs": [out | {"test_tensor": {"source": "out.npy"}, "postprocessing": postprocessing}],
    }


def described_04(letters, channels, preprocessing, postprocessing):
    shape = {"min": [1, channels, *[4] * len(letters)], "step": [0, 0, *[1] * len(letters)]}
    follows = {
        "reference_tensor": "raw",
        "scale": [1, 2 / channels, *[1] * len(letters)],
        "offset": [0] * len(shape["min"]),
    }
    tensor = {"axes": f"bc{letters}", "data_type": "float32"}
    return {
        "format_version": "0.4.10",
        "authors": [{"name": "volnet"}],
        "license": "MIT",
        "documentation": "README.md",
        "timestamp": "2026-01-01T00:00:00",
        "inputs": [tensor | {"name": "raw", "shape": shape, "preprocessing": preprocessing}],
        "outputs": [
            tensor
            | {
                "name": "out",
                "shape": follows,
                "halo": [0, 0, *[1] * len(letters)],
                "postprocessing": postprocessing,
            }
        ],
        "test_inputs": ["in.npy"],
        "test_outputs": ["out.npy"],
    }


def write_package(describe, letters, channels, preprocessing, postprocessing=()):
    """The peer computes the test's output. It gives that output."""
    (folder := Path("package")).mkdir()
    shape = (5, 6, 7)[-len(letters) :]
    image = np.random.default_rng(1).integers(0, 200, (1, channels, *shape)).astype("float32")
    np.save(folder / "in.npy", image)
    np.save(folder / "out.npy", np.ones((1, 2, *shape), "float32"))
    onnx.save(onnx_net(len(letters), channels), folder / "net.onnx")
    (folder / "README.md").write_text("# Validation\n")
    common = {"type": "model", "name": "A test net", "description": "A convolution"}
    weights = {"weights": {"onnx": {"source": "net.onnx", "opset_version": 17}}}
    description = common | weights | describe(letters, channels, preprocessing, list(postprocessing))
    (folder / "rdf.yaml").write_text(yaml.safe_dump(description))
    loaded = load_description((folder / "rdf.yaml").resolve())
    assert loaded.validation_summary.status != "failed", loaded.validation_summary.format()
    pipeline = core.create_prediction_pipeline(loaded)
    sample = pipeline.predict_sample_without_blocking(
        get_test_input_sample(loaded), skip_input_padding=True, skip_output_cropping=True
    )
    (result,) = (each.data.to_numpy() for each in sample.members.values())
    np.save(folder / "out.npy", result)
    shutil.make_archive("package", "zip", folder)
    return image, result


def step(name, key="id", **kwargs):
    return {key: name} | ({"kwargs": kwargs} if kwargs else {})


PERCENTILES = step("scale_range", axes=list("zyx"), min_percentile=2, max_percentile=99.5)
PACKAGES = {
    "standardised": (described_05, "zyx", 1, [step("zero_mean_unit_variance")], [step("sigmoid")]),
    "percentiles": (
        described_05,
        "zyx",
        2,
        [PERCENTILES, step("clip", min=0, max=1), step("scale_linear", gain=2, offset=-1)],
        [step("softmax")],
    ),
    "fixed": (
        described_05,
        "xyz",
        2,
        [step("fixed_zero_mean_unit_variance", axis="channel", mean=[90, 110], std=[50, 60])],
    ),
    "flat": (
        described_05,
        "yx",
        1,
        [step("scale_range", axes=list("yx"))],
        [step("sigmoid"), step("binarize", threshold=0.5)],
    ),
    "old": (
        described_04,
        "zyx",
        1,
        [step("zero_mean_unit_variance", "name", mode="per_sample", axes="czyx")],
        [step("sigmoid", "name")],
    ),
    "old and fixed": (
        described_04,
        "yx",
        1,
        [step("zero_mean_unit_variance", "name", mean=100, std=50, axes="cyx")],
    ),
}


@pytest.mark.parametrize("kind", PACKAGES)
def test_a_foreign_package_predicts_what_the_peer_does(kind, cli):
    image, expected = write_package(*PACKAGES[kind])
    assert "reproduced" in cli("import-onnx", "package.zip", "--out", "model").stderr
    letters = PACKAGES[kind][1]
    image, expected = (
        np.einsum(f"c{letters}{'z' * (len(letters) < 3)}->czyx", a[0][..., *[None] * (3 - len(letters))])
        for a in (image, expected)
    )
    (ours,) = run_example(read_model("model"), [image])
    np.testing.assert_allclose(ours > 0.5 if kind == "flat" else ours, expected, atol=1e-4)


def test_a_package_as_people_keep_it(cli):
    write_package(*PACKAGES["standardised"])
    shutil.make_archive("again", "zip", ".", "package")
    text = Path("package/rdf.yaml").read_text().replace("\n", "\r\n")
    Path("package/rdf.yaml").write_bytes(text.encode("utf-8-sig"))
    for at, name in enumerate(["package.zip", "again.zip", "package", "package/rdf.yaml"]):
        cli("import-onnx", name, "--out", f"model{at}", "--target", "foreground,boundary")
    assert len({read_model(f"model{at}").digest() for at in range(4)}) == 1
    volnet.write_volume("image.h5", tissue((8, 30, 30)))
    cli("predict", "model0", "image.h5", "labels.h5", "--engine", "direct", "--defects", "keep")


def test_a_faulty_package_gets_one_message(cli):
    _, result = write_package(*PACKAGES["standardised"])
    good = yaml.safe_load(Path("package/rdf.yaml").read_text())

    def refusal(name="package", **changes):
        Path("package/rdf.yaml").write_text(yaml.safe_dump(good | changes))
        message = cli("import-onnx", name, "--out", "model", code=2).stderr
        assert not Path("model").exists()
        return message

    def output(**changes):
        return [good["outputs"][0] | changes]

    assert "run its code" in refusal(weights={"pytorch_state_dict": {"source": "net.pt"}})
    for source in ("../package/net.onnx", "https://example.invalid/net.onnx", "absent.onnx"):
        assert "does not hold" in refusal(weights={"onnx": {"source": source}})
    assert "SHA-256" in refusal(weights={"onnx": {"source": "net.onnx", "sha256": "0" * 64}})
    assert "inputs in rdf.yaml" in refusal(inputs=[])
    assert "postprocessing (custom)" in refusal(outputs=output(postprocessing=[step("custom")]))
    assert "preprocessing" in refusal(
        inputs=[good["inputs"][0] | {"preprocessing": [step("binarize", threshold=1)]}]
    )
    assert "differs at" in refusal(outputs=output(postprocessing=[]))
    np.save("package/out.npy", np.array([result], object), allow_pickle=True)
    assert "out.npy" in refusal()
    content = Path("package.zip").read_bytes()
    Path("cut.zip").write_bytes(content[: len(content) // 2])
    assert "cut short" in refusal("cut.zip")
    with zipfile.ZipFile("other.zip", "w") as file:
        file.writestr("notes.txt", "")
    assert "no bioimage.io package" in refusal("other.zip")
