import csv
import json

import h5py
import numpy as np
import pytest
from affinity_samples import NEAREST, blurred, cells

from volnet import affinities_from_labels, evaluate, read_volume, zalis
from volnet.metrics import segments as scoring
from volnet.volumes import open_volume

INNER = np.s_[2:10, 3:25, 4:30]


@pytest.fixture
def data(tmp_path, monkeypatch):
    """A file in CREMI's padded layout: the truth is smaller than the rest, and placed by its offset in nm."""
    monkeypatch.chdir(tmp_path)
    truth = cells().astype(np.uint64) + np.uint64(2**64 - 20)
    arrays = {
        "labels": cells(count=11),
        "affinities": blurred(affinities_from_labels(truth), noise=0.5),
        "truth": truth[INNER],
        "mask": (cells(count=3, seed=2) > 1).astype(np.uint8),
    }
    with h5py.File("d.h5", "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array).attrs["resolution"] = (40, 4, 4)
        file["truth"].attrs["offset"] = (80, 12, 16)
        file["affinities"].attrs["offsets"] = NEAREST
    return arrays


def scores(cli, *arguments):
    return json.loads(cli("evaluate", *arguments, "--json").stdout)


def test_the_truth_is_placed_by_its_offset(cli, data):
    report = scores(cli, "d.h5:/labels", "d.h5:/truth")
    expected = evaluate(data["labels"][INNER], data["truth"], worst=5)
    assert report["voi"] == expected["voi"] > 0
    split = report["worst_splits"][0]
    assert split["object"] == expected["worst_splits"][0]["object"] > 2**63
    assert data["labels"][*split["position"]] == split["segments"][1]
    assert split["position_nm"] == list(np.multiply(split["position"], (40, 4, 4)))


@pytest.mark.parametrize("prediction", ["labels", "affinities"])
def test_the_function_takes_names_and_arrays_with_every_option(cli, data, tmp_path, prediction):
    printed = scores(cli, f"d.h5:/{prediction}", "d.h5:/truth", "--region", "3:9,:,:", "--block", "4,9,9")
    assert evaluate(f"d.h5:/{prediction}", "d.h5:/truth", region="3:9,:,:", block=(4, 9, 9)) == printed
    arrays = data[prediction][..., *INNER], data["truth"]
    drawn = evaluate(
        *arrays, region="1:7,:,:", voxel_size=(40, 4, 4), report="a.html", raw=data["mask"][INNER]
    )
    assert drawn["voi"] == printed["voi"] and len(drawn["worst_splits"]) == len(printed["worst_splits"])
    assert "<img" in (tmp_path / "a.html").read_text(encoding="utf-8")


def test_region_mask_tolerance_and_sections(cli, data):
    options = "--region", "0:6,:,10:", "--mask", "d.h5:/mask", "--tolerance", 6, "--per-section", "--worst", 0
    box = np.s_[2:6, 3:25, 10:30]
    report = scores(cli, "d.h5:/labels", "d.h5:/truth", *options)
    expected = evaluate(
        data["labels"][box],
        data["truth"][:4, :, 6:],
        mask=data["mask"][box],
        tolerance=6,
        voxel_size=(40, 4, 4),
        per_section=True,
    )
    shaping = {"tolerance": 6, "per_section": True, "voxel_size": [40, 4, 4]}
    assert expected.pop("options") == shaping | {"mask": True}
    assert report.pop("options") == shaping | {"mask": "d.h5:/mask", "region": "2:6,3:25,10:30"}
    assert report == expected
    for form in ([], ["--csv"]):
        printed = cli("evaluate", "d.h5:/labels", "d.h5:/truth", *options, *form).stdout
        assert "tolerance=6.0; per_section;" in printed and "mask=d.h5:/mask" in printed
    assert (
        scores(cli, "d.h5:/labels", "d.h5:/mask", "--region-of", "d.h5:/truth")["voxels"]
        == data["mask"][INNER].sum()
    )


def test_the_table_and_the_csv_show_the_same_scores(cli, data):
    names = "d.h5:/affinities", "d.h5:/truth", "--threshold", "0.1,0.5,0.9"
    report, table = scores(cli, *names), cli("evaluate", *names).stdout
    assert f"{report['threshold']:g} *" in table and f"{report['voi_split']:.4f}" in table
    assert str(report["zalis"]["constrained"]["fp"]) in table
    rows = list(csv.DictReader(cli("evaluate", *names, "--csv").stdout.splitlines()))
    assert [float(row["voi"]) for row in rows] == [row["voi"] for row in report["sweep"]]
    assert len(cli("evaluate", "d.h5:/labels", "d.h5:/truth", "--csv").stdout.splitlines()) == 2


@pytest.mark.parametrize("form", ["plain", "constrained"])
def test_zalis_weights_are_saved_in_place(cli, data, form):
    command = "d.h5:/affinities", "d.h5:/truth", "--save-zalis", "w.h5", "--zalis-form", form
    report = scores(cli, *command)
    expected = zalis(data["affinities"][:, *INNER], data["truth"], form == "constrained")
    assert report["zalis"][form]["rand_error"] == expected.rand_error
    np.testing.assert_array_equal(read_volume("w.h5"), [*expected.merger, *expected.splitter])
    with open_volume("w.h5") as weights:
        assert weights.info.offset == (80, 12, 16)
    assert scores(cli, *command) == report
    assert "--overwrite" in cli("evaluate", *command, "--per-section", code=2).stderr


def test_zalis_per_section_sums_the_sections(cli, data):
    report = scores(cli, "d.h5:/affinities", "d.h5:/truth", "--per-section")
    sections = [zalis(data["affinities"][:, *INNER][1:, z], truth) for z, truth in enumerate(data["truth"])]
    assert report["zalis"]["plain"]["fp"] == sum(section.fp for section in sections)
    assert report["zalis"]["plain"]["rand_error"] == pytest.approx(
        np.mean([each.rand_error for each in sections])
    )
    assert [edges["offset"] for edges in report["edges"]] == [[0, -1, 0], [0, 0, -1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("d.h5:/labels d.h5:/truth --threshold 0.5", "holds labels"),
        ("d.h5:/labels d.h5:/affinities", "3 channels"),
        ("d.h5:/labels d.h5:/truth --region 0:2,:,:", "none of 0:2"),
        ("d.h5:/labels d.h5:/truth --tolerance 1000", "nothing to score"),
        ("d.h5:/labels d.h5:/truth --tolerance -1", "Give a number of 0 or more"),
        ("d.h5:/labels d.h5:/truth --json --csv", "Give one"),
        ("d.h5:/affinities d.h5:/truth --no-zalis --save-zalis w.h5", "Leave one out"),
    ],
)
def test_bad_usage_is_refused(cli, data, arguments, message):
    assert message in cli("evaluate", *arguments.split(), code=2).stderr


@pytest.mark.parametrize("options", ["", "--tolerance 9 --mask d.h5:/mask", "--per-section --tolerance 4"])
@pytest.mark.parametrize("prediction", ["d.h5:/labels", "d.h5:/affinities"])
def test_the_report_is_the_same_for_any_blocks(cli, data, tmp_path, monkeypatch, prediction, options):
    monkeypatch.setattr(scoring, "_SAMPLE", 20)
    command = prediction, "d.h5:/truth", *options.split()
    whole = scores(cli, *command)
    assert whole["worst_splits"] or whole["worst_merges"]
    assert scores(cli, *command, "--block", "5,12,9", "--scratch", "tmp") == whole
    assert not list(tmp_path.glob("tmp/*"))


def test_what_the_memory_does_not_hold_is_streamed_and_loses_only_zalis(cli, data):
    command = "d.h5:/affinities", "d.h5:/truth", "--method", "components", "--threshold", "0.5,0.6"
    whole, result = scores(cli, *command), cli("evaluate", *command, "--memory", "200K", "--json")
    del whole["zalis"]
    assert json.loads(result.stdout) == whole and "Leaving out the ZALIS" in result.stderr
    assert "--memory" in cli("evaluate", *command, "--memory", "200K", "--zalis", code=2).stderr
