"""What `evaluate` does with data as people have it: the right score, or a refusal whose advice works."""

import csv
import json
import re
import shlex
import tracemalloc

import h5py
import numpy as np
import pytest
from affinity_samples import NEAREST, blurred, cells

from volnet import InputError, affinities_from_labels, evaluate, read_volume, write_volume

TRUTH = cells((16, 40, 44), 12)


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, array, **attrs):
        with h5py.File(name, "w") as file:
            file.create_dataset("main", data=array).attrs.update(attrs)
        return name

    return write


@pytest.fixture
def scores(cli):
    return lambda *arguments: json.loads(cli("evaluate", *arguments, "--json").stdout)


@pytest.fixture
def stamped(save):
    """Affinities whose stated threshold is far from the best."""
    levels = blurred(affinities_from_labels(TRUTH), noise=0.5)
    return save("edges.h5", levels, offsets=NEAREST, threshold=0.123), save("truth.h5", TRUTH)


@pytest.mark.parametrize("options", ["", "--threshold 0.8", "--min-size 50", "--method watershed"])
def test_the_headline_is_what_segment_gives(cli, scores, stamped, options):
    cli("segment", stamped[0], "labels.h5", *options.split())
    report, expected = scores(*stamped, *options.split()), scores("labels.h5", stamped[1])
    del expected["options"]
    assert {key: report[key] for key in expected} == expected
    assert [row["voi"] for row in report["sweep"] if row["headline"]] == [pytest.approx(expected["voi"])]


def test_the_best_threshold_is_shown_only_as_such(cli, scores, stamped, tmp_path):
    report = scores(*stamped, "--report", "a.html")
    best = min(report["sweep"], key=lambda row: row["voi"])
    assert report["threshold"] == 0.123 and report["voi"] > best["voi"] + 0.5
    table, page = cli("evaluate", *stamped).stdout, (tmp_path / "a.html").read_text()
    assert f"{report['best_threshold']:g} best on this truth" in table
    assert re.search(rf"at threshold 0.123:\n.*\n.*\nVOI +{report['voi']:.4f}", table)
    assert f"<dt>VOI</dt><dd>{report['voi']:.4f}" in page and "<dt>Threshold</dt><dd>0.123" in page
    rows = list(csv.DictReader(cli("evaluate", *stamped, "--csv").stdout.splitlines()))
    marked = [[float(row["threshold"]) for row in rows if row[key] == "True"] for key in ("headline", "best")]
    assert marked == [[0.123], [report["best_threshold"]]]
    assert scores(*stamped, "--threshold", "0.7,0.2,0.5")["threshold"] == 0.2


def test_where_segment_asks_for_a_threshold_there_is_a_sweep_and_no_headline(cli, scores, stamped):
    median = "--quantile", "0.5"
    assert "volnet evaluate" in cli("segment", stamped[0], "labels.h5", *median, code=2).stderr
    assert "needs a --threshold" in cli("evaluate", *stamped, *median, "--report", "a.html").stdout
    report = scores(*stamped, *median)
    assert (report["voi"], report["threshold"], report["options"]["quantile"]) == (None, None, 0.5)
    cli("segment", stamped[0], "labels.h5", *median, "--threshold", report["best_threshold"])
    assert scores("labels.h5", stamped[1])["voi"] == pytest.approx(min(row["voi"] for row in report["sweep"]))


@pytest.mark.parametrize("part", [np.s_[:15, :, :], np.s_[2:14, 3:, 1:40]])
def test_a_prediction_that_covers_part_of_the_truth_is_refused(cli, scores, save, part):
    found, placed = cells(TRUTH.shape, 12, seed=1), {"resolution": (1, 1, 1), "offset": (0, 0, 0)}
    name = save("a part.h5", found[part], resolution=(1, 1, 1), offset=[each.start or 0 for each in part])
    message = cli("evaluate", name, save("truth.h5", TRUTH, **placed), code=2).stderr
    assert f"covers only {100 * found[part].size / found.size:.3g}%" in message
    right = evaluate(found[part], TRUTH[part])["voi"]
    assert scores(name, "truth.h5", *shlex.split(message.partition("part, give")[2]))["voi"] == right

    inside = np.zeros(TRUTH.shape, np.uint8)  # nothing that would be scored is left out
    inside[part] = 1
    assert scores(name, "truth.h5", "--mask", save("mask.h5", inside, **placed))["voi"] == right
    assert scores(name, save("sparse.h5", TRUTH * inside, **placed))["voi"] == right


def balls():
    ids, grid = np.zeros((24, 48, 48), np.uint16), np.moveaxis(np.indices((24, 48, 48)), 0, -1)
    for number, cell in enumerate(np.ndindex(2, 4, 4), 1):
        ids[np.square(grid - np.array(cell) * 12 - 6).sum(-1) <= 9 + number % 9] = number
    return ids


def test_masks_and_markers_are_read_as_meant_by_the_command_and_the_function(scores, save):
    ids = balls()
    mask, classes = np.uint8(ids > 0) * 255, np.where(ids > 16, 2, ids > 0)
    marked = np.where(np.arange(48) < 24, ids.astype(np.int16), -1)
    for found, truth, options, objects in [
        (ids, mask, {}, 32),
        (mask, ids, {}, 32),
        (mask, mask, {}, 32),
        (ids, marked, {}, 16),
        (ids, np.where(marked < 0, np.nan, ids), {}, 16),
        (ids, np.where(marked < 0, 99, ids), {"ignore_ids": [99]}, 16),
        (ids, classes, {"foreground": [2]}, 16),
    ]:
        flags = [f"--{key.replace('_', '-')}={value[0]}" for key, value in options.items()]
        report = scores(save("found.h5", found), save("truth.h5", truth), "--worst", 0, *flags)
        assert (report["voi"], report["objects"]) == (0, objects)
        assert report == evaluate(found, truth, **options) and options.items() <= report["options"].items()


@pytest.mark.parametrize("blocks", [[], ["--block", "12,24,24"]])
def test_the_headline_leaves_a_background_0_as_segment_does(cli, scores, save, blocks):
    levels = blurred(affinities_from_labels(balls()), noise=0.03)
    cli("segment", save("edges.h5", levels, offsets=NEAREST), "labels.h5")
    assert (read_volume("labels.h5") == 0).mean() > 0.5
    truth = save("truth.h5", balls() + 1)  # so that the background is scored
    report, expected = scores("edges.h5", truth, *blocks), scores("labels.h5", truth)
    assert [report[key] for key in ("voi", "unlabelled")] == [expected[key] for key in ("voi", "unlabelled")]
    assert evaluate(levels, balls() + 1)["voi"] == expected["voi"]


def test_an_image_is_neither_truth_nor_prediction(cli, scores, save):
    membrane = 255 - blurred(affinities_from_labels(TRUTH)).min(axis=0)
    names = save("map.h5", membrane), save("truth.h5", TRUTH)
    assert "looks like an image" in cli("evaluate", *names[::-1], code=2).stderr
    assert "--layout boundary" in cli("evaluate", *names, code=2).stderr
    assert "--layout boundary" in cli("evaluate", save("floats.h5", membrane / 255), names[1], code=2).stderr
    assert min(row["voi"] for row in scores(*names, "--layout", "boundary")["sweep"]) < 1
    assert scores(*names, "--trust-labels")["segments"] == len(np.unique(membrane))


@pytest.mark.parametrize(
    ("turn", "named"),
    [
        (lambda ids: ids[:, ::-1], "flipped along y"),
        (lambda ids: ids[::-1], "flipped along z"),
        (lambda ids: ids.swapaxes(1, 2), "transposed in y and x"),
    ],
)
def test_a_truth_that_lies_the_other_way_round_is_refused(turn, named):
    truth = cells((30, 40, 40), 40)
    for prediction in (truth, affinities_from_labels(truth)):
        with pytest.raises(InputError, match=f"{named} against.*--trust-labels"):
            evaluate(prediction, turn(truth))
    assert evaluate(truth, turn(truth), trust_labels=True)["voi"] > 1
    assert evaluate(cells(truth.shape, 40, seed=1), turn(truth))["voi"] > 1  # merely poor


def test_an_object_that_the_prediction_lacks_is_counted(cli, save):
    found = TRUTH * (TRUTH != 3)
    report = evaluate(found, TRUTH)
    assert (report["missed"], report["unlabelled"]) == (1, (TRUTH == 3).mean())
    table = cli("evaluate", save("found.h5", found), save("truth.h5", TRUTH)).stdout
    assert re.search("Missed objects +1\n", table)


@pytest.mark.parametrize("dense", [np.s_[:], np.s_[:, 2:30, 98:]], ids=["all over", "beside the samples"])
def test_an_id_for_each_voxel_stays_within_the_memory_or_is_refused(cli, scores, save, dense):
    truth = np.arange(1, 5, dtype=np.uint32).repeat(32) * np.ones((8, 128, 1), np.uint32)
    truth = np.tile(truth, (1, 1, 4))
    found = truth.copy()
    found[dense] = 10 + np.arange(found[dense].size).reshape(found[dense].shape)
    arguments = save("found.h5", found), save("truth.h5", truth), "--trust-labels", "--memory"
    scores("truth.h5", "truth.h5")  # the kernels are loaded

    def peak(memory, code):
        tracemalloc.start()
        try:
            return cli("evaluate", *arguments, memory, code=code), tracemalloc.get_traced_memory()[1] >> 20
        finally:
            tracemalloc.stop()

    refusal, held = peak("24M", 2)
    assert "pairs of overlapping ids" in refusal.stderr and held <= 12
    enough = int(re.search(r"--memory (\d+)M", refusal.stderr)[1])
    result, held = peak(f"{enough}M", 0)
    assert held <= enough / 2 and re.search(f"Segments +{len(np.unique(found))}\n", result.stdout)


def test_a_dataset_that_declares_too_many_voxels_is_refused(cli, save):
    with h5py.File("vast.h5", "w") as file:
        file.create_dataset("main", (10**6,) * 3, np.uint8, chunks=(8, 8, 8))
    for line in ("evaluate vast.h5 vast.h5", "view vast.h5 --png a.png"):
        assert "limit" in cli(*line.split(), code=2).stderr


def test_a_swap_of_affinities_and_truth_is_named(cli, stamped):
    assert "Name the prediction first" in cli("evaluate", *stamped[::-1], code=2).stderr


@pytest.mark.parametrize("taken", ["edges.h5", "truth.h5", "mask.h5", "box.h5", "raw.h5"])
@pytest.mark.parametrize(("option", "link"), [("--report", "out.html"), ("--save-zalis", "out.h5")])
def test_no_output_replaces_an_input(cli, stamped, tmp_path, taken, option, link):
    for name in ("mask.h5", "box.h5", "raw.h5"):
        write_volume(name, np.ones(TRUTH.shape, np.uint8))
    before = read_volume(taken)
    (tmp_path / link).symlink_to(taken)
    others = "--mask", "mask.h5", "--region-of", "box.h5", "--raw", "raw.h5", "--report", "a.html"
    assert "input" in cli("evaluate", *stamped, *others, option, link, "--overwrite", code=2).stderr
    np.testing.assert_array_equal(read_volume(taken), before)
