import json

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import volnet
from volnet.spec.load import load_spec
from volnet.synthetic import generate_tissue
from volnet.training.planning.net import plan_net, plan_patch
from volnet.training.planning.survey import Survey

DIRECT = ("--engine", "direct", "--threads", "1")


@pytest.fixture(scope="module")
def fib(shared):
    return [
        volnet.read_volume(f"{shared}/data/fib25.h5:/train/{name}")[:24, :128, :128]
        for name in ("raw", "labels")
    ]


def test_init_plans_for_thick_sections_and_2d_labels(cli, shared, tmp_path):
    data = shared / "data/isbi2012.h5"
    result = cli("init", f"{data}:/raw", f"{data}:/labels", "--out", tmp_path / "spec.yaml")
    assert "looks 2D" in result.stderr and "Warning" not in result.stderr
    spec = load_spec(tmp_path / "spec.yaml")
    z, y, x = spec.graph.patches.field_of_view()
    assert y == x and 0.5 < z * 50 / (y * 4) < 2
    assert not any(z for z, _, _ in spec.target.offsets) and spec.data.normalize.method == "section"


def dense(voxel_size, shape=(100, 1000, 1000)):
    return Survey(shape, 1, voxel_size, False, False, False, None, None)


@pytest.mark.parametrize(
    ("voxel_size", "along_z"),
    [
        ((10, 10, 10), [3, 3, 3]),
        ((8, 4, 4), [3, 3, 3]),
        ((30, 6, 6), [1, 3, 3, 1]),
        ((40, 4, 4), [1, 1, 3, 3]),
    ],
)
def test_only_sections_get_a_fourth_level_and_it_sees_no_further_along_z(voxel_size, along_z):
    plan = plan_net(dense(voxel_size), 15)
    assert [kernel[0] for kernel in plan.kernels] == along_z
    assert len(plan.widths) == len(plan.pools) + 1 == len(along_z)
    assert np.prod([pool[0] for pool in plan.pools]) == 2 ** (along_z.count(3) - 1)


def test_the_net_and_the_patch_for_tissue_grow_with_the_minutes():
    plans = [plan_net(survey := dense((30, 6, 6)), minutes) for minutes in (0, 15, 60)]
    for sizes in (
        [sum(each.widths) for each in plans],
        [np.prod(plan_patch(each, survey)) for each in plans],
    ):
        assert sizes[0] < sizes[1] < sizes[2]


@pytest.mark.parametrize(("name", "varied"), [("fib25", True), ("snemi3d", False)])
def test_little_tissue_is_augmented_more(shared, tmp_path, name, varied):
    names = (f"{shared}/data/{name}.h5:/train/{each}" for each in ("raw", "labels"))
    augment = load_spec(volnet.init(*names, out=tmp_path / "s.yaml")).train.augment
    assert (augment.zoom > 1, augment.noise > 0) == (varied, varied)


@pytest.mark.parametrize("part, voxel_size", [(np.s_[:], 10), (np.s_[:3, :9], (40, 4, 4)), (np.s_[5], None)])
def test_inits_spec_trains_from_any_folder(cli, tissue, tmp_path, monkeypatch, part, voxel_size):
    monkeypatch.chdir(tmp_path)
    for name, array in zip(('r: "é" #.h5', "l.h5"), tissue, strict=True):
        volnet.write_volume(name, array[part], voxel_size=voxel_size)
    command = ("init", 'r: "é" #.h5', "l.h5", "--zero", "background", "--out", "specs/a.yaml")
    assert ("no voxel size" in cli(*command).stderr) == (voxel_size is None)
    assert volnet.init(*command[1:3], zero="background", out="specs/a.yaml").is_file()
    assert "--overwrite" in cli(*command, "--zero", "other", code=2).stderr
    monkeypatch.chdir("specs")
    cli("train", "a.yaml", "--steps", 1, "--set", "data.holdout=0", "--set", "train.batch=1", *DIRECT)


def test_init_shrinks_the_patch_on_a_small_machine(cli, fib, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, array in zip(("r.h5", "l.h5"), fib, strict=True):
        volnet.write_volume(name, array, voxel_size=10)
    assert "Warning" not in cli("init", "r.h5", "l.h5", "--out", "large.yaml").stderr
    monkeypatch.setattr("volnet.training.planning.text.usable_memory", lambda: 200 << 20)
    cli("init", "r.h5", "l.h5", "--out", "small.yaml")
    assert np.prod(load_spec("small.yaml").train.patch) < np.prod(load_spec("large.yaml").train.patch) / 2


def test_generated_tissue_repeats_and_has_whole_objects_between_dark_membranes(tissue):
    raw, labels = tissue
    np.testing.assert_array_equal(generate_tissue(raw.shape, 0)[0], raw)
    assert [ndimage.label(labels == label)[1] for label in np.unique(labels)] == [1] * labels.max()
    boundary = labels[..., 1:] != labels[..., :-1]
    assert raw[..., 1:][boundary].mean() < 0.75 * raw.mean()


def test_the_demo_runs_and_repeats(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("volnet.commands.demo.SHAPES", {"train": (24, 40, 40), "test": (16, 40, 56)})
    monkeypatch.setattr("volnet.commands.demo.STEPS", 2)
    scores = json.loads(cli("demo", tmp_path / "a b", "--json", *DIRECT).stdout)
    assert np.asarray(Image.open(scores["picture"])).std() > 20
    assert f"{scores['voi_split']:.3f} bits" in cli("demo", tmp_path / "a b", *DIRECT).stdout


def test_the_demos_folder_is_a_name_like_any_other(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    (notes := tmp_path / "notes").write_text("mine")
    assert "is empty" in cli("demo", "", code=2).stderr
    assert f"{notes} is a file" in cli("demo", "~/notes", code=2).stderr
    assert notes.read_text() == "mine"
