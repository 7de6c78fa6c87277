"""A proofreading project as labels."""

import contextlib
import re
import shlex

import numpy as np
import pytest

import volnet
from volnet.affinities.layouts import DEFAULT_OFFSETS
from volnet.errors import InputError
from volnet.proofreading.project import Project
from volnet.spec.load import load_spec
from volnet.targets.codes import OTHER, UNKNOWN
from volnet.training.data.stacks import open_stacks


def start(folder, labels, **options):
    """Every object is a fragment and a segment."""
    affinities = volnet.affinities_from_labels(labels)
    volnet.write_volume(name := folder / "affinities.h5", affinities, voxel_size=10, offsets=DEFAULT_OFFSETS)
    volnet.proofread(folder / "project", affinities=name, list=0, **{"background": 0} | options)
    return Project(folder / "project")


def codes_of(spec):
    with contextlib.ExitStack() as closer:
        (stack,) = open_stacks(load_spec(spec), ["output"], closer)
        return stack.read_codes("output", stack.images["input"].info.box)


@pytest.fixture
def bars():
    """Along x: nothing, and then five segments."""
    return np.broadcast_to(np.arange(56, dtype=np.uint32) // 10, (24, 40, 56)).copy()


def test_only_edges_within_and_around_checked_segments_are_known(tmp_path, write_spec, bars):
    project = start(tmp_path, bars, region="2:20,5:35,3:56")
    one, two, three = volnet.read_volume(project.fragments)[0, 0, [10, 20, 30]].tolist()
    project.answer(one, two, True)
    project.check(one)
    project.check(three)
    project.answer(three, volnet.read_volume(project.fragments)[0, 0, -1], True)  # so that its mark lapses
    mask = np.ones(bars.shape, np.uint8)
    mask[:, :7] = 0
    spec = write_spec(labels=None, mask=mask, source={"labels": "project"})

    expected = np.full(bars.shape, UNKNOWN)
    expected[2:20, 7:35, 10:30], expected[2:20, 7:35, 30:] = project.segments[one], OTHER
    np.testing.assert_array_equal(codes := codes_of(spec), expected)
    joined, known = load_spec(spec).target.of("output").derive(codes, 3)
    assert np.flatnonzero(known[2, 5, 10]).tolist() == list(range(11, 31))
    assert np.flatnonzero(joined[2, 5, 10]).tolist() == list(range(11, 30))


def test_background_is_known_only_beside_checked_objects(tmp_path, write_spec):
    objects = np.zeros((24, 40, 56), np.uint32)
    objects[10:14, 15:20, 12:18], objects[10:14, 15:20, 18:22], objects[10:14, 15:20, 45:50] = 1, 2, 3
    project = start(tmp_path, objects, background=0.5, min_size=0)
    project.check(fragment := volnet.read_volume(project.fragments)[10, 15, 12])

    expected = np.full(objects.shape, UNKNOWN)
    expected[2:22, 7:28, 4:26] = 0
    expected[objects > 1], expected[objects == 1] = OTHER, project.segments[fragment]
    np.testing.assert_array_equal(codes_of(write_spec(labels=None, source={"labels": "project"})), expected)


def test_fine_tuning_is_one_command_and_follows_the_project(tmp_path, write_spec, train, cli, bars):
    train(write_spec(), steps=1)
    project = start(tmp_path, bars, raw=tmp_path / "raw.npy")
    options = ["--steps", 2, "--engine", "direct", "--out", tmp_path / "better"]
    command = ["train", tmp_path / "run", "--labels", project.folder, *options]
    assert re.search("no checked segment.*press C", cli(*command, code=2).stderr)
    assert not (tmp_path / "better").exists()

    project.check(2)
    cli(*command)
    (source,) = load_spec(tmp_path / "better/spec.yaml").data.train
    assert source.labels.endswith("project") and source.voxel_size == (10, 10, 10)
    assert "2 steps already" in cli(*command).stderr
    project.check(3)
    assert "--overwrite" in cli(*command, code=2).stderr

    advice = cli("train", "--labels", project.folder, *options, code=2).stderr.partition("volnet ")[2]
    words = shlex.split(advice.replace("MODEL", "'{0}/run'").replace("NEW", "'{0}/new'").format(tmp_path))
    cli(*words, *options[:-2])


def test_a_missing_image_and_classes_are_refused(tmp_path, write_spec, train, bars):
    project, spec = start(tmp_path, bars), write_spec()
    project.check(2)
    with pytest.raises(InputError, match="Give that with --raw"):
        train(spec, labels=project.folder)
    assert train(spec, raw=tmp_path / "raw.npy", labels=project.folder, steps=1)["steps"] == 1
    classes = write_spec(
        labels=None, source={"labels": "project"}, target={"type": "classes", "classes": [1, 2]}
    )
    with pytest.raises(InputError, match="no classes"):
        train(classes, out="classes")
