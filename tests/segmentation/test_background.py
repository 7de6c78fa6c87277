"""Label 0 is no object."""

import numpy as np
import pytest
from affinity_samples import LONG, NEAREST, balls, blurred, cells, in_scan_order, save, seeds
from hypothesis import given, settings
from scipy import ndimage

from volnet import affinities_from_labels, infer, read_volume, segment, train, write_volume
from volnet.affinities.edges import edges_within
from volnet.segmentation.methods import METHODS
from volnet.volumes import open_volume


def soft(labels, offsets=NEAREST):
    return blurred(affinities_from_labels(labels, offsets=offsets), noise=0.1).clip(3)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("gone", [np.s_[:, :, 20:], np.s_[5], np.s_[3:9, 8:20, 9:17], np.s_[:]])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_what_was_not_predicted_is_0(method, gone, dtype):
    mask = np.ones((12, 30, 34), bool)
    mask[gone] = False
    levels = soft(cells(), LONG) * edges_within(mask, LONG)
    affinities = levels if dtype == "uint8" else levels / np.float32(255)
    labels = segment(affinities, offsets=LONG, method=method)
    np.testing.assert_array_equal(labels > 0, mask)
    if mask.any():
        np.testing.assert_array_equal(labels, segment(affinities, offsets=LONG, method=method, mask=mask))


def test_a_mask_of_any_shape_is_0_in_a_trained_nets_floats(tmp_path):
    mask = np.random.default_rng(0).random((12, 30, 34)) > 0.02
    affinities = soft(cells()) / np.float32(255) * edges_within(mask, NEAREST)
    save(tmp_path / "a.h5", affinities, offsets=NEAREST, method="agglomerate")
    segment(tmp_path / "a.h5", tmp_path / "l.h5", block=(5, 30, 20))
    np.testing.assert_array_equal(read_volume(tmp_path / "l.h5") > 0, mask)


def test_saturated_membranes_of_a_real_map_stay_in_their_cells(shared):
    boundary = read_volume(f"{shared}/data/gala_train.h5:/boundary_probability")
    assert (boundary == 1).mean() > 0.1
    assert segment(boundary, layout="boundary").min() == 1
    boundary[:, :, 150:] = 1
    labels = segment(boundary, layout="boundary")
    assert not labels[:, :, 150:].any() and labels[:, :, :138].all()


@pytest.mark.parametrize("method", METHODS)
def test_objects_on_a_background_keep_their_size(method):
    truth = balls()
    labels = segment(soft(truth), method=method, threshold=0.5)
    np.testing.assert_array_equal(labels > 0, truth > 0)
    if method == "agglomerate":
        np.testing.assert_array_equal(labels, in_scan_order(truth))
    assert segment(soft(truth), method=method, background=-1).min() == 1


@settings(max_examples=8)
@given(seeds)
def test_any_blocks_give_the_same_background(tmp_path_factory, seed):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("job")
    shape = rng.permutation([7, 16, 70])
    noise = ndimage.gaussian_filter(rng.random(shape), rng.choice([1, 3]))
    mask = noise > np.quantile(noise, rng.choice([0.3, 0.8]))
    levels = np.where(edges_within(mask, NEAREST), soft(cells(shape)), rng.choice([0, 0, 9]).astype(np.uint8))
    options = {"method": list(METHODS)[rng.integers(3)], "background": [None, None, 0.3][rng.integers(3)]}
    options |= {"layout": "volnet", "voxel_size": rng.permutation([4, 4, 40]).tolist()}
    write_volume(folder / "a.h5", levels)
    segment(folder / "a.h5", folder / "l.npy", block=np.minimum(shape - 3, 23).tolist(), **options)
    np.testing.assert_array_equal(read_volume(folder / "l.npy"), segment(levels, **options))


@pytest.mark.parametrize("holdout", [0, 0.25])
def test_a_net_that_was_trained_on_a_background_stamps_it(tmp_path, monkeypatch, holdout):
    monkeypatch.chdir(tmp_path)
    truth = balls()
    write_volume("raw.h5", np.float32(100 * (truth > 0) + np.random.default_rng(0).normal(0, 5, truth.shape)))
    write_volume("labels.h5", truth)
    (tmp_path / "spec.yaml").write_text(
        "volnet: 1\nnetwork:\n  nodes: {input: {channels: 1}, output: {activation: sigmoid}}\n"
        "  edges: {conv: {type: conv, from: input, to: output, size: 3}}\n"
        f"data: {{train: [{{raw: raw.h5, labels: labels.h5, zero: background}}], holdout: {holdout}}}\n"
        "target: {type: affinities}\n"
        "train: {steps: 60, patch: 12, augment: false, schedule: {warmup: 2}, optimizer: {rate: 0.1}}\n"
    )
    train("spec.yaml", out="model", engine="direct", threads=1)
    infer("model", "raw.h5", "a.h5", engine="direct", threads=1)
    segment("a.h5", "l.h5")
    labels = read_volume("l.h5")
    assert labels.max() == truth.max()
    assert ((labels > 0) & (truth > 0)).sum() / ((labels > 0) | (truth > 0)).sum() > (0.9 if holdout else 0.7)
    with open_volume("a.h5") as volume:
        assert volume.info.attrs["favour_small"] == 1  # of 515 voxels
        assert volume.info.attrs["background"] > 0
