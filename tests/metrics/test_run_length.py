"""`evaluate --skeletons`: a worked example, an obvious twin, and tracings as programs save them."""

import collections
import csv
import json
import zipfile
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import volnet
from volnet.volumes.source import StoredVolume

SIZE, OFFSET, BIG = (40, 8, 10), (400, 80, 1000), 2**63 + 1
# Three skeletons of ten edges each, along x, in the rows 0, 2 and 4 of section 1.
ROWS = {
    0: [1, 1, 1, 1, 1, 2, 2, 2, 0, 2, 2],
    2: [3, 3, 3, 0, 0, 4, 4, BIG, BIG, BIG, BIG],
    4: [5] * 9 + [BIG] * 2,
}
RUN_LENGTH = 10 * (4**2 + 3**2 + 2**2 + 1**2 + 8**2) / 30


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = np.zeros((2, 5, 11), np.uint64)
    for y, row in ROWS.items():
        labels[1, y] = np.array(row, np.uint64)
    volnet.write_volume("labels.h5", labels, voxel_size=SIZE, offset=OFFSET)
    Path("traced").mkdir()
    for y in ROWS:
        Path(f"traced/row{y}.swc").write_text(swc(centres(y)))


def centres(y, xs=range(11)):
    return (np.array([(1, y, x) for x in xs]) + 0.5) * SIZE + OFFSET


def swc(points, first=1):
    nodes = enumerate(points.tolist(), first)
    return "".join(f"{at} 0 {x} {y} {z} 1 {at - 1 if at > first else -1}\n" for at, (z, y, x) in nodes)


def nml(parameters='<scale x="10" y="8" z="40"/>', first=0):
    things = '<thing id="9"><nodes/><edges/></thing>'
    for y in ROWS:
        place = f'y="{10 + y + first}" z="{11 + first}"'
        nodes = "".join(f'<node id="{20 * y + x}" x="{100 + x + first}" {place}/>' for x in range(11))
        edges = "".join(f'<edge source="{20 * y + x}" target="{20 * y + x + 1}"/>' for x in range(10))
        edges += f'<edge source="{20 * y + 1}" target="{20 * y}"/>'
        things += f'<thing id="{y}" name="row{y}"><nodes>{nodes}</nodes><edges>{edges}</edges></thing>'
    return f"<things><parameters>{parameters}</parameters>{things}<branchpoints/><comments/></things>"


def test_a_worked_example(cli):
    scores = json.loads(cli("evaluate", "labels.h5", "--skeletons", "traced", "--json").stdout)
    assert scores["run_length_nm"] == pytest.approx(RUN_LENGTH)
    assert scores["run_length_share"] == pytest.approx(RUN_LENGTH / 100)
    assert (scores["skeleton_splits"], scores["skeleton_mergers"], scores["skeletons"]) == (4, 1, 3)
    assert scores["skeleton_unlabelled"] == pytest.approx(5 / 30)
    assert [
        (each["skeleton"], each["segments"], each["position"]) for each in scores["worst_skeleton_splits"]
    ] == [
        ("row0", [1, 2], [1, 0, 5]),
        ("row4", [5, BIG], [1, 4, 9]),
        ("row2", [4, BIG], [1, 2, 7]),
        ("row2", [3, 4], [1, 2, 5]),
    ]
    assert scores["worst_skeleton_mergers"] == [
        {
            "segment": BIG,
            "skeletons": ["row2", "row4"],
            "cost": pytest.approx(10 * (3**2 + 1**2) / 30),
            "position": [1, 4, 9],
            "position_nm": [460, 116, 1095],
        }
    ]
    table = cli("evaluate", "labels.h5", "labels.h5", "--skeletons", "traced").stdout
    assert "VOI" in table and "31.3333" in table and f"Segment {BIG} joins the skeletons row2, row4" in table
    (row,) = csv.DictReader(
        cli("evaluate", "labels.h5", "--skeletons", "traced", "--csv").stdout.splitlines()
    )
    assert float(row["run_length_nm"]) == scores["run_length_nm"] and "voi" not in row


def test_a_few_stray_nodes_can_be_forgiven():
    assert volnet.evaluate("labels.h5", skeletons="traced", stray_nodes=1)["skeleton_mergers"] == 1
    scores = volnet.evaluate("labels.h5", skeletons="traced", stray_nodes=2)
    assert scores["run_length_nm"] == pytest.approx(RUN_LENGTH + 10 * 3**2 / 30)
    assert (scores["skeleton_splits"], scores["skeleton_mergers"]) == (3, 0)


@given(st.integers(0, 10**6))
def test_random_forests_score_as_by_the_definition(tmp_path_factory, seed):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("forest")
    labels = rng.integers(0, 9, (3, 4, 5)).astype(np.uint32)
    graph, ends = nx.Graph(), collections.defaultdict(set)
    for name in range(2):
        points = rng.uniform(0, (2.9, 4, 5.5), (12, 3)).round(2) * (1, 0.5, 1) + (0, 1.5 * name, 0)
        parents = [-1, *(rng.integers(1, at + 1) for at in range(1, 12))]
        lines = (f"{at} 0 {x} {y} {z} 1 {parents[at - 1]}\n" for at, (z, y, x) in enumerate(points * SIZE, 1))
        (folder / f"{name}.swc").write_text("".join(lines))
        for at in np.flatnonzero(points[:, 2] < 5 - 1e-9) + 1:
            id = labels[*(points[at - 1] + 1e-9).astype(int)]
            graph.add_node((name, at), id=id)
            ends[id].add(name)
            if (name, parents[at - 1]) in graph:
                length = np.linalg.norm((points[at - 1] - points[parents[at - 1] - 1]) * SIZE)
                graph.add_edge((name, at), (name, parents[at - 1]), length=length)
    squares = greatest = 0
    for piece in map(graph.subgraph, nx.connected_components(graph)):
        runs = collections.Counter()
        for a, b, length in piece.edges(data="length"):
            if (id := graph.nodes[a]["id"]) == graph.nodes[b]["id"] != 0 and len(ends[id]) == 1:
                runs[id] += length
        squares, greatest = (
            squares + sum(run**2 for run in runs.values()),
            greatest + piece.size("length") ** 2,
        )
    scores = volnet.evaluate(labels, skeletons=folder, voxel_size=SIZE, skeleton_unit="nm")
    assert scores["run_length_nm"] == pytest.approx(squares / graph.size("length"))
    assert scores["run_length_share"] == pytest.approx(squares / greatest)
    assert scores["skeleton_mergers"] == sum(len(names) > 1 for id, names in ends.items() if id)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.nml", nml()),
        (
            "a.NML",
            '\ufeff<?xml version="1.0"?>\r\n' + nml('<scale x="0.01" y="0.008" z="0.04" unit="micrometer"/>'),
        ),
        ("a.nml", nml("")),
        ("a.zip", nml()),
        ("a.k.zip", nml('<createdin version="5.1"/><scale x="10" y="8" z="40"/>', first=1)),
        ("a.k.zip", nml('<createdin version="5.1"/><nodes_0_based/><scale x="10" y="8" z="40"/>')),
        ("all.swc", "".join(swc(centres(y), 20 * y + 1) for y in ROWS)),
        ("all.swc", "".join(swc(centres(y) - np.divide(SIZE, 2), 20 * y + 1) for y in ROWS)),
    ],
    ids=["webknossos", "um", "no scale", "zip", "knossos", "knossos from 0", "one swc", "corners"],
)
def test_tracings_as_programs_save_them(name, text):
    path = Path("saved", name)
    path.parent.mkdir()
    Path("saved/._a.nml").write_bytes(b"\0")
    if name.endswith(".zip"):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("annotation.xml" if ".k." in name else "folder/a.nml", text)
            archive.writestr("__MACOSX/folder/._a.nml", "\0")
    else:
        path.write_text(text, encoding="utf-8")
    for given_as in (path, path.parent):
        assert volnet.evaluate("labels.h5", skeletons=given_as)["run_length_nm"] == pytest.approx(RUN_LENGTH)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (nml()[:-20], "damaged"),
        (nml().replace('target="10"', 'target="11"'), "node 11, which it lacks"),
        (nml().replace(' x="103"', ""), "lacks 'x'"),
        (nml('<scale x="10" y="8" z="40" unit="parsec"/>'), "no voxel size"),
        ("<things/>", "holds no skeletons"),
        (nml('<scale x="1" y="1" z="1"/>'), "33 of the 33 nodes"),
    ],
    ids=range(6),
)
def test_a_broken_tracing_is_refused(text, message):
    Path("a.nml").write_text(text)
    with pytest.raises(volnet.InputError, match=message):
        volnet.evaluate("labels.h5", skeletons="a.nml")


@pytest.mark.parametrize(("unit", "nm"), [("um", 1000), ("voxels", SIZE)])
@pytest.mark.parametrize("offset", [OFFSET, (0, 0, 0)])
def test_another_unit_is_noticed(cli, unit, nm, offset):
    volnet.write_volume("moved.h5", volnet.read_volume("labels.h5"), voxel_size=SIZE, offset=offset)
    for y in ROWS:
        Path(f"traced/row{y}.swc").write_text(swc((centres(y) - OFFSET + offset) / nm))
    assert f"--skeleton-unit {unit}" in cli("evaluate", "moved.h5", "--skeletons", "traced", code=2).output
    scores = volnet.evaluate("moved.h5", skeletons="traced", skeleton_unit=unit)
    assert scores["run_length_nm"] == pytest.approx(RUN_LENGTH)


def test_without_a_voxel_size_nothing_is_in_nm():
    for y in ROWS:
        Path(f"traced/row{y}.swc").write_text(swc((centres(y) - OFFSET) / SIZE))
    scores = volnet.evaluate(volnet.read_volume("labels.h5"), skeletons="traced")
    assert (scores["run_length_nm"], scores["run_length_voxels"]) == (None, pytest.approx(RUN_LENGTH / 10))


def test_a_part_is_scored_only_if_it_is_asked_for(cli):
    volnet.convert("labels.h5", "part.h5", region=":,:,:3")
    said = cli("evaluate", "part.h5", "--skeletons", "traced", code=2).output
    mask = np.broadcast_to(np.arange(11) < 3, (2, 5, 11))
    for name, options in (("part.h5", {"region": said.split()[-1]}), ("labels.h5", {"mask": mask})):
        scores = volnet.evaluate(name, skeletons="traced", **options)
        assert [scores[key] for key in ("run_length_nm", "run_length_share", "nodes_outside")] == [20, 1, 24]
    assert "Give the TRUTH" in cli("evaluate", "labels.h5", code=2).output
    assert (
        "--iou is for true"
        in cli("evaluate", "labels.h5", "--skeletons", "traced", "--iou", 1, code=2).output
    )


def test_of_a_huge_volume_only_the_traced_places_are_read(monkeypatch):
    import h5py

    with h5py.File("huge.h5", "w") as file:
        stored = file.create_dataset("labels", (5000, 9000, 9000), "u8", chunks=(8, 32, 32))
        stored[7, 8, 9] = stored[4000, 8, 8009] = 5
    Path("far.swc").write_text(swc(np.array([[7, 8, 9], [4000, 8, 8009]]) * 10 + 5))
    voxels, read = [], StoredVolume._read
    monkeypatch.setattr(StoredVolume, "_read", lambda self, box: voxels.append(box.size) or read(self, box))
    scores = volnet.evaluate("huge.h5", skeletons="far.swc", voxel_size=10)
    assert scores["run_length_nm"] == pytest.approx(10 * np.hypot(3993, 8000)) and voxels == [1, 1]


@pytest.mark.parametrize("truth", [[], ["truth.h5"]])
def test_affinities_get_a_run_length_at_each_threshold(cli, truth):
    labels = np.broadcast_to(np.uint32([1, 1, 2, 2, 3])[:, None], (2, 5, 11))
    affinities = np.maximum(volnet.affinities_from_labels(labels), 0.3)
    affinities[2, :, :, 6] = 0.6
    volnet.write_volume("truth.h5", labels, voxel_size=SIZE, offset=OFFSET)
    volnet.write_volume("affinities.h5", affinities, voxel_size=SIZE, offset=OFFSET)
    words = ["evaluate", "affinities.h5", *truth, "--skeletons", "traced", "--layout", "volnet"]
    words += ["--method", "components", "--threshold", "0.2,0.5,0.7"]
    scores = json.loads(cli(*words, "--json").stdout)
    assert [row["run_length_nm"] for row in scores["sweep"]] == pytest.approx([0, 100, 41])
    assert (scores["best_threshold"], scores["run_length_share"]) == (0.5, 1)
    assert "Run length (nm)" in cli(*words, "--report", "page.html").stdout
    assert "100.0% of the greatest" in Path("page.html").read_text(encoding="utf-8")
