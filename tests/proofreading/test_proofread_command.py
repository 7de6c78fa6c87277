"""`volnet proofread`, as a script uses it."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from project_samples import noisy_affinities

import volnet
from volnet.proofreading.project import Project


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder, (affinities, truth) = tmp_path_factory.mktemp("started"), noisy_affinities()
    volnet.write_volume(folder / "a.h5", affinities, voxel_size=(20, 10, 10), offset=(40, 0, 10))
    volnet.write_volume(folder / "truth.h5", truth)
    volnet.proofread(folder / "project", affinities=folder / "a.h5", list=0)
    return folder


@pytest.fixture(autouse=True)
def here(started, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(started, tmp_path / "here"))


def append(*rows):
    with Path("project/answers.csv").open("a", newline="") as file:
        csv.writer(file).writerows(rows)


def true_ids():
    fragments, truth = volnet.read_volume("project/fragments.zarr"), volnet.read_volume("truth.h5")
    table = np.zeros((fragments.max() + 1, truth.max() + 1), int)
    np.add.at(table, (fragments, truth), 1)
    return table[:, 1:].argmax(axis=1)


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--threshold", 0.7, "--min-size", 300],
        ["--quantile", 0.7, "--background", 0.6, "--region", "2:,:,5:"],
    ],
)
def test_without_answers_the_labels_are_those_of_segment(cli, options):
    cli("segment", "a.h5", "expected.h5", *options)
    cli("proofread", "new", "--affinities", "a.h5", *options, "--out", "found.h5", "--block", "5,17,32")
    assert np.array_equal(volnet.read_volume("found.h5"), volnet.read_volume("expected.h5"))
    found, expected = map(volnet.describe, ("found.h5", "expected.h5"))
    assert all(found[key] == expected[key] for key in ("dtype", "voxel_size", "offset"))


def test_a_start_in_blocks_gives_the_same_project(monkeypatch):
    monkeypatch.setattr("volnet.proofreading.starting.plan_block", lambda *_: (9, 40, 23))
    assert volnet.proofread("new", affinities="a.h5", list=50) == volnet.proofread("project", list=50)
    assert np.array_equal(*(volnet.read_volume(f"{name}/fragments.zarr") for name in ("new", "project")))


def test_a_script_answers_the_list_and_the_labels_improve(cli):
    ids, fragments, asked = true_ids(), volnet.read_volume("project/fragments.zarr"), set()
    cli("proofread", "project", "--out", "before.h5")
    for _ in range(5):
        segments = Project(Path("project")).segments
        header, *lines = cli("proofread", "project", "--list", 6).stdout.splitlines()
        assert (header, len(lines)) == ("a,b,z,y,x", 6)
        for a, b, *place in (map(int, line.split(",")) for line in lines):
            assert segments[fragments[*place]] in segments[[a, b]]
            assert (a, b) not in asked
            asked.add((a, b))
            append((a, b, int(ids[a] == ids[b])))
    cli("proofread", "project", "--out", "after.zarr")
    before, after = volnet.read_volume("before.h5"), volnet.read_volume("after.zarr")
    table = np.zeros(len(ids), int)
    table[fragments] = after
    assert all((table[a] == table[b]) == (ids[a] == ids[b]) for a, b in asked)
    untouched = ~np.isin(before, before[np.isin(fragments, list(asked))])
    assert np.array_equal(before[untouched], after[untouched])
    old, new = (volnet.evaluate(each, volnet.read_volume("truth.h5")) for each in (before, after))
    assert new["voi_split"] + new["voi_merge"] < old["voi_split"] + old["voi_merge"]


def test_no_question_follows_from_the_answers_and_a_reopened_project_asks_the_same():
    ids, project = true_ids(), Project(Path("project"))
    for count in range(60):
        (question,), segments = project.questions(), project.segments
        a, b = question[:2]
        differing = {frozenset(segments[row[:2]]) for row in project.answers if not row[2]}
        assert frozenset(segments[[a, b]]) not in differing
        assert question.joined == (segments[a] == segments[b])
        assert question.position == project.position(a, b)
        project.answer(a, b, ids[a] == ids[b])
        if count % 15 == 0:
            assert project.questions(300) == Project(project.folder).questions(300)
    assert project.contradictions == []
    assert min(project.progress()["cuts"], project.progress()["joins"]) > 0


@pytest.mark.parametrize("level", [0, 1])
def test_a_volume_with_no_contacts_has_no_questions(level):
    affinities = np.full((3, 2, 5, 7), level, np.float32)
    volnet.write_volume("flat.h5", affinities)
    report = volnet.proofread(
        "new", affinities="flat.h5", list=5, out="out.h5", learn=True, webknossos="view"
    )
    assert report["questions"] == []
    assert np.array_equal(volnet.read_volume("out.h5"), volnet.segment(affinities))
    assert Project(Path("new")).progress()["segments"] == level


def test_contradictions_are_shown(cli):
    append((1, 2, 1), (2, 1, 0))
    result = cli("proofread", "project", "--list", 1, "--json")
    expected = "In answers.csv, line 2 (1 and 2 are the same) is overruled by line 3 (2 and 1 are different)."
    assert json.loads(result.stdout)["contradictions"] == [expected]
    assert expected in result.stderr


def test_labels_are_kept_until_the_answers_change(cli):
    cli("proofread", "project", "--out", "labels.h5")
    cli("proofread", "project", "--out", "labels.h5")
    (question,) = volnet.proofread("project", list=1)["questions"]
    append((question["a"], question["b"], int(not question["joined"])))
    assert "answers" in cli("proofread", "project", "--out", "labels.h5", code=2).stderr
    cli("proofread", "project", "--out", "labels.h5", "--overwrite")


def test_shards_write_the_same_labels(cli):
    append((1, 90, 1))
    cli("proofread", "project", "--out", "whole.h5")
    command = "proofread", "project", "--out", "parts.zarr", "--block", "7,20,30"
    assert "labels" in cli(*command, "--dry-run").stdout
    cli(*command, "--stage", "answers")
    for shard in ("1/2", "0/2"):
        cli(*command, "--shard", shard)
    assert np.array_equal(volnet.read_volume("parts.zarr"), volnet.read_volume("whole.h5"))


def test_a_moved_project_takes_copies_of_its_affinities_and_no_others(cli):
    cli("proofread", "project", "--affinities", "a.h5", "--raw", "truth.h5", "--list", 0)
    assert Project(Path("project")).raw == str(Path.cwd() / "truth.h5")
    volnet.write_volume("a.h5", noisy_affinities(seed=1)[0], voxel_size=(20, 10, 10), overwrite=True)
    refusal = cli("proofread", "project", "--affinities", "a.h5", "--list", 1, code=2)
    assert "other affinities" in refusal.stderr
    cli("proofread", "project", "--list", 1)


def test_an_interrupted_start_is_repeated(cli, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr("volnet.proofreading.starting.make_graph", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            volnet.proofread("new", affinities="a.h5", list=0)
    assert "--affinities" in cli("proofread", "new", "--list", 1, code=2).stderr
    assert volnet.proofread("new", affinities="a.h5", list=9) == volnet.proofread("project", list=9)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nowhere --list 1", "Start one with --affinities"),
        ("a.h5 --affinities a.h5 --list 1", "is a file"),
        ("new --affinities missing.h5 --list 1", "no file"),
        ("new --affinities a.h5 --method mutex --list 1", "--method agglomerate"),
        ("project --threshold 0.9 --list 1", "not started with this --threshold"),
        ("project --list 1 --workers 2", "Give --out"),
        ("project --out project/fragments.zarr --overwrite", "input"),
        ("project --affinities a.h5 --out a.h5 --overwrite", "input"),
    ],
)
def test_mistakes_are_refused(cli, words, message):
    assert message in cli("proofread", *words.split(), code=2).stderr
    assert not Path("new").exists()


def test_files_of_another_owner_or_version_are_refused(cli):
    Path("mine").mkdir()
    Path("mine/answers.csv").write_text("mine")
    assert "no project.json" in cli("proofread", "mine", "--affinities", "a.h5", "--list", 1, code=2).stderr
    Path("project/graph/sizes.npy").write_bytes(b"")
    assert "damaged" in cli("proofread", "project", "--list", 1, code=2).stderr
    Path("project/project.json").write_text('{"version": 2}')
    assert "Upgrade" in cli("proofread", "project", "--list", 1, code=2).stderr
