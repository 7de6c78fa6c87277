"""2D ids on a few sections train a net that finds 3D objects."""

import dataclasses
import json
import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import volnet
from volnet.errors import Interrupted
from volnet.geometry import Box
from volnet.network.model import read_extra, read_model
from volnet.progress import silent
from volnet.segmentation.methods.agglomerate import Agglomerate
from volnet.spec.load import load_spec
from volnet.targets.codes import UNKNOWN
from volnet.targets.objects import ObjectTarget
from volnet.training.data.model_labels import pack_labels
from volnet.training.data.unpainted import find_unpainted
from volnet.training.dataset import open_dataset
from volnet.training.sparse import labelling
from volnet.training.sparse.detection import section_step
from volnet.training.sparse.linking import overlap_scores
from volnet.volumes import ArrayVolume

PAINTED = (3, 11, 19)
PLANNED = {"raw": "raw.npy", "labels": "labels.npy", "engine": "direct", "threads": 1}


def paint(labels, sections=PAINTED, restart=True):
    """Only these sections, with ids that say nothing about each other."""
    painted, rng = np.zeros(labels.shape, np.uint16), np.random.default_rng(0)
    for z in sections:
        ids = np.append(0, 1 + rng.permutation(labels.max()))
        ranks = np.unique(np.append(0, ids[labels[z]]), return_inverse=True)[1][1:].reshape(labels[z].shape)
        painted[z] = (ranks + (0 if restart else painted.max())) * (ranks > 0)
    return painted


def make_cells(shape=(24, 64, 80), count=70):
    rng, seeds = np.random.default_rng(0), np.zeros(shape, np.uint16)
    seeds[tuple(rng.integers(shape, size=(count, 3)).T)] = np.arange(1, count + 1)
    labels = seeds[*ndimage.distance_transform_edt(seeds == 0, (0.4, 1, 1), False, True)]
    walls = ndimage.morphological_gradient(labels, 2) > 0
    image = ndimage.gaussian_filter(180 - 100.0 * walls, 0.7) + rng.normal(0, 6, shape)
    return image.astype(np.uint8), labels


def make_nuclei(shape=(24, 64, 80)):
    rng, labels = np.random.default_rng(0), np.zeros(shape, np.uint16)
    for number, place in enumerate(np.ndindex(1, 3, 4), 1):
        centre = np.array(place) * 20 + 10 + rng.integers(-2, 3, 3) + (number % 3 * 4 - 3, 0, 0)
        labels[((np.moveaxis(np.indices(shape), 0, -1) - centre) ** 2).sum(-1) <= 42] = number
    image = ndimage.gaussian_filter((labels > 0) * 800.0, 0.8) + rng.normal(200, 30, shape)
    return image.astype(np.uint16), labels


(EM, CELLS), (LIGHT, NUCLEI) = make_cells(), make_nuclei()


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(image, labels, voxel_size=10):
        volnet.write_volume("raw.npy", image, voxel_size=voxel_size, overwrite=True)
        volnet.write_volume("labels.npy", labels, overwrite=True)

    return write


@pytest.fixture
def plan(save):
    def run(image, labels, **options):
        save(image, labels)
        return load_spec(volnet.init("raw.npy", "labels.npy", overwrite=True, **options))

    return run


@pytest.fixture
def sparse_spec(write_spec, monkeypatch):
    """A tiny spec on sparse labels, whose 2D net is tiny too."""
    flat = {"unet": {"widths": [4], "convs": 1, "kernel": [1, 3, 3], "padding": "same", "norm": "none"}}
    target = {"offsets": [[0, -1, 0], [0, 0, -1]]}
    text = json.dumps({"network": flat, "target": target, "train": {"patch": [1, 24, 24]}})
    monkeypatch.setattr("volnet.training.sparse.teacher.plan_spec", lambda *_: text)
    return lambda **keys: write_spec(
        raw=EM[:, :32, :40], labels=paint(CELLS[:, :32, :40]), source={"sparse": True}, **keys
    )


@pytest.mark.parametrize(
    "image, labels",
    [
        (EM, paint(CELLS)),
        (EM, paint(CELLS, restart=False)),
        (EM, paint(CELLS, [12])),
        (EM, paint(CELLS, range(8, 14))),
        (EM, paint(CELLS, range(0, 24, 2))),
        (EM, CELLS * np.isin(range(24), (4, 5, 15, 16))[:, None, None]),
        (EM, paint(CELLS) * (np.arange(80) < 30)),
        (LIGHT, paint(NUCLEI, (5, 9, 13, 17))),
        (LIGHT, paint(NUCLEI, (10, 11, 12))),
        (LIGHT, paint(NUCLEI, (7, 15)) > 0),
    ],
)
def test_a_few_painted_sections_get_a_3d_plan(plan, image, labels):
    spec = plan(image, labels)
    assert spec.data.train[0].sparse and not spec.target.per_section
    assert spec.target.of("output").type == ("objects" if image is LIGHT else "affinities")
    assert spec.data.train[0].zero == ("background" if image is LIGHT else None)


def test_other_labels_are_not_taken_for_sparse(plan):
    layer = np.zeros_like(NUCLEI)
    layer[11] = NUCLEI[11]
    shuffled = [
        np.array([np.roll(each[z], (17 * z, 29 * z), (0, 1)) for z in range(24)]) for each in (EM, CELLS)
    ]
    for image, labels, flat in [
        (EM, CELLS * (np.arange(24) < 8)[:, None, None], False),
        (EM, paint(CELLS, range(24)), True),
        (shuffled[0], paint(shuffled[1]), True),
        (np.where(layer > 0, LIGHT, np.where(NUCLEI > 0, 200, LIGHT.clip(max=260))), layer, True),
    ]:
        spec = plan(image, labels)
        assert (spec.data.train[0].sparse, spec.target.per_section) == (False, flat)


def test_the_options_overrule_the_plan(plan):
    flat = plan(EM, paint(CELLS), per_section=True)
    assert flat.target.per_section and flat.train.patch[0] == 1
    assert not plan(EM, paint(CELLS, range(24)), sparse=True).target.per_section


@pytest.mark.parametrize("step", [1, 3, 5])
def test_the_image_shows_how_thick_its_sections_are(step):
    image = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(50, 90, 110)), 3)[::step]
    assert section_step(ArrayVolume(image), Box.of((1, 1, 1)), Box.of(image.shape)) == step


def test_only_blank_sections_and_wide_areas_beside_tissue_are_unpainted():
    labels = paint(CELLS * (ndimage.morphological_gradient(CELLS, (1, 2, 2)) == 0))
    labels[3, :, 43:] = labels[11, 29:] = 0
    box, part = Box((1, 2, 3), (23, 64, 77)), Box((2, 9, 20), (12, 50, 70))
    unpainted = find_unpainted(ArrayVolume(labels), box, in_part=True)
    found = np.ones(labels.shape, bool)
    found[box.slices] = unpainted(box)
    np.testing.assert_array_equal(unpainted(part), found[part.slices])
    assert np.delete(found, PAINTED, 0).all() and found[3, :, 43:].all() and found[11, 29:].all()
    assert not (found[3, 2:, 3:35].any() or found[11, 2:21, 3:77].any() or found[19, 2:, 3:77].any())
    assert not found[box.slices][labels[box.slices] > 0].any()
    few = paint(NUCLEI * (NUCLEI % 5 == 1), [11])
    assert not find_unpainted(ArrayVolume(few), box, in_part=True)(box)[10].any()


@given(st.integers(0, 999))
def test_overlap_scores_are_those_of_the_definition(seed):
    segments = np.random.default_rng(seed).integers(0, 4, (3, 4, 5))
    segments = (segments + 3 * np.arange(3)[:, None, None]) * (segments > 0)
    expected = np.zeros(segments.shape)
    for z, y, x in np.ndindex(2, 4, 5):
        a, b = (segments[at] == segments[at, y, x] for at in (z, z + 1))
        expected[z + 1, y, x] = segments[z : z + 2, y, x].all() * (a & b).sum() / np.sqrt(a.sum() * b.sum())
    np.testing.assert_allclose(overlap_scores(segments), expected, rtol=1e-6)


@pytest.mark.parametrize("voxel_size, most", [((10, 10, 10), 0.02), ((30, 10, 10), 0.3)])
def test_a_perfect_2d_net_gives_the_true_objects(monkeypatch, voxel_size, most):
    """The image is the labels, from which the net reads the affinities of each view."""

    def perfect(network, image, turn, passed):
        return 255 * volnet.affinities_from_labels(turn.apply(image[0]))[1:].astype(np.uint8)

    monkeypatch.setattr(labelling, "_predict", perfect)
    cells, unknown = CELLS[:, :40, :56], np.full((24, 40, 56), UNKNOWN, np.int32)
    method = Agglomerate(voxel_size, favour_small=0)
    found = labelling._tissue(None, cells[None], unknown, method, print)
    assert volnet.evaluate(found, cells)["voi"] < most


def test_nuclei_are_labelled_in_3d_from_their_sections(save, monkeypatch):
    """Both nets are planned. In the place of the 2D net's prediction stands a perfect one, with a speck."""
    maps = 255 * ObjectTarget(rim=(0, 3, 3)).derive(NUCLEI.astype(np.int32), 2)[0]
    maps[:, 2, :3, :3] = 255
    monkeypatch.setattr(labelling, "_predict", lambda *_: maps.astype(np.uint8))
    save(LIGHT, paint(NUCLEI, (5, 9, 13, 17)))
    result = volnet.train(**PLANNED, out="run", steps=1, overrides=["train.patch=8", "data.holdout=0"])
    assert result["model_labelled"] and result["steps"] == 1
    assert volnet.evaluate("run/model_labels.h5:/0", NUCLEI)["f1"] == 1
    assert "per_section" not in read_model("run").outputs["output"]


def stop_at(task, count):
    seen = []

    def progress(update):
        seen.append(update.task)
        if seen.count(task) == count and update.task == task:
            signal.raise_signal(signal.SIGINT)

    return progress


@pytest.mark.parametrize(
    "task, count, overwrite", [("Training", 2, False), ("Labelling", 1, True), ("Training", 7, False)]
)
def test_a_run_resumes_from_each_stage(sparse_spec, train, tmp_path, task, count, overwrite):
    spec, run = sparse_spec(), tmp_path / "run"
    train(spec, "whole", steps=8)
    if overwrite:
        train(spec, steps=0, seed=1)
    with pytest.raises((Interrupted, KeyboardInterrupt)):
        train(spec, steps=8, overwrite=overwrite, progress=stop_at(task, count))
    assert (run / "model.json").exists() == (overwrite or count == 7)
    with pytest.raises(volnet.InputError, match="seed"):
        train(spec, steps=8, seed=2)
    updates = []
    train(spec, steps=8, progress=updates.append)
    assert sum(each.task == "Training" for each in updates) == 12 - (count if task == "Training" else 4)
    for name in ("weights.safetensors", "model_labels.h5"):
        assert (run / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert not list(run.glob(".*"))


def test_the_minutes_count_both_nets_and_more_go_to_the_3d_one(sparse_spec, train, read_log, tmp_path):
    train(spec := sparse_spec(), minutes=0.01)
    assert 0.2 * 0.6 <= read_log()[0]["seconds"] <= 0.5 * 0.6 + 0.01
    (tmp_path / "run").rename(tmp_path / "moved")
    updates, steps = [], len(read_log("moved"))
    assert train(spec, "moved", steps=steps + 2, progress=updates.append)["steps"] == steps + 2
    assert [each.task for each in updates if each.task in ("Training", "Labelling")] == ["Training"] * 2


def test_a_users_files_are_not_replaced(sparse_spec, train, tmp_path):
    for name in ("a/.teacher/notes.txt", "b/model_labels.h5"):
        (path := tmp_path / name).parent.mkdir(parents=True)
        path.write_text("mine")
        with pytest.raises(volnet.InputError, match="would be replaced"):
            train(sparse_spec(), name[0], overwrite=True)


def test_a_refused_run_does_not_block_the_advised_one(sparse_spec, write_spec, train):
    spec = write_spec(raw=LIGHT, labels=paint(NUCLEI * (NUCLEI % 3 == 1)), source={"sparse": True})
    with pytest.raises(volnet.InputError, match="--zero background"):
        train(spec, steps=1)
    assert train(spec, steps=1, zero="background")["model_labelled"]


def test_dense_stacks_beside_sparse_ones_keep_their_labels(save, sparse_spec):
    save(EM, paint(CELLS))
    np.save("dense.npy", CELLS)
    both = {"raw": ["raw.npy"] * 2, "labels": ["dense.npy", "labels.npy"]}
    volnet.train(**PLANNED | both, out="run", steps=1, overrides=["train.patch=8", "data.holdout=0"])
    model = read_model("run")
    assert [source.sparse for source in model.spec.data.train] == [False, True]
    with open_dataset(model.spec) as dataset:
        labelled = dataclasses.replace(dataset, model_labels=read_extra("run", "model_labels.h5"))
        dense, linked = (stack.read_codes("output", stack.box) for stack in labelled.load(silent).stacks)
    np.testing.assert_array_equal(dense, CELLS)
    np.testing.assert_array_equal(linked, volnet.read_volume("run/model_labels.h5:/1"))


def test_every_worker_learns_the_model_labels(sparse_spec, train, read_log, monkeypatch):
    ids = ArrayVolume(CELLS[2:, :30, 5:40])
    labels = pack_labels({0: (ids.info.box.shift((2, 0, 5)), ids.array, ids.info)})
    monkeypatch.setattr("volnet.training.job.label_stacks", lambda *_: labels)
    spec = sparse_spec(network={"unet": {"widths": [4], "convs": 1, "padding": "same", "norm": "none"}})
    train(spec, "two", workers=2)
    train(spec, "one", overrides=["train.batch=2"])
    two, one = ([entry["loss"] for entry in read_log(name)] for name in ("two", "one"))
    assert two == pytest.approx(one, rel=1e-4)
