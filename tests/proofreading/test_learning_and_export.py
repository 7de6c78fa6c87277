"""--learn and --webknossos."""

import json

import networkx as nx
import numpy as np
import pytest
import zarr
from project_samples import drawn_project, groups

import volnet
from volnet.proofreading.project import Project


@pytest.fixture
def pairs(tmp_path):
    """Sixty objects, each cut in two at an affinity of 0.4. Between objects it is 0.1."""
    picture = np.arange(1, 121).reshape(10, 12)
    return drawn_project(tmp_path, picture, {(a, a + 1): 0.4 for a in range(1, 121, 2)})


def learned(project, name):
    volnet.proofread(project.folder, out=project.folder / name, learn=True)
    table = np.zeros(len(project.sizes), int)
    table[volnet.read_volume(project.fragments)] = volnet.read_volume(project.folder / name)
    return table


def test_learning_joins_places_like_the_answered_ones_and_obeys_the_answers(pairs):
    assert np.array_equal(learned(pairs, "none.h5"), pairs.segments)
    rows = [(a, a + 1, 1) for a in range(1, 61, 2)] + [(a, a + 12, 0) for a in range(1, 49)] + [(101, 102, 0)]
    (pairs.folder / "answers.csv").write_text("".join(f"{a},{b},{same}\n" for a, b, same in rows))
    pairs.check(103)
    table = learned(pairs, "some.h5")
    still_cut = [a for a in range(1, 121, 2) if table[a] != table[a + 1]]
    assert {101, 103} <= set(still_cut)
    assert len(still_cut) <= 10  # of the 30 that no answer joined
    assert len(set(table[1:])) == 60 + len(still_cut)
    assert len(groups(Project(pairs.folder))) == 90  # the project itself is as the answers left it


def test_the_export_follows_the_specification(tmp_path, cli):
    strengths = {(1, 2): 0.9, (2, 3): 0.6, (1, 5): 0.8, (2, 6): 0.95, (5, 6): 0.7}
    project = drawn_project(tmp_path, [[1, 2, 3, 4, 0, 0], [5, 6, 7, 7, 0, 8]], strengths, min_size=0)
    project.answer(1, 3, False)
    project.answer(4, 8, True)
    cli("proofread", project.folder, "--webknossos", tmp_path / "view", "--out", tmp_path / "labels.h5")
    group = zarr.open_group(tmp_path / "view", mode="r", zarr_format=3)
    assert group.attrs["voxelytics"] == {
        "artifact_schema_version": 4,
        "artifact_class": "AgglomerateViewArtifact",
    }
    found = {name.removeprefix("agglomerate_to_"): array[:] for name, array in group.arrays()}
    assert {name: array.dtype.name for name, array in found.items()} == {
        **dict.fromkeys(["segment_to_agglomerate", "segments_offsets", "edges_offsets"], "uint64"),
        **{"segments": "uint32", "edges": "uint32", "affinities": "float32", "positions": "int32"},
    }
    ids, fragments = found["segment_to_agglomerate"], volnet.read_volume(project.fragments)
    assert np.array_equal(ids[fragments], volnet.read_volume(tmp_path / "labels.h5"))
    assert np.array_equal(fragments[*found["positions"].T[::-1]], found["segments"])
    assert len(found["segments_offsets"]) == len(found["edges_offsets"]) == ids.max() + 2
    weights = {}
    for each in range(ids.max() + 1):
        members = found["segments"][slice(*found["segments_offsets"][each : each + 2])]
        own = slice(*found["edges_offsets"][each : each + 2])
        edges = found["edges"][own].tolist()
        assert members.tolist() == [f for f in range(1, 9) if ids[f] == each]
        assert edges == sorted(map(sorted, edges))
        assert len(members) < 2 or sorted(nx.node_connected_component(nx.Graph(edges), 0)) == [
            *range(len(members))
        ]
        weights |= zip(
            map(tuple, members[found["edges"][own]].tolist()), found["affinities"][own], strict=True
        )
    del strengths[2, 3]
    assert weights == pytest.approx(strengths | {(4, 8): 1}, abs=0.003)


def test_an_export_replaces_only_an_export(tmp_path, cli):
    project, view = drawn_project(tmp_path, [[1, 2]], {}), tmp_path / "view"
    command = "proofread", project.folder, "--webknossos", view
    cli(*command)
    assert "up to date" in cli(*command).stderr
    project.answer(1, 2, True)
    assert "--overwrite" in cli(*command, code=2).stderr
    cli(*command, "--overwrite")
    assert json.loads((view / "agglomerate_to_edges/zarr.json").read_text())["shape"] == [1, 2]
    (view / "notes.txt").write_text("mine")
    assert "is kept" in cli(*command, "--overwrite", code=2).stderr
    assert "is kept" in cli(*command[:3], project.fragments, "--overwrite", code=2).stderr
