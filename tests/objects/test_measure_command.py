"""`volnet measure` as a job: its file, batches, resuming, and what it replaces."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from cell_samples import cells

import volnet
from volnet.objects.tables import sums
from volnet.synthetic import generate_tissue

SIZE = (40, 8, 8)
LABELS, IMAGE = cells((10, 24, 30), 20), cells((10, 24, 30), 50, 1, np.uint8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    volnet.write_volume("labels.h5", LABELS, voxel_size=SIZE, offset=(400, 80, -16))
    volnet.write_volume("image.h5", IMAGE, voxel_size=SIZE, offset=(400, 80, -16))


def rows(name="out.csv"):
    with Path(name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_row_is_in_the_place_and_the_units_of_the_volume(cli):
    labels = np.zeros((4, 5, 6), np.uint64)
    labels[1:3, 1:4, 2] = 2**64 - 2
    volnet.write_volume("one.zarr", labels, voxel_size=(40, 8, 4), offset=(4000, 800, 0))
    for region in (":,:,:", ":,:,1:"):
        cli("measure", "one.zarr", "out.csv", "--region", region, "--overwrite")
        (row,) = rows()
        assert list(row)[:7] == ["id", "voxels", "volume_um3", "surface_um2", "z_um", "y_um", "x_um"]
        picked = [row[name] for name in ("id", "voxels", "volume_um3", "z_um", "y_um", "x_um", "x0", "x1")]
        assert picked == ["18446744073709551614", "6", "7.68e-06", "4.08", "0.82", "0.01", "2", "3"]
        assert (row["touches_edge"], row["minor_axis_um"]) == ("0", "0")


def test_formats_blocks_shards_and_workers_give_one_file(cli):
    volnet.measure("labels.h5", "out.csv", raw="image.h5")
    volnet.convert("labels.h5", "labels.zarr", dtype="uint64", chunks=8)
    blocks = ["--raw", "image.h5", "--block", "4,16,16"]
    cli("measure", "labels.zarr", "workers.csv", *blocks, "--workers", "2")
    for shard, finished in (("1/2", False), ("0/2", True)):
        said = cli("measure", "labels.h5", "shards.csv", *blocks, "--shard", shard, "--json")
        assert json.loads(said.stdout)["finished"] == Path("shards.csv").exists() == finished
    assert Path("workers.csv").read_bytes() == Path("shards.csv").read_bytes() == Path("out.csv").read_bytes()
    assert len(rows()) == 20 and not list(Path().glob("*partial"))


def test_an_interrupted_job_resumes_and_a_finished_one_is_kept(cli, monkeypatch):
    volnet.measure("labels.h5", "whole.csv")
    assert "blocks" in cli("measure", "labels.h5", "out.csv", "--dry-run").stdout
    calls, block_parts = [], sums.block_parts

    def interrupted(*block):
        calls.append(block)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return block_parts(*block)

    monkeypatch.setattr(sums, "block_parts", interrupted)
    cli("measure", "labels.h5", "out.csv", "--block", "2,24,30", code=130)
    assert not Path("out.csv").exists()
    for _ in range(2):
        cli("measure", "labels.h5", "out.csv")
        assert len(calls) == 6 and rows() == rows("whole.csv")


def test_only_a_table_of_the_same_recipe_is_replaced_unasked(cli):
    cli("measure", "labels.h5", "out.csv")
    assert "already finished" in cli("measure", "labels.h5", "out.csv", "--memory", "1G").output
    assert "another image" in cli("measure", "labels.h5", "out.csv", "--raw", "image.h5", code=2).output
    assert "another labels" in cli("measure", "labels.h5", "out.csv", "--voxel-size", "4", code=2).output
    Path("out.csv").write_text(edited := Path("out.csv").read_text() + "my note\n")
    assert "edited" in cli("measure", "labels.h5", "out.csv", code=2).output
    assert Path("out.csv").read_text() == edited
    cli("measure", "labels.h5", "out.csv", "--overwrite")
    assert len(rows()) == 20
    assert "ends in .csv" in cli("measure", "labels.h5", "image.h5", "--overwrite", code=2).output


def test_a_batch_has_a_column_for_the_file_and_may_grow(cli):
    names = ["=a, b.tif", "é.tif", "empty.tif"]
    for name, labels in zip(names, (LABELS, LABELS[:1, 3:], 0 * LABELS), strict=True):
        volnet.write_volume(name, labels, voxel_size=SIZE)
        volnet.write_volume(f"raw/{name}", labels.astype(np.uint8) * 2)
        cli("measure", "*.tif", "out.csv", "--raw", "raw/{name}.tif")
    table = rows()
    assert [row["file"] for row in table] == ["./=a, b.tif"] * 20 + ["é.tif"] * (
        len(np.unique(LABELS[0, 3:])) - 1
    )
    assert all(float(row["intensity_mean"]) == 2 * int(row["id"]) for row in table)
    assert "one --raw" in cli("measure", "*.tif", "other.csv", "--raw", "image.h5", code=2).output
    Path("é.tif").unlink()
    assert (
        "another file é.tif" in cli("measure", "*.tif", "out.csv", "--raw", "raw/{name}.tif", code=2).output
    )

    volnet.write_volume("unsized.tif", LABELS)
    assert "different units" in cli("measure", "*.tif", "other.csv", code=2).output
    cli("measure", "*.tif", "other.csv", "--voxel-size", "40,8,8")


def test_slices_are_one_volume_and_volnets_own_pictures_a_batch():
    volnet.convert("labels.h5", "slices/*.tif")
    assert volnet.measure("slices/*.tif")["voxels"].tolist() == np.bincount(LABELS.ravel())[1:].tolist()
    for z in (0, 1):
        volnet.write_volume(f"pictures/{z}.tif", LABELS[z])
    assert set(volnet.measure("pictures/*.tif")["file"]) == {"pictures/0.tif", "pictures/1.tif"}


def test_time_points_share_a_table(cli):
    series = np.stack([LABELS, LABELS * (LABELS < 4)]).astype(np.uint16)
    tifffile.imwrite("labels.tif", series, imagej=True, metadata={"axes": "TZYX"})
    tifffile.imwrite(
        "movie.tif", series + np.uint16([[[[0]]], [[[100]]]]), imagej=True, metadata={"axes": "TZYX"}
    )
    table = volnet.measure("labels.tif", raw="movie.tif")
    assert table["t"].tolist() == [0] * 20 + [1] * 3
    np.testing.assert_array_equal(table["intensity_max"], table["id"] + 100 * table["t"])
    assert "time point" in cli("measure", "labels.tif", "out.csv", "--raw", "image.h5", code=2).output

    tifffile.imwrite("frames.tif", series[0], imagej=True, metadata={"axes": "TYX"})
    said = cli("measure", "frames.tif", "out.csv", code=2).output
    assert "--axes zyx" in said and "--axes tyx" in said
    assert len(volnet.measure("frames.tif", axes="zyx")["id"]) == 20
    assert volnet.measure("frames.tif", axes="tyx")["t"].max() == 9


def test_an_image_must_cover_the_labels_and_lends_them_its_voxel_size(cli):
    volnet.convert("image.h5", "part.h5", region="2:,:,:20")
    said = cli("measure", "labels.h5", "out.csv", "--raw", "part.h5", code=2).output
    cli("measure", "labels.h5", "out.csv", "--raw", "part.h5", *said.split()[-2:])
    part, image = LABELS[2:, :, :20], IMAGE[2:, :, :20]
    assert [int(row["intensity_max"]) for row in rows()] == [
        image[part == id].max() for id in np.unique(part)[1:]
    ]
    assert "volume_um3" in volnet.measure(LABELS, raw="image.h5")


def test_an_image_is_no_labels_and_no_objects_make_an_empty_table(cli):
    tissue = generate_tissue((10, 30, 30), 0)[0]
    volnet.write_volume("tissue.tif", tissue)
    assert "looks like an image" in cli("measure", "tissue.tif", "out.csv", code=2).output
    volnet.write_volume("empty.tif", 0 * tissue)
    cli("measure", "empty.tif", "out.csv", "--raw", "tissue.tif", "--report", "out.html")
    assert Path("out.csv").read_text().startswith("id,voxels,surface_voxels") and rows() == []


def test_skeletons_add_cable_length_and_branch_points(cli):
    labels = np.zeros((1, 9, 20), np.uint32)
    labels[0, :5], labels[0, 7] = 4, 9
    volnet.write_volume("rods.h5", labels, voxel_size=10)
    Path("skeletons").mkdir()
    Path("skeletons/4.swc").write_text("1 0 5 5 5 1 -1\n2 0 105 5 5 1 1\n3 0 195 5 5 1 2\n4 0 105 45 5 1 2\n")
    cli("measure", "rods.h5", "out.csv", "--skeletons", "skeletons")
    assert [(row["cable_length_um"], row["branch_points"]) for row in rows()] == [("0.23", "1"), ("", "")]
    shutil.move("skeletons/4.swc", "skeletons/9.swc")
    assert "do not lie in" in cli("measure", "rods.h5", "b.csv", "--skeletons", "skeletons", code=2).output
    assert volnet.measure("rods.h5", skeletons="skeletons", trust_labels=True)["branch_points"][1] == 1
