"""Predictions that have a foreground: it decides label 0, and the depth parts what touches."""

import numpy as np
import pytest
from nuclei_samples import balls
from scipy import ndimage

from volnet import InputError, affinities_from_labels, evaluate, read_volume, segment, zalis
from volnet.jobs.copying import copy_volume
from volnet.targets.objects import ObjectTarget
from volnet.volumes import ArrayVolume

TRUTH = balls((21, 46, 57), 7, seed=3)
STAMP = {"layout": "objects", "method": "agglomerate", "quantile": 0.9, "threshold": 0.8, "min_size": 12}


@pytest.fixture
def prediction(tmp_path, monkeypatch):
    """Blurred and noisy, with a speck in a corner. It is also saved as p.h5, with what training states."""
    monkeypatch.chdir(tmp_path)
    ideal = ObjectTarget(rim=(3, 3, 3)).derive(TRUTH.astype(np.int32), 2)[0]
    noise = np.random.default_rng(0).normal(0, 0.03, ideal.shape)
    values = (ndimage.gaussian_filter(ideal, 0.6, axes=(1, 2, 3)) + noise).clip(0.01, 1).astype(np.float32)
    values[:, *SPECK] = 0.9
    copy_volume(ArrayVolume(values, attrs=STAMP), "p.h5")
    return values


SPECK = tuple(
    slice(at, at + 2) for at in np.argwhere(ndimage.minimum_filter(TRUTH == 0, 9, mode="constant"))[0]
)


def test_touching_objects_are_parted_and_the_rest_is_0(prediction):
    assert ndimage.label(TRUTH)[1] < TRUTH.max()
    segment("p.h5", "l.h5")
    labels = read_volume("l.h5")
    scores = evaluate(labels, TRUTH)
    assert scores["f1"] == 1 and scores["foreground_iou"] > 0.93
    assert not labels[prediction[0] <= 0.5].any() and not labels[SPECK].any()
    segment("p.h5", "all.h5", min_size=0)
    assert np.array_equal(read_volume("all.h5") > 0, prediction[0] > 0.5)


@pytest.mark.parametrize(
    ("block", "method"), [((8, 17, 23), None), ((21, 9, 57), None), ((5, 30, 11), "components")]
)
def test_blocks_give_the_labels_of_the_whole_volume(prediction, block, method):
    chosen = {"method": method, "threshold": 0.4} if method else {}
    segment("p.h5", "l.h5", block=block, **chosen)
    whole = segment(prediction, **({"layout": "objects", "min_size": 12} | chosen if method else STAMP))
    assert whole.max() >= 8 and np.array_equal(read_volume("l.h5"), whole)


def test_a_saved_graph_is_cut_with_the_stated_size_and_threshold(prediction):
    segment("p.h5", "l.h5", save_fragments="f.h5", save_graph="g.csv")
    segment(output="again.h5", fragments="f.h5", graph="g.csv")
    assert np.array_equal(read_volume("again.h5"), read_volume("l.h5"))


def test_the_level_of_the_background_applies_to_the_foreground(prediction):
    for values in (prediction, np.rint(prediction * 255).astype(np.uint8)):
        labels = segment(values, layout="objects", background=0.8)
        assert np.array_equal(labels > 0, values[0] > (0.8 if values.dtype.kind == "f" else 204))


def test_a_stated_threshold_fits_only_the_stated_quantile(prediction):
    segment("p.h5", "l.h5", quantile=0.9)
    with pytest.raises(InputError, match="Give --threshold"):
        segment("p.h5", "m.h5", quantile=0.5)


def test_2d_labels_give_objects_within_sections(prediction):
    copy_volume(ArrayVolume(prediction, attrs=STAMP | {"per_section": True}), "flat.h5")
    segment("flat.h5", "l.h5")
    spans = [box[0].stop - box[0].start for box in ndimage.find_objects(read_volume("l.h5"))]
    assert len(spans) > 50 and set(spans) == {1}


@pytest.mark.parametrize("method", ["agglomerate", "components", "watershed", "mutex"])
def test_a_speck_with_no_neighbour_becomes_0_and_one_with_a_neighbour_joins_it(method):
    labels = np.zeros((6, 9, 24), np.uint8)
    labels[:, :, :10], labels[2:4, 2:4, 10:12], labels[2:4, 2:4, 20:22] = 1, 2, 3
    found = segment(
        affinities_from_labels(labels), layout="volnet", method=method, min_size=9, mask=labels > 0
    )
    assert np.array_equal(found, (labels == 1) | (labels == 2))


def test_other_channels_are_refused(prediction):
    with pytest.raises(InputError, match="--layout interior"):
        segment(prediction[0], layout="objects")
    with pytest.raises(InputError, match="no foreground"):
        zalis(prediction, TRUTH, layout="objects")
