"""SWC as people save it, and precomputed skeletons."""

import gzip
import json

import numpy as np
import pytest

from volnet import InputError
from volnet.objects.sharded import Sharding
from volnet.objects.skeletons import precomputed, swc
from volnet.objects.skeletons.files import read_skeletons
from volnet.objects.skeletons.skeleton import Skeleton

FORK = Skeleton(
    np.array([[3, 2, 1], [3, 2, 5.5], [3, 5, 5.5], [7, 2, 5.5], [9, 9, 9]]),
    np.array([[0, 1], [1, 2], [1, 3]]),
    np.array([2, 1.5, 1, 1, 4]),
)
CLEAN = "1 0 1 2 3 2 -1\n2 0 5.5 2 3 1.5 1\n3 0 5.5 5 3 1 2\n4 0 5.5 2 7 1 2\n5 0 9 9 9 4 -1\n"
ROWS = np.loadtxt(CLEAN.splitlines())


def described(skeleton):
    points = [(*vertex, radius) for vertex, radius in zip(skeleton.vertices, skeleton.radii, strict=True)]
    return sorted(points), sorted((points[a], points[b]) for a, b in skeleton.edges)


def test_what_a_skeleton_measures():
    assert (FORK.cable_length, FORK.branch_points, FORK.pieces.tolist()) == (11.5, 1, [0, 0, 0, 0, 1])


@pytest.mark.parametrize(
    "content",
    [
        swc.encode(FORK, "nm"),
        ("# µm\n\n" + CLEAN).replace("\n", "\r\n").encode("utf-8-sig"),
        ("# µm\n" + CLEAN).replace("\n", "\r").encode("latin-1"),
        *(CLEAN.replace(" ", mark).encode() for mark in ("\t", ",", ", ", "   ", " \t ")),
        *(CLEAN.replace(" ", mark).replace(".", ",").encode() for mark in (";", "\t", " ")),
        ("My neuron\nn,type,x,y,z,radius,parent\n" + CLEAN.replace(" ", ",") + ",,,,,,\n").encode(),
        "".join(f"  {line} 0 7 # soma\n" for line in CLEAN.splitlines()[::-1]).encode(),
        CLEAN.replace("-1", "0").encode(),
        CLEAN.replace("2 -1", "2 1").replace("4 -1", "4 NA").encode(),
        "\n".join(" ".join(f"{value:.6e}" for value in row) for row in ROWS).encode(),
        "\n".join(f"{n - 1:g} 0 {x} {y} {z} {r} {max(p - 1, -1):g}" for n, _, x, y, z, r, p in ROWS).encode(),
        (
            "# OFFSET 10 20 30\n"
            + "\n".join(f"{n} 0 {x - 10} {y - 20} {z - 30} {r} {p}" for n, _, x, y, z, r, p in ROWS)
        ).encode(),
    ],
)
def test_swc_as_people_save_it(tmp_path, content):
    (tmp_path / "a.SWC").write_bytes(content)
    (tmp_path / "._a.swc").write_bytes(b"\0\5")
    ((name, skeleton),) = read_skeletons(tmp_path)
    assert (name, described(skeleton)) == ("a", described(FORK))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "6 0 1 2", r":6: .* is no line of SWC"),
        (CLEAN + "6 0 1 nan 2 1 5", r":6: .* is no line of SWC"),
        (CLEAN + "6.5 0 1 1 2 1 5", r":6: .* is no line of SWC"),
        (CLEAN + "5 0 1 1 2 1 4", r":6: an earlier node has the id 5"),
        (CLEAN + "6 0 1 1 2 1 8", r":6: the parent 8 is no node"),
        ("# nothing\n", "has no nodes"),
    ],
)
def test_broken_swc_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "a.swc").write_text(text)
    with pytest.raises(InputError, match=message):
        swc.read_swc(tmp_path / "a.swc")


def test_precomputed_skeletons_of_other_programs(tmp_path):
    attributes = [
        {"id": "kind", "data_type": "uint8", "num_components": 2},
        *precomputed.INFO["vertex_attributes"],
    ]
    info = {"@type": precomputed.TYPE, "vertex_attributes": attributes}
    (folder := tmp_path / "traced").mkdir()
    (tmp_path / "info").write_text('{"skeletons": "traced"}')
    (folder / "info").write_text(json.dumps(info | {"transform": [2, 0, 0, 10, 0, 2, 0, 20, 0, 0, 2, 30]}))
    content = precomputed.encode(FORK)
    content = content[:-20] + bytes(10) + content[-20:]
    (folder / "10").write_bytes(content)
    (folder / "9.gz").write_bytes(gzip.compress(content))
    moved = described(Skeleton(2 * FORK.vertices + (30, 20, 10), FORK.edges, 2 * FORK.radii))
    assert [(name, described(each)) for name, each in read_skeletons(tmp_path)] == [
        ("9", moved),
        ("10", moved),
    ]
    (folder / "10").write_bytes(content[:30])
    with pytest.raises(InputError, match="cannot be read as precomputed skeletons"):
        list(read_skeletons(folder))


@pytest.mark.parametrize("bits", [0, 5])
def test_tensorstore_finds_every_id_in_our_shards(tmp_path, bits):
    ids = np.unique(
        np.random.default_rng(0).integers(1, 2**64, 200, np.uint64) >> np.arange(200, dtype="u8") % 60
    )
    sharding = Sharding(bits, 2)
    (tmp_path / "info").write_text(json.dumps(precomputed.INFO | {"sharding": sharding.spec}))
    for shard in range(2**bits):
        own = ids[sharding.shards(ids) == shard]
        named = [
            precomputed.encode(Skeleton(FORK.vertices, FORK.edges, FORK.radii + int(i) % 99)) for i in own
        ]
        data = [b"before" + each for each in named]
        head, tail = sharding.frame(own, list(map(len, data)), list(map(len, named)))
        (tmp_path / sharding.name(shard)).write_bytes(b"".join([head, *data, tail]))
    found = {int(name): skeleton.radii[0] for name, skeleton in read_skeletons(tmp_path)}
    assert found == {label: 2 + label % 99 for label in ids.tolist()}
