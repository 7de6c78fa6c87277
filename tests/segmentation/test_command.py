import csv

import numpy as np
import pytest
from affinity_samples import LONG, NEAREST, blurred, cells, save

from volnet import affinities_from_labels, read_volume, segment
from volnet.segmentation.methods import METHODS
from volnet.volumes import open_volume


@pytest.fixture
def levels(tmp_path, monkeypatch):
    """Six channels of noisy affinities, also saved as a.h5 in the working folder."""
    monkeypatch.chdir(tmp_path)
    levels = blurred(affinities_from_labels(cells(), offsets=LONG), noise=0.4)
    save("a.h5", levels, offsets=LONG, resolution=(8, 4, 4), offset=(80, 0, 40))
    return levels


def expected(levels, **options):
    return segment(levels, offsets=LONG, voxel_size=(8, 4, 4), **options)


def test_a_region_keeps_its_place_and_voxel_size(cli, levels):
    result = cli("segment", "a.h5", "new/é l.h5", "--region", "2:9,:,5:30")
    assert not result.stdout
    np.testing.assert_array_equal(read_volume("new/é l.h5"), expected(levels[:, 2:9, :, 5:30]))
    with open_volume("new/é l.h5") as labels:
        assert (labels.info.dtype, labels.info.voxel_size, labels.info.offset) == (
            "uint32",
            (8, 4, 4),
            (96, 0, 60),
        )
    cli("segment", "a.h5", "again.h5", "--region-of", "new/é l.h5")
    np.testing.assert_array_equal(read_volume("again.h5"), read_volume("new/é l.h5"))


def test_options_reach_the_method(cli, levels):
    cli(
        "segment",
        "a.h5",
        "m.h5",
        "--method",
        "mutex",
        "--bias",
        "-0.2",
        "--strides",
        "1,2,2",
        "--min-size",
        9,
    )
    np.testing.assert_array_equal(
        read_volume("m.h5"), expected(levels, method="mutex", bias=-0.2, strides=(1, 2, 2), min_size=9)
    )
    cli("segment", "a.h5", "q.h5", "--quantile", 0.25, "--long-range", "--fragments-per-section")
    np.testing.assert_array_equal(
        read_volume("q.h5"), expected(levels, quantile=0.25, long_range=True, fragments_per_section=True)
    )


def test_the_files_method_and_threshold_are_the_defaults(cli, levels):
    save("b.h5", levels, offsets=LONG, method="components", threshold=0.9)
    cli("segment", "b.h5", "stated.h5")
    np.testing.assert_array_equal(
        read_volume("stated.h5"), expected(levels, method="components", threshold=0.9)
    )


def test_a_coarser_mask_is_resampled(cli, levels):
    coarse = cells((6, 15, 17), 3) > 1
    save("mask.h5", coarse, resolution=(16, 8, 8), offset=(80, 0, 40))
    cli("segment", "a.h5", "l.h5", "--mask", "mask.h5")
    np.testing.assert_array_equal(
        read_volume("l.h5"), expected(levels, mask=np.kron(coarse, np.ones((2, 2, 2))))
    )


def test_a_repeat_does_nothing_and_a_stale_result_is_refused(cli, levels):
    command = "segment", "a.h5", "l.h5", "--save-graph", "g.csv", "--save-fragments", "l.h5:/fragments"
    cli(*command)
    assert "Segmenting" not in cli(*command, "--threads", 1).stderr
    assert "--overwrite" in cli(*command, "--threshold", 0.6, code=2).stderr
    save("a.h5", levels[:, ::-1], offsets=LONG, resolution=(8, 4, 4), offset=(80, 0, 40))
    assert "--overwrite" in cli(*command, code=2).stderr
    np.testing.assert_array_equal(read_volume("l.h5:/main"), expected(levels))
    cli(*command, "--overwrite")
    np.testing.assert_array_equal(read_volume("l.h5:/main"), expected(levels[:, ::-1]))


@pytest.mark.parametrize("scoring", [{}, {"quantile": 0.75}])
def test_one_pass_serves_several_thresholds_and_a_saved_graph_any_other(cli, levels, scoring):
    saving = "--save-fragments", "f.h5", "--save-graph", "g.csv", *(f"--{k}={v}" for k, v in scoring.items())
    cli("segment", "a.h5", "l_{threshold}.h5", "--threshold", "0.7,0.5", "--threshold", "0.85", *saving)
    for threshold in (0.5, 0.7, 0.85):
        np.testing.assert_array_equal(
            read_volume(f"l_{threshold}.h5"), expected(levels, threshold=threshold, **scoring)
        )
    for threshold, size in ((0.2, 0), (0.8, 200)):
        cli(
            "segment",
            "--fragments",
            "f.h5",
            "--graph",
            "g.csv",
            "--threshold",
            threshold,
            "--min-size",
            size,
            "r.h5",
            "--overwrite",
        )
        np.testing.assert_array_equal(
            read_volume("r.h5"), expected(levels, threshold=threshold, min_size=size, **scoring)
        )


def test_python_takes_several_thresholds_and_cuts_a_saved_graph(levels):
    both = expected(levels, threshold=[0.85, 0.5])
    assert list(both) == [0.85, 0.5] and list(expected(levels, threshold=[0.5])) == [0.5]
    segment("a.h5", "l_{threshold}.h5", threshold=[0.85, 0.5], save_fragments="f.h5", save_graph="g.csv")
    segment(output="r_{threshold}.h5", threshold=[0.85, 0.5], fragments="f.h5", graph="g.csv")
    for threshold, labels in both.items():
        np.testing.assert_array_equal(labels, expected(levels, threshold=threshold))
        for name in ("l", "r"):
            np.testing.assert_array_equal(read_volume(f"{name}_{threshold}.h5"), labels)


def test_a_new_revision_of_a_method_makes_its_labels_stale(cli, levels, monkeypatch):
    cli("segment", "a.h5", "l.h5")
    monkeypatch.setattr(METHODS["agglomerate"], "revision", 2)
    assert "--overwrite" in cli("segment", "a.h5", "l.h5", code=2).stderr


def test_the_graph_names_the_users_64_bit_fragments_and_where_they_meet(cli, levels, tmp_path):
    ids = np.array([0, 2**24, 2**24 + 1, 2**32 + 1, 2**53, 2**53 + 1, 2**64 - 2], np.uint64)
    fragments = ids[cells(count=6, seed=5)]
    save("f.h5", fragments)
    cli("segment", "a.h5", "l.h5", "--fragments", "f.h5", "--save-graph", "g.csv", "--threshold", 1)
    assert read_volume("l.h5").max() == 6
    rows = list(csv.DictReader((tmp_path / "g.csv").read_text().splitlines()))
    assert [row["merge_order"] for row in rows] == [*"12345", *[""] * (len(rows) - 5)]
    for row in rows:
        at = np.array([int(row[axis]) for axis in "zyx"])
        sides = [{int(fragments[*at]), int(fragments[*(at + step)])} for step in NEAREST]
        assert {int(row["a"]), int(row["b"])} in sides
    cli("segment", "--fragments", "f.h5", "--graph", "g.csv", "--threshold", rows[2]["merge_score"], "r.h5")
    assert read_volume("r.h5").max() == 4


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text.replace("volnet_graph_1_", "volnet_graph_2_"), "format version 2"),
        (lambda text: text[:-25], "damaged or cut short"),
        (lambda text: text.replace("\n1,", "\n99999,"), "do not meet"),
        (lambda text: "a,b\n1,2\n", "not a graph"),
        (lambda text: "", "not a graph"),
    ],
)
def test_a_wrong_graph_is_refused(cli, levels, tmp_path, spoil, message):
    cli("segment", "a.h5", "l.h5", "--save-fragments", "f.h5", "--save-graph", "g.csv")
    (tmp_path / "g.csv").write_text(spoil((tmp_path / "g.csv").read_text()))
    assert message in cli("segment", "--fragments", "f.h5", "--graph", "g.csv", "r.h5", code=2).stderr
    assert not list(tmp_path.glob("r.h5*"))


def test_too_many_segments_for_the_type_are_refused(cli, levels, tmp_path):
    save("weak.h5", np.full((3, 7, 100, 100), 9, np.uint8))
    result = cli("segment", "weak.h5", "l.h5", "--method", "components", "--dtype", "uint16", code=2)
    assert "70000 segments" in result.stderr and not list(tmp_path.glob("l.h5*"))
    cli("segment", "weak.h5", "l.h5", "--method", "components")
    assert read_volume("l.h5").max() == 70_000


def test_an_assumed_layout_is_announced_and_checked(cli, levels):
    right = segment(levels[:3])
    save("xyz.h5", levels[2::-1])
    assert "Give --layout znn" in cli("segment", "xyz.h5", "wrong.h5", code=2).stderr
    assert "layout" not in cli("segment", "xyz.h5", "l.h5", "--layout", "znn").stderr
    cli("segment", "xyz.h5", "o.h5", "--offsets", "[[0, 0, -1], [0, -1, 0], [-1, 0, 0]]")
    levels[2::-1].tofile("znn.bin")
    np.array(levels[:3].shape[::-1], "<u4").tofile("znn.bin.size")
    said = cli("segment", "znn.bin", "raw.h5").stderr
    assert "read in the znn layout" in said and "Warning" not in said
    for name in ("l.h5", "o.h5", "raw.h5"):
        np.testing.assert_array_equal(read_volume(name), right)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.h5", "Give AFFINITIES and OUTPUT"),
        ("--graph g.csv l.h5", "--fragments, --graph and only OUTPUT"),
        ("a.h5 l.h5 --threshold 0.3,0.4", "Put {threshold} in its name"),
        ("a.h5 l.h5 --threshold high", "Give a number"),
        ("a.h5 l.h5 --offsets 1,2,3,4", "cannot read the offsets"),
        ("a.h5 l.h5 --method mutex --save-graph g.csv", "option of --method agglomerate"),
        ("a.h5 l.h5 --save-fragments l.h5", "a name of their own"),
        ("a.h5 l.h5 --save-graph a.h5 --overwrite", "is not a graph"),
        ("a.h5 a.h5 --overwrite", "also the input"),
        ("a.h5 l.h5 --save-graph a.h5/g.csv", "cannot be written"),
        ("a.h5@c=0 l.h5 --layout znn", "one value for each voxel"),
    ],
)
def test_bad_usage_is_refused_before_any_work(cli, levels, tmp_path, arguments, message):
    said = cli("segment", *arguments.split(), code=2).stderr
    assert message in said and "Segmenting" not in said
    assert [path.name for path in tmp_path.iterdir()] == ["a.h5"]


def test_neither_command_imports_torch(levels, imports_torch):
    assert not imports_torch("segment", "a.h5", "l.h5")
    assert not imports_torch("evaluate", "a.h5", "l.h5", "--threshold", "0.5")
