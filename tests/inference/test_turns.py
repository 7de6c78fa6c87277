"""--tta: flips and transposes, with affinity channels put back exactly."""

import numpy as np
import pytest
import torch
from inference_samples import NEAREST, chain, conv, infer, ramp, save_model

import volnet
from volnet.affinities.symmetry import symmetries

POOLING = chain(conv(2), {"type": "max_pool", "size": 2}, conv(2), {"type": "conv_transpose", "size": 2})


def save_label_comparer(path, offsets, voxel_size):
    """A net that is right by construction: from labels, it gives relu(1 - |here - there|)."""
    reach, count = int(np.abs(offsets).max()), len(offsets)
    difference = torch.zeros(2 * count, 1, *[2 * reach + 1] * 3)
    for channel, offset in enumerate(offsets):
        difference[channel, 0, reach, reach, reach] = 1
        difference[channel, 0, *np.add(offset, reach)] = -1
    difference[count:] = -difference[:count]
    hidden = {"channels": 2 * count, "activation": "relu"}
    network = chain(conv(2 * reach + 1), conv(1), channels=count, hidden=hidden, activation="relu")
    compare = -torch.eye(count).repeat(1, 2)[..., None, None, None]
    weights = {"e0/weight": difference, "e1/weight": compare, "output/bias": torch.ones(count)}
    save_model(path, network, normalize="none", offsets=offsets, voxel_size=voxel_size, weights=weights)


@pytest.mark.parametrize("shape", [(5, 6, 7), (6, 7, 4)])
@pytest.mark.parametrize(
    ("offsets", "voxel_size", "turns"),
    [
        (NEAREST, (8, 8, 8), 48),
        ([*NEAREST[::-1], [0, 2, 0], [0, 0, -2], [-2, 0, 0]], (40, 4, 4), 16),
        ([[0, -1, 0], [0, 0, -1], [0, -1, -1]], (8, 8, 8), 8),
    ],
    ids=["cubic", "long", "diagonal"],
)
def test_every_turn_gives_exactly_the_labels_affinities(tmp_path, cli, shape, offsets, voxel_size, turns):
    labels = np.random.default_rng(0).integers(1, 3, shape).astype(np.uint8)
    np.save(tmp_path / "in.npy", labels)
    save_label_comparer(tmp_path / "model", offsets, voxel_size)
    options = ("--tta", "--block", "3,4,7", "--engine", "direct")
    result = cli("infer", tmp_path / "model", tmp_path / "in.npy", tmp_path / "out.npy", *options)
    assert f"over {turns} flips" in result.stderr
    expected = volnet.affinities_from_labels(labels, offsets=offsets)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), expected)


def test_the_average_is_that_of_predictions_for_the_turned_volumes(tmp_path):
    image = ramp((5, 7, 10))
    np.save(tmp_path / "in.npy", image)
    save_model(tmp_path / "model", POOLING, voxel_size=(40, 4, 4))
    predictions = []
    for index, symmetry in enumerate(symmetries((40, 4, 4))):
        np.save(tmp_path / f"in{index}.npy", symmetry.apply(image))
        predictions.append(symmetry.inverse.apply(infer(tmp_path, f"{index}.npy", f"in{index}.npy")))
    expected = np.mean(predictions, 0)
    assert np.abs(expected - predictions[0]).max() > 0.01
    updates = []
    averaged = infer(
        tmp_path, "out.npy", tta=True, tta_as_images=True, block=(4, 8, 6), progress=updates.append
    )
    np.testing.assert_allclose(averaged, expected, atol=1e-5)
    shown = [update.done for update in updates if update.task == "Predicting"]
    assert shown == sorted(shown) and set(shown) == {passes / 16 for passes in range(4 * 16 + 1)}


def test_a_subsampled_output_of_an_odd_volume_is_the_same_in_blocks_and_regions(tmp_path):
    np.save(tmp_path / "in.npy", ramp((5, 9, 11)))
    save_model(tmp_path / "model", chain(conv(3), conv(3, stride=[1, 2, 2])), offsets=NEAREST)
    whole = infer(tmp_path, "whole.npy", tta=True)
    part = infer(tmp_path, "part.npy", tta=True, block=3, region="1:4,2:9,4:11")
    np.testing.assert_allclose(part, whole[:, 1:4, 1:, 2:], atol=1e-5)


def test_valid_edges_need_nothing_beyond_the_volume_in_any_turn(tmp_path):
    labels = np.random.default_rng(0).integers(1, 3, (6, 7, 8)).astype(np.uint8)
    np.save(tmp_path / "in.npy", labels)
    save_label_comparer(tmp_path / "model", NEAREST, (40, 4, 4))
    expected = volnet.affinities_from_labels(labels)[:, 2:-1, 2:-1, 2:-1]
    np.testing.assert_array_equal(infer(tmp_path, "out.npy", tta=True, edge="valid"), expected)


def test_a_2d_net_is_not_flipped_or_transposed_along_z(tmp_path, cli):
    np.save(tmp_path / "in.npy", ramp((2, 5, 6)))
    save_model(tmp_path / "model", chain(conv([1, 3, 3])), voxel_size=(8, 8, 8))
    result = cli(
        "infer",
        tmp_path / "model",
        tmp_path / "in.npy",
        tmp_path / "o.npy",
        "--tta",
        "--tta-as-images",
        "--engine",
        "direct",
    )
    assert "over 8 flips" in result.stderr
