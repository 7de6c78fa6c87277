"""`predict` gives the labels of `infer` and then `segment`, on the input's grid, and leaves nothing else."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from inference_samples import (
    NEAREST,
    chain,
    conv,
    interrupt_at_block,
    save_membrane_finder,
    save_model,
    tissue,
)

import volnet
from volnet.inference.labels.stack import Stack
from volnet.inference.predict import Predictor
from volnet.jobs.stores import InFiles
from volnet.volumes import open_volume
from volnet.volumes.resampling import resampled

SHAPE, SIZE = (11, 23, 30), (20, 10, 10)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_membrane_finder("model", voxel_size=SIZE)
    volnet.write_volume("in.h5", tissue(SHAPE), voxel_size=SIZE, offset=(40, 30, 20))


def predict(source="in.h5", output="out.h5", **options):
    volnet.predict("model", source, output, engine="direct", **options)
    return volnet.read_volume(output)


def in_two_steps(source="in.h5", inferring={}, **segmenting):  # noqa: B006
    volnet.infer("model", source, "two/affinities.h5", engine="direct", overwrite=True, **inferring)
    volnet.segment("two/affinities.h5", "two/labels.h5", overwrite=True, **segmenting)
    return volnet.read_volume("two/labels.h5")


def info_of(name):
    with open_volume(name) as volume:
        return volume.info.replace(chunks=None)


def made():
    return sorted(path.name for path in Path().iterdir() if path.name not in ("model", "in.h5", "two"))


@pytest.mark.parametrize("block", [None, (4, 9, 16)])
@pytest.mark.parametrize(
    ("inferring", "segmenting"),
    [
        ({}, {}),
        ({"region": "2:9,3:20,:", "edge": "valid"}, {"threshold": 0.8, "min_size": 9, "dtype": "uint16"}),
        ({}, {"method": "components", "threshold": 0.85}),
    ],
)
def test_the_labels_are_those_of_infer_and_segment(block, inferring, segmenting):
    expected = in_two_steps("in.h5", inferring, **segmenting)
    assert expected.max() > 3
    np.testing.assert_array_equal(predict(block=block, **inferring, **segmenting), expected)
    assert info_of("out.h5") == info_of("two/labels.h5")
    assert made() == ["out.h5"]


@pytest.mark.parametrize("block", [None, (4, 9, 16)])
@pytest.mark.parametrize(
    ("segmenting", "channels"),
    [({}, 3), ({"long_range": True}, 5), ({"method": "components"}, 3)],
)
def test_only_the_channels_that_are_segmented_wait_for_it(monkeypatch, block, segmenting, channels):
    stamp = {"offsets": [*NEAREST, [0, -3, 0], [0, 0, -3]], "threshold": 0.7, "background": 0.0}
    weights = {"e0/weight": torch.linspace(1, 3, 5).view(5, 1, 1, 1, 1)}
    save_model("model", chain(conv(1), channels=5), weights=weights, outputs={"output": stamp})
    segmenting = segmenting | {"threshold": 0.8}
    seen, surveyed = [], Stack.surveyed
    monkeypatch.setattr(Stack, "surveyed", lambda *args: seen.append(args[1].info) or surveyed(*args))
    expected = in_two_steps(block=block, **segmenting)
    np.testing.assert_array_equal(predict(block=block, save_affinities="saved.h5", **segmenting), expected)
    assert expected.max() > 3 and [info.channels for info in seen] == [channels]
    assert info_of("saved.h5").channels == 5


@pytest.mark.parametrize("block", [None, (3, 8, 8)])
def test_a_mask_with_an_empty_middle_gives_0_outside(block):
    mask = np.zeros(SHAPE, np.uint8)
    mask[3:, 2:7, 1:8] = mask[3:, 17:, 22:] = 1
    volnet.write_volume("mask.h5", mask, voxel_size=SIZE, offset=(40, 30, 20))
    labels = predict(mask="mask.h5", block=block)
    np.testing.assert_array_equal(labels, in_two_steps("in.h5", {"mask": "mask.h5"}, mask="mask.h5"))
    np.testing.assert_array_equal(labels > 0, mask)


def test_a_stack_that_fits_goes_through_no_file_and_one_that_does_not_does(monkeypatch):
    written, write = [], InFiles.write
    monkeypatch.setattr(InFiles, "write", lambda *args: written.append(args[1]) or write(*args))
    whole = predict()
    assert written == []
    np.testing.assert_array_equal(predict(output="small.h5", memory="1200K"), whole)
    assert len(written) > 1


@pytest.mark.parametrize("block", [None, (4, 9, 16)])
def test_saved_affinities_are_those_of_infer_which_finds_them_finished(block):
    in_two_steps()
    predict(save_affinities="saved.h5", block=block)
    np.testing.assert_allclose(*map(volnet.read_volume, ["saved.h5", "two/affinities.h5"]), atol=1e-6)
    assert volnet.infer("model", "in.h5", "saved.h5")["stages"] == []


def test_saved_fragments_and_their_graph_are_cut_again_and_fragments_can_be_given():
    labels = predict(save_fragments="fragments.h5", save_graph="graph.csv")
    np.testing.assert_array_equal(labels, in_two_steps())
    volnet.segment(None, "again.h5", fragments="fragments.h5", graph="graph.csv", threshold=0.8)
    np.testing.assert_array_equal(volnet.read_volume("again.h5"), in_two_steps(threshold=0.8))
    np.save("cubes.npy", np.ravel_multi_index(np.indices(SHAPE) // 3, SHAPE) + 1)
    for region in (None, "2:9,3:20,:"):
        expected = in_two_steps(fragments="cubes.npy", region=region)
        np.testing.assert_array_equal(predict(fragments="cubes.npy", region=region, overwrite=True), expected)


def test_affinities_and_another_threshold_can_be_added_to_finished_labels():
    volnet.predict("model", "in.h5", "{threshold}.h5", engine="direct")
    volnet.predict("model", "in.h5", "{threshold}.h5", engine="direct", save_affinities="saved.h5")
    volnet.predict("model", "in.h5", "{threshold}.h5", engine="direct", threshold=[0.7, 0.6])
    assert made() == ["0.6.h5", "0.7.h5", "saved.h5"]
    np.testing.assert_array_equal(volnet.read_volume("0.6.h5"), in_two_steps(threshold=0.6))


def test_a_finished_output_is_kept_and_a_stale_one_refused(monkeypatch):
    predict()
    monkeypatch.delattr(Predictor, "compute")
    predict(block=8, memory="1G", threshold=0.7)
    for options, named in [
        ({"threshold": 0.6}, "threshold"),
        ({"min_size": 5}, "min_size"),
        ({"tta": True}, "tta"),
    ]:
        with pytest.raises(volnet.InputError, match=named):
            predict(**options)
    volnet.write_volume("in.h5", tissue(SHAPE, 1), voxel_size=SIZE, offset=(40, 30, 20), overwrite=True)
    with pytest.raises(volnet.InputError, match="another input"):
        predict()
    save_membrane_finder("model", voxel_size=SIZE, seed=1)
    with pytest.raises(volnet.InputError, match="model"):
        predict()


def test_an_interrupted_job_goes_on_with_the_blocks_that_are_missing(monkeypatch):
    computed = interrupt_at_block(monkeypatch, 5)
    with pytest.raises(KeyboardInterrupt):
        predict(block=(6, 12, 16))
    labels = predict()
    assert len(computed) == 8 + 1 and made() == ["out.h5"]
    np.testing.assert_array_equal(labels, in_two_steps())


def test_shards_go_through_the_stages_together():
    for stage in ("predict", "fragments", "graph", "labels"):
        for shard in ("1/2", "0/2"):
            report = volnet.predict(
                "model", "in.h5", "out.zarr", engine="direct", block=12, shard=shard, stage=stage
            )
    assert report["finished"] and made() == ["out.zarr"]
    np.testing.assert_array_equal(volnet.read_volume("out.zarr"), in_two_steps())


@pytest.mark.parametrize("block", [[], ["--block", "8"]])
def test_a_dry_run_counts_the_scratch_and_writes_nothing(cli, block):
    report = json.loads(
        cli(
            "predict", "model", "in.h5", "a/out.h5", "--engine", "direct", "--dry-run", "--json", *block
        ).stdout
    )
    assert [stage["name"] for stage in report["stages"]] == [
        "predict",
        *["fragments", "graph", "labels"] * bool(block),
    ]
    assert (report["disk"] > 16 * np.prod(SHAPE)) == bool(block)
    assert report["hours"] > 0 and made() == []


@pytest.mark.parametrize("block", [None, 8])
@pytest.mark.parametrize("value", [0, 7])
def test_a_blank_stack_has_no_objects(value, block):
    volnet.write_volume("blank.tif", np.full(SHAPE, value, np.uint8))
    np.testing.assert_array_equal(predict("blank.tif", block=block), np.zeros(SHAPE))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("in.h5 in.h5 --overwrite", "is also the input"),
        ("in.h5 out.h5 --save-affinities out.h5", "a name of their own"),
        ("in.h5 out.h5 --threshold 0.3,0.5", "{threshold}"),
        ("in.h5 out.h5 --method mutex", "Give --threshold"),
        ("in.h5 out.h5 --node outptu", '"output"'),
        ("in.h5 out.h5 --voxel-size 352778", "times apart"),
        ("in.h5 out.h5 --dtype uint8 --threshold 1 --method components --background -1", "wider --dtype"),
        ("in.h5 out.h5 --dtype uint8 --threshold 1 --method components --background -1 --block 9", "wider"),
        ("in.h5 out.h5 --voxel-size 5 --save-graph g.csv", "--resample"),
        ("in.h5 out.h5 --save-graph in.h5 --overwrite", "in.h5"),
        ("in.h5 model/weights.safetensors:/a --overwrite", "is also the input"),
        ("in.h5 in.h5 out.h5", "{name}"),
        ("in.h5", "INPUT and OUTPUT"),
    ],
)
def test_a_refusal_leaves_nothing(cli, words, message):
    assert message in cli("predict", "model", *words.split(), "--engine", "direct", code=2).stderr
    assert made() == []


@pytest.mark.parametrize("block", [None, 8])
def test_channels_that_are_classes_are_refused_as_segment_refuses_them(block):
    save_model("model", chain(conv(), conv(1), activation="softmax"))
    with pytest.raises(volnet.InputError, match="add up to 1"):
        predict(block=block)
    assert made() == []


@pytest.mark.parametrize("size", [(20, 6, 6.5), (45, 14, 10)])
def test_another_voxel_size_is_resampled_and_the_labels_lie_on_the_input(size):
    volnet.write_volume("other.h5", tissue(SHAPE), voxel_size=size, offset=(90, 12, 13))
    with open_volume("other.h5") as image:
        volnet.write_volume("small.h5", resampled(image, SIZE).read(), voxel_size=SIZE)
    in_two_steps("small.h5")
    with open_volume("two/labels.h5") as labels:
        expected = resampled(labels, size, shape=SHAPE, labels=True).read()
    for block in (None, 9):
        np.testing.assert_array_equal(predict("other.h5", block=block, overwrite=True), expected)
        assert info_of("out.h5") == info_of("other.h5").replace(dtype=np.uint32)
    as_it_is = in_two_steps("other.h5", {"ignore_voxel_size": True})
    np.testing.assert_array_equal(predict("other.h5", "as_it_is.h5", ignore_voxel_size=True), as_it_is)


def test_a_region_and_a_mask_count_in_the_voxels_of_a_resampled_input():
    volnet.write_volume("other.h5", tissue(SHAPE), voxel_size=(20, 5, 15))
    volnet.write_volume("mask.npy", mask := np.indices(SHAPE)[1] > 6)
    labels = predict("other.h5", region="1:9,3:20,5:", mask="mask.npy")
    assert info_of("out.h5").offset == (20, 15, 75)
    assert labels[:, :4].max() == 0 and labels[:, 5:].min() > 0
    assert labels.shape == mask[1:9, 3:20, 5:].shape
    valid = predict("other.h5", "valid.h5", edge="valid")
    assert (info_of("valid.h5").offset, valid.shape) == ((20, 10, 15), (9, 20, 28))


def test_the_advice_of_infer_on_another_voxel_size_works(cli):
    volnet.write_volume("other.h5", tissue(SHAPE), voxel_size=(20, 6, 6))
    message = cli("infer", "model", "other.h5", "a.h5", code=2).stderr
    assert "`volnet predict`" in message
    cli(*re.search("`volnet (convert .*?)`", message)[1].split(), "other.h5", "small.h5")
    in_two_steps("small.h5")
    predict("other.h5", save_affinities="saved.h5")
    np.testing.assert_array_equal(*map(volnet.read_volume, ["saved.h5", "two/affinities.h5"]))


@pytest.fixture
def movie():
    """Three time points of two channels, as Fiji saves them. The second time point is blank."""
    frames = np.stack([[tissue(SHAPE, 2 * t), tissue(SHAPE, 2 * t + 1)] for t in range(3)])
    frames[1] = 0
    tifffile.imwrite("movie.tif", frames.swapaxes(1, 2), imagej=True, metadata={"axes": "TZCYX"})
    return [in_two_steps("movie.tif@c=1@t=0"), np.zeros(SHAPE), in_two_steps("movie.tif@c=1@t=2")]


def test_a_time_series_gives_one_output_with_a_time_axis(movie):
    for shard in ("0/2", "1/2"):
        volnet.predict("model", "movie.tif@c=1", "out.tif", engine="direct", shard=shard)
    with tifffile.TiffFile("out.tif") as file:
        assert file.series[0].axes == "TZYX"
        np.testing.assert_array_equal(file.asarray(), movie)
    tifffile.memmap("movie.tif")[2, 3, 1] += 1
    with pytest.raises(volnet.InputError, match="time point 2"):
        predict("movie.tif@c=1", "out.tif")


def test_shards_write_the_chunks_of_a_series_side_by_side(movie):
    for shard in ("1/2", "0/2"):
        volnet.predict("model", "movie.tif@c=1", "out.zarr", engine="direct", shard=shard, chunks=(4, 9, 16))
    np.testing.assert_array_equal([volnet.read_volume(f"out.zarr@t={time}") for time in range(3)], movie)


def test_a_time_series_gives_a_file_each_or_the_one_that_is_picked(movie):
    volnet.predict("model", "movie.tif@c=1", "t{t:02}.npy", engine="direct")
    np.testing.assert_array_equal([np.load(f"t0{t}.npy") for t in range(3)], movie)
    np.testing.assert_array_equal(predict("movie.tif@t=2@c=1"), movie[2])


def test_sections_that_a_file_calls_frames_are_not_segmented_one_by_one(cli):
    tifffile.imwrite("frames.tif", tissue(SHAPE), imagej=True, metadata={"axes": "TYX"})
    axes = re.search(r"--axes (\w+)\.", cli("predict", "model", "frames.tif", "out.h5", code=2).stderr)[1]
    np.testing.assert_array_equal(
        predict("frames.tif", axes=axes), in_two_steps("frames.tif", {"axes": axes})
    )
