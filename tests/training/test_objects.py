"""Objects on a background: their target, their patches, the plan for them, and training without a spec."""

import json

import numpy as np
import pytest
from nuclei_samples import balls, fluorescence
from scipy import ndimage

import volnet
from volnet.network.model import read_model
from volnet.spec.load import load_spec
from volnet.spec.training import Augment
from volnet.targets.codes import OTHER, UNKNOWN
from volnet.targets.objects import ObjectTarget
from volnet.training import thresholds
from volnet.training.data.augment import degrade
from volnet.training.data.objects import least_size, object_sizes
from volnet.training.dataset import open_dataset

SMALL = [
    "--set",
    "train.patch=16",
    "--set",
    "network.unet.widths=[8,8,8]",
    "--engine",
    "direct",
    "--threads",
    1,
]


@pytest.fixture
def stacks(tmp_path, monkeypatch):
    """Three stacks of different shapes, as images/N.tif and labels/N_painted.tif."""
    monkeypatch.chdir(tmp_path)
    for seed, shape in enumerate([(24, 40, 56), (20, 44, 36), (26, 30, 48)]):
        labels = balls(shape, 6, seed)
        volnet.write_volume(f"images/{seed}.tif", fluorescence(labels, seed), voxel_size=(500, 500, 500))
        volnet.write_volume(f"labels/{seed}_painted.tif", labels)
    return ["--raw", "images/0.tif", "--labels", "labels/0_painted.tif"]


def planned(tmp_path, image, labels, **options):
    volnet.write_volume(tmp_path / "r.h5", image)
    volnet.write_volume(tmp_path / "l.h5", labels)
    return load_spec(volnet.init(tmp_path / "r.h5", tmp_path / "l.h5", out=tmp_path / "s.yaml", **options))


@pytest.mark.parametrize("rim", [(2.5, 4, 4), (0, 3, 5.5), (1, 15, 15)])
def test_the_depth_is_the_distance_to_the_background_or_to_a_contact(rim):
    codes = balls((13, 31, 38), 7, seed=1).astype(np.int32)
    codes[:, :4], codes[:, :, -3:] = UNKNOWN, OTHER
    (foreground, depth), known = ObjectTarget(rim=rim).derive(codes, 2)
    surface = (codes == 0) | (codes == OTHER)
    for voxel in np.argwhere(codes > 0):
        for step in np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)]):
            other = tuple(np.clip(voxel + step, 0, np.subtract(codes.shape, 1)))
            if np.dot(step, rim) and codes[other] not in (0, UNKNOWN, codes[*voxel]):
                surface[*voxel] = True
    expected = ndimage.distance_transform_edt(~surface, [1 / (width or 1e-3) for width in rim]).clip(0, 1)
    assert np.array_equal(foreground, codes > 0) and np.array_equal(known[1], codes >= 0)
    assert np.abs(depth - expected)[codes >= 0].max() < 0.03


def test_the_context_holds_all_that_decides_a_depth():
    codes, target = balls((20, 40, 44), 9, seed=2).astype(np.int32), ObjectTarget(rim=(2.5, 6, 4))
    inner = tuple(slice(size, -size) for size in target.context)
    part = np.s_[2:18, 5:33, 7:40]
    assert np.array_equal(
        target.derive(codes[part], 2)[0][:, *inner], target.derive(codes, 2)[0][:, *part][:, *inner]
    )


def test_the_least_size_follows_the_objects():
    codes = np.zeros((12, 30, 40), np.int32)
    codes[1:11, 1:11, 1:11], codes[1:11, 15:25, 1:11], codes[1:11, 1:11, 15:25], codes[0, 0, -3:] = 1, 2, 3, 4
    sizes, whole = object_sizes(codes, False)
    assert sorted(zip(sizes, whole, strict=True)) == [(3, False), *[(1000, True)] * 3]
    assert least_size(sizes, whole) == 100
    codes[3:5, 20:22, 30:35] = codes[7:9, 20:22, 30:35] = 0
    codes[3:5, 20:22, 30:35], codes[7:9, 20:22, 30:35] = 5, 6  # a second, small kind
    assert least_size(*object_sizes(codes, False)) == 10


@pytest.mark.parametrize(("count", "expected"), [(2, 0.8), (500, 0.3)])
def test_few_objects_do_not_move_a_threshold_far(count, expected):
    quality = 0.8 - 0.05 * np.abs(np.subtract(thresholds.THRESHOLDS, 0.3))
    chosen = thresholds.choose_threshold({"panoptic_quality": quality, "voi": 0 * quality}, count, 0.8)[1]
    assert chosen["threshold"] == pytest.approx(expected, abs=0.03)


def test_gain_scales_the_signal_and_leaves_a_flat_patch_flat():
    image, settings = np.full((1, 6, 16, 20), -0.4, np.float32), Augment(gain=2, intensity=0)
    assert all(np.ptp(degrade(settings, image, np.random.default_rng(seed))) < 1e-6 for seed in range(30))
    image[0, 2:4, 6:10, 8:12] = 1.6
    signals = [np.ptp(degrade(settings, image, np.random.default_rng(seed))) / 2 for seed in range(100)]
    assert 0.3 < min(signals) < 0.7 and 0.9 < np.median(signals) < 1.2 and max(signals) > 3


def test_patches_are_placed_on_rare_objects(write_spec, tmp_path):
    labels = np.zeros((24, 40, 56), np.uint8)
    labels[3:6, 30:33, 5:8], labels[18:21, 4:7, 40:43] = 1, 2
    source = {"raw": "raw.npy", "labels": "labels.npy", "zero": "background", "trust_labels": True}
    shown = []
    for share in (0, 1):
        spec = load_spec(
            write_spec(labels=labels, data={"train": [source], "holdout": 0}),
            [f"train.on_objects={share}", "train.patch=8"],
        )
        with open_dataset(spec) as dataset:
            sampler = dataset.load(lambda update: None).sampler
            shown.append(
                np.mean([sampler.draw(step).truths["output"].codes[0].max() > 0 for step in range(30)])
            )
    assert shown[0] < 0.4 and shown[1] == 1


@pytest.mark.parametrize(
    ("radius", "spacing", "minutes", "stride"),
    [
        (6, (1, 1, 1), 5, None),
        (15, (1, 1, 1), 5, (2, 2, 2)),
        (15, (3, 1, 1), 5, (1, 2, 2)),
        (15, (1, 1, 1), 90, None),
    ],
)
def test_the_working_resolution_follows_the_objects_and_the_minutes(
    tmp_path, radius, spacing, minutes, stride
):
    labels = balls((60 // spacing[0], 80, 90), radius, spacing=spacing, nearest=2.2)
    spec = planned(
        tmp_path, fluorescence(labels), labels, voxel_size=np.multiply(spacing, 300), minutes=minutes
    )
    assert getattr(spec.graph.edges.get("conv_strided"), "stride", None) == stride
    assert set(spec.graph.patches.scale("output")) == {1} and spec.train.minutes == minutes
    assert np.multiply(spec.target.rim, spacing) == pytest.approx([radius / 2] * 3, rel=0.15)
    augment = spec.train.augment
    assert spec.data.normalize.method == "volume" and not (
        augment.misalign or augment.missing or augment.blur
    )


@pytest.mark.parametrize(
    ("raw", "labels", "kind", "light"),
    [
        ("nuclei.h5:/plant_a/raw", "nuclei.h5:/plant_a/labels", "objects", True),
        ("nuclei.h5:/embryo_8/raw", "nuclei.h5:/embryo_8/mask", "objects", True),
        ("mitochondria.h5:/train/raw", "mitochondria.h5:/train/mask", "objects", False),
        ("snemi3d.h5:/train/raw", "snemi3d.h5:/train/labels", "affinities", False),
        ("fib25.h5:/train/raw", "fib25.h5:/train/labels", "affinities", False),
    ],
)
def test_real_data_get_their_kind_of_plan(shared, tmp_path, raw, labels, kind, light):
    names = (f"{shared}/data/{name}" for name in (raw, labels))
    spec = load_spec(volnet.init(*names, out=tmp_path / "s.yaml", zero="background"))
    assert (spec.target.type, spec.train.augment.gain > 1) == (kind, light)


def test_two_commands_lead_from_stacks_to_objects(cli, stacks):
    patterns = ["--raw", "images/[01].tif*", "--labels", "labels/[01]*.tif"]
    result = cli("train", *patterns, "--steps", 120, "--set", "train.schedule.warmup=5", *SMALL, "--out", "m")
    assert "F1" in result.stdout and len(read_model("m").spec.data.train) == 2
    cli("predict", "m", "images/*.tif", "out/{name}.tif", "--engine", "direct")
    scores = volnet.evaluate("out/2.tif", "labels/2_painted.tif")
    assert scores["f1"] > 0.7 and scores["foreground_iou"] > 0.75


def test_a_planned_run_goes_on_with_its_net_when_it_gets_more_minutes(cli, stacks):
    cli("train", *stacks, "--minutes", 1, "--steps", 1, "--engine", "direct")
    patch = read_model("runs/model").spec.train.patch
    result = cli("train", *stacks, "--minutes", 100, "--steps", 2, "--engine", "direct", "--json")
    assert json.loads(result.stdout)["steps"] == 2 and "Resuming" in result.stderr
    assert read_model("runs/model").spec.train.patch == patch
    cli("train", "--raw", "images/1.tif", "--labels", "labels/1_painted.tif", "--steps", 3, code=2)


def test_several_channels_and_a_mask_of_objects(cli, stacks):
    image, labels = volnet.read_volume("images/0.tif"), volnet.read_volume("labels/0_painted.tif")
    volnet.write_volume("two.tif", np.stack([image, fluorescence(labels, 9)]))
    volnet.write_volume("mask.tif", 255 * (labels > 0).astype(np.uint8))
    cli("train", "--raw", "two.tif", "--labels", "mask.tif", "--steps", 1, *SMALL, "--out", "m")
    model = read_model("m")
    assert model.spec.graph.nodes["input"].channels == 2 and model.outputs["output"]["layout"] == "objects"


def test_stacks_that_do_not_pair_up_are_refused(cli, stacks, tmp_path):
    assert "--labels 1" in cli("train", "--raw", "images/*.tif", *stacks[2:], code=2).stderr
    (tmp_path / "labels/1_painted.tif").rename("labels/7_painted.tif")
    refusal = cli("train", "--raw", "images/*.tif", "--labels", "labels/*.tif", code=2).stderr
    assert "1.tif with" in refusal and "once for each pair" in refusal
    pair = ["--raw", "images/1.tif", "--labels", "labels/7_painted.tif"]
    cli("train", *stacks, *pair, "--steps", 1, *SMALL)
    assert "--raw and --labels" in cli("train", code=2).stderr


@pytest.mark.parametrize("zero", ["other", "unlabelled"])
def test_nuclei_with_no_labelled_background_are_refused(cli, stacks, zero):
    assert "--region" in cli("train", *stacks, "--zero", zero, code=2).stderr
    cli("train", *stacks, "--region", ":,:,:40", "--zero", "background", "--steps", 1, *SMALL)
    cli("init", *stacks[1::2], "--zero", zero, "--trust-labels")


def test_all_gaps_between_single_painted_sections_are_unpainted(cli, shared, tmp_path):
    labels = volnet.read_volume(f"{shared}/data/nuclei.h5:/plant_a/labels")
    labels[np.arange(100) % 20 != 10] = 0
    np.save(tmp_path / "l.npy", labels)
    names = f"{shared}/data/nuclei.h5:/plant_a/raw", tmp_path / "l.npy"
    assert "painted on a few sections" in cli("init", *names, "--out", tmp_path / "s.yaml").stderr
    with open_dataset(load_spec(tmp_path / "s.yaml")) as dataset:
        stack = dataset.stacks[0]
        unknown = (stack.read_codes("output", stack.box) == UNKNOWN).all(axis=(1, 2))
    np.testing.assert_array_equal(unknown, np.arange(100) % 20 != 10)
