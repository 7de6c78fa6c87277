import hashlib

import numpy as np
import pytest
from scipy import ndimage

import volnet
from volnet.affinities.symmetry import symmetries
from volnet.geometry import Box
from volnet.kernels import resample
from volnet.spec.training import Augment
from volnet.targets.codes import UNKNOWN
from volnet.training.data.augment import Placement, degrade, draw_warp
from volnet.training.data.stacks import Stack
from volnet.training.objectives.objective import count_classes, voxel_weights

EVERYTHING = dict.fromkeys(("rotate", "elastic", "misalign", "missing", "blur"), 0.5) | {"noise": 0.2}
RIGID = {"intensity": 0}


def conv(size, **options):
    edge = {"type": "conv", "from": "input", "to": "output", "size": size} | options
    return {"nodes": {"input": {"channels": 1}, "output": {"activation": "sigmoid"}}, "edges": {"conv": edge}}


def drawn(sampler, step):
    batch = sampler.draw(step)
    return batch.inputs["input"][0, 0], batch.truths["output"]


@pytest.mark.parametrize("patch", [[4, 6, 8], [5, 6, 7]])
def test_every_flip_and_transpose_keeps_targets_on_their_voxels(write_spec, make_sampler, numbered, patch):
    """The image holds each voxel's index, so the labels that lie under an input can be looked up."""
    labels = np.random.default_rng(0).integers(0, 3, numbered.shape)
    offsets = [[-1, 0, 0], [0, -1, 0], [0, 0, -1], [0, 2, -2]]
    spec = write_spec(
        raw=numbered,
        labels=labels,
        network=conv(5),
        target={"offsets": offsets},
        data={"normalize": "none"},
        train={"patch": patch, "augment": RIGID},
    )
    sampler, seen = make_sampler(spec)[0], set()
    for step in range(450):
        image, truth = drawn(sampler, step)
        under = labels.ravel()[image.astype(int) - 1]
        expected = volnet.affinities_from_labels(under, offsets=offsets)[:, 2:-2, 2:-2, 2:-2]
        np.testing.assert_array_equal(truth.codes[0], under[2:-2, 2:-2, 2:-2])
        np.testing.assert_array_equal(truth.target[0], expected * truth.known[0])
        assert truth.known[0, :, 2:-2, 2:-2, 2:-2].all()
        seen.add(
            (
                image[3, 2, 2] - image[2, 2, 2],
                image[2, 3, 2] - image[2, 2, 2],
                image[2, 2, 3] - image[2, 2, 2],
            )
        )
    assert len(seen) == 48


@pytest.mark.parametrize("why", [{"source": {"voxel_size": "40,4,4"}}, {"target": {"offsets": [[0, 0, -1]]}}])
def test_thick_or_2d_labelled_sections_stay_sections(write_spec, make_sampler, numbered, why):
    spec = write_spec(
        raw=numbered, labels=numbered, data={"normalize": "none"}, train={"augment": RIGID}, **why
    )
    sampler = make_sampler(spec)[0]
    steps = {np.diff(drawn(sampler, step)[0], axis=0)[0, 0, 0] for step in range(30)}
    assert steps == {23 * 29, -23 * 29}


def test_a_subsampled_output_takes_the_label_in_each_voxels_middle(write_spec, make_sampler, numbered):
    settings = {"patch": 4, "augment": RIGID}
    spec = write_spec(
        raw=numbered, labels=numbered, network=conv(3, stride=3), data={"normalize": "none"}, train=settings
    )
    sampler = make_sampler(spec)[0]
    for step in range(10):
        image, truth = drawn(sampler, step)
        np.testing.assert_array_equal(truth.codes[0], image[1::3, 1::3, 1::3])


def test_warps_move_image_and_labels_together(write_spec, make_sampler, numbered):
    """Interpolating an image of coordinates gives each point back, and the label must be the nearest one."""
    network = conv(3)
    network["nodes"]["input"]["channels"] = 3
    augment = {"rotate": 1, "elastic": 1, "misalign": 1, "intensity": 0}
    raw = np.indices(numbered.shape, np.float32)
    spec = write_spec(
        raw=raw, labels=numbered, network=network, data={"normalize": "none"}, train={"augment": augment}
    )
    sampler = make_sampler(spec)[0]
    for step in range(10):
        batch = sampler.draw(step)
        points, codes = batch.inputs["input"][0, :, 1:-1, 1:-1, 1:-1], batch.truths["output"].codes[0]
        inside = codes != UNKNOWN
        away = np.abs(points[:, inside] - np.unravel_index(codes[inside] - 1, numbered.shape))
        assert inside.mean() > 0.2 and 0.4 < away.max() <= 0.501


def test_a_warp_that_moves_nothing_equals_the_rigid_cut(numbered, monkeypatch):
    monkeypatch.setattr("volnet.training.data.augment._WARP_JITTER", 0)
    frame, box, rng = Box((-1, 0, 2), (4, 6, 9)), Box((0, 1, 2), (3, 5, 8)), np.random.default_rng(0)
    for symmetry in symmetries((1, 1, 1)):
        source = Box.of(symmetry.inverse.move_shape(frame.shape), (3, 4, 5))
        points = draw_warp(Augment(elastic=1), frame, symmetry, (1, 1, 1), rng)
        rigid, warped = (
            Placement(frame, source, symmetry, each).cut(lambda part: numbered[None, *part.slices], box)
            for each in (None, points)
        )
        np.testing.assert_array_equal(warped, rigid)


def test_thick_sections_are_never_blended():
    frame, identity = Box.of((4, 40, 40)), symmetries(None)[0]
    points = draw_warp(Augment(elastic=1, rotate=1), frame, identity, (40, 4, 4), np.random.default_rng(0))
    np.testing.assert_array_equal(points[0], np.indices(frame.shape)[0])


def test_interpolation_equals_scipys(numbered):
    rng = np.random.default_rng(0)
    image = rng.random((2, 5, 6, 7), np.float32)
    points = rng.random((3, 200), np.float32) * np.float32([[4], [5], [6]])
    expected = [ndimage.map_coordinates(channel, points, order=1) for channel in image]
    np.testing.assert_allclose(resample.interpolate(image, points), expected, atol=1e-6)


@pytest.mark.parametrize("fault", ["missing", "blur"])
def test_a_section_fault_spoils_one_section(fault):
    image = np.random.default_rng(0).standard_normal((1, 6, 30, 30), np.float32)
    spoilt = degrade(Augment(intensity=0, **{fault: 1}), image, np.random.default_rng(1))
    changed = (spoilt != image).any(axis=(0, 2, 3))
    assert changed.sum() == 1 and spoilt[0, changed].std() < 0.4


def test_draws_leave_the_source_alone_and_repeat_from_memory_or_disk(write_spec, make_sampler, tissue):
    labels = tissue[1].astype(np.uint64) + np.uint64(2**60)
    spec = write_spec(labels=labels, target={"grow": 1}, train={"augment": EVERYTHING, "batch": 2})
    held, streamed = make_sampler(spec)[0], make_sampler(spec, memory=0)[0]
    stack = held.data[0].stack

    def digest():
        return hashlib.sha256(
            stack.images["input"].read().tobytes() + stack.codes["output"].read().tobytes()
        ).digest()

    before = digest()
    with held.batches(7, threads=3) as batches:
        for step, batch in zip(range(7, 57), batches, strict=False):
            again = streamed.draw(step)
            np.testing.assert_array_equal(batch.inputs["input"], again.inputs["input"])
            np.testing.assert_array_equal(batch.truths["output"].weights, again.truths["output"].weights)
            assert not np.array_equal(*batch.inputs["input"])
    assert digest() == before


def test_a_volume_smaller_than_the_patch_is_padded_under_a_mask(write_spec, make_sampler, tissue):
    raw, labels = (each[:5, :7, :9] for each in tissue)
    sampler = make_sampler(write_spec(raw=raw, labels=labels))[0]
    for step in range(10):
        image, truth = drawn(sampler, step)
        assert image.shape == (12, 12, 12) and (truth.codes != UNKNOWN).sum() == 5 * 7 * 9
        assert truth.known.sum() == 4 * 7 * 9 + 5 * 6 * 9 + 5 * 7 * 8
        assert not truth.weights[~truth.known].any()


def test_a_tiny_mask_costs_no_more_reads_than_a_full_one(write_spec, make_sampler, tissue, monkeypatch):
    mask = np.zeros(tissue[1].shape, np.uint8)
    mask[20, 3, 50:52] = mask[2, 30:33, 5] = 1  # 0.01% of the volume
    sampler, reads = make_sampler(write_spec(mask=mask))[0], []
    read = Stack.read_codes
    monkeypatch.setattr(Stack, "read_codes", lambda *args: reads.append(1) or read(*args))
    assert {drawn(sampler, step)[1].known.sum() for step in range(20)} == {1, 2}
    assert len(reads) == 2 * 20


def test_labelled_voxels_are_drawn_evenly(write_spec, make_sampler, tissue):
    mask = np.zeros(tissue[1].shape, np.uint8)
    mask[8, 8, 8:12] = mask[23, 39, 55] = 1
    census, rng = make_sampler(write_spec(mask=mask))[0].data[0], np.random.default_rng(0)
    voxels, counts = np.unique([census.draw(rng) for _ in range(1000)], axis=0, return_counts=True)
    np.testing.assert_array_equal(voxels, np.argwhere(mask))
    assert counts.min() > 160


def test_no_held_out_label_reaches_training(write_spec, make_sampler, numbered):
    spec = write_spec(raw=numbered, labels=numbered, data={"holdout": 0.2}, train={"augment": EVERYTHING})
    sampler, (held,) = make_sampler(spec)
    assert held.stack.box == Box((0, 0, 23), (19, 23, 29))
    codes = np.concatenate([drawn(sampler, step)[1].codes.ravel() for step in range(40)])
    assert ((codes[codes > 0] - 1) % 29).max() == 22


def test_a_region_bounds_the_labels_but_not_the_context(write_spec, make_sampler, numbered):
    source, settings = {"region": "5:9,5:9,5:9"}, {"patch": 4, "augment": False}
    spec = write_spec(
        raw=numbered,
        labels=numbered,
        network=conv(3),
        source=source,
        data={"normalize": "none"},
        train=settings,
    )
    image, truth = drawn(make_sampler(spec)[0], 0)
    np.testing.assert_array_equal(image, numbered[4:10, 4:10, 4:10])
    assert truth.known.sum() == 3 * 3 * 4 * 4


@pytest.mark.parametrize("weights, share", [((1, 3), 0.75), ((None, None), 0.5 / 1.5)])
def test_volumes_are_drawn_by_weight_or_else_by_size(write_spec, make_sampler, tmp_path, weights, share):
    sources = []
    for label, weight in enumerate(weights, 1):
        volnet.write_volume(tmp_path / f"{label}.npy", np.full((8 // label, 8, 8), label, np.uint8))
        sources.append({"raw": f"{label}.npy", "labels": f"{label}.npy", "weight": weight})
    sampler = make_sampler(write_spec(data={"train": sources, "normalize": "none"}, train={"patch": 2}))[0]
    assert np.mean([drawn(sampler, step)[1].codes.max() == 2 for step in range(300)]) == pytest.approx(
        share, abs=0.07
    )


def test_balance_gives_each_class_the_same_weight():
    rng = np.random.default_rng(0)
    target, known = rng.random((2, 6, 7, 8)) < [[[[0.1]]], [[[0.7]]]], rng.random((2, 6, 7, 8)) < 0.8
    weights = voxel_weights(target, known, count_classes(target, known), exclusive=False)
    for channel, one, seen in zip(weights, target, known, strict=True):
        assert [channel[one].sum(), channel[~one].sum()] == pytest.approx([seen.sum() / 2] * 2, rel=1e-5)
    target = rng.choice(3, (6, 7, 8), p=[0.1, 0.2, 0.7]) == np.arange(3)[:, None, None, None]
    known = np.ones_like(target)
    weights = voxel_weights(target, known, count_classes(target, known), exclusive=True)
    assert (weights * target).sum(axis=(1, 2, 3)) == pytest.approx([6 * 7 * 8 / 3] * 3, rel=1e-5)


def test_overall_balance_follows_the_whole_volume(write_spec, make_sampler, monkeypatch):
    monkeypatch.setattr("volnet.training.data.sampling._COUNTED_VOXELS", 100_000)
    labels = (np.random.default_rng(0).random((24, 40, 56)) < 0.8).astype(np.uint8)
    sampler = make_sampler(write_spec(labels=labels, target={"type": "interior", "balance": "overall"}))[0]
    first, second = (np.unique(drawn(sampler, step)[1].weights) for step in (0, 1))
    np.testing.assert_array_equal(first, second)
    assert first == pytest.approx([0.5 / 0.8, 0.5 / 0.2], rel=0.05)
