"""What training chose is used for the score that it was chosen with, and for no other."""

import numpy as np
import pytest
from affinity_samples import LONG, blurred, cells, save

from volnet import affinities_from_labels, evaluate, read_volume, segment, write_volume
from volnet.segmentation import cuts

STAMP = {"method": "agglomerate", "threshold": 0.8}


@pytest.fixture
def levels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    levels = blurred(affinities_from_labels(cells(), offsets=LONG))
    save("a.h5", levels, offsets=LONG, favour_small=300, **STAMP)
    return levels


@pytest.mark.parametrize(
    "option", ["--quantile 0.7", "--long-range", "--favour-small 0", "--method mutex", "--method components"]
)
def test_another_score_needs_a_threshold(cli, levels, option):
    assert "Give --threshold" in cli("segment", "a.h5", "l.h5", *option.split(), code=2).stderr
    assert "threshold 0.6" in cli("segment", "a.h5", "l.h5", *option.split(), "--threshold", 0.6).stderr


@pytest.mark.parametrize(("stated", "used"), [({"favour_small": 300}, 300), ({}, 4000)])
def test_a_threshold_comes_with_the_size_that_it_was_chosen_for(cli, levels, stated, used):
    save("b.h5", levels, offsets=LONG, **STAMP | stated | {"threshold": 0.6})
    cli("segment", "b.h5", "l.h5", "--no-long-range")
    found = {size: segment(levels, offsets=LONG, threshold=0.6, favour_small=size) for size in (300, 4000)}
    assert found[300].max() > found[4000].max()
    np.testing.assert_array_equal(read_volume("l.h5"), found[used])


def test_fragments_pass_on_no_threshold_of_another_score(cli, levels):
    saving = "--save-fragments", "f.h5", "--save-graph", "g.csv"
    cli("segment", "a.h5", "l.h5", "--quantile", 0.7, "--threshold", 0.6, *saving)
    assert "threshold 0.8" not in cli("segment", "--fragments", "f.h5", "--graph", "g.csv", "m.h5").stderr


def test_small_objects_stay_apart_across_faint_membranes():
    truth = cells((24, 60, 60), 30)
    faint = blurred(0.15 + 0.85 * affinities_from_labels(truth), noise=0.1)
    assert evaluate(segment(faint, favour_small=4000), truth)["voi"] > 1
    assert evaluate(segment(faint), truth)["voi"] < 0.3


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_thick_sheath_that_a_net_is_sure_of_is_segmented_as_its_bytes_are(dtype):
    floats = blurred(affinities_from_labels(cells((14, 40, 50))), noise=0.1).clip(0.01, 1).astype(dtype)
    floats[:, :, 12:28] = 1e-4
    labels = segment(floats, background=0)
    assert labels.all()
    levels = np.rint(floats * np.float32(255)).clip(1).astype(np.uint8)
    np.testing.assert_array_equal(labels, segment(levels, background=0))


def test_a_fragment_for_each_voxel_is_refused_before_any_block(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth = cells((30, 50, 50))
    write_volume("a.h5", affinities_from_labels(truth))
    write_volume("f.h5", np.arange(1, truth.size + 1, dtype=np.uint32).reshape(truth.shape))
    command = "segment", "a.h5", "l.h5", "--fragments", "f.h5", "--memory"
    with monkeypatch.context() as patched:
        patched.delattr(cuts, "make_record")
        said = cli(*command, "20M", code=2).stderr
    assert "largest part of the graph" in said
    cli(*command, said.split("Give --memory ")[1].split()[0])
    assert evaluate(read_volume("l.h5"), truth)["voi"] < 0.01
