import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import volnet
from volnet.affinities.symmetry import symmetries
from volnet.geometry import Box
from volnet.spec.targets import parse_targets
from volnet.spec.training import Source
from volnet.targets import TARGET_TYPES, predicted_target
from volnet.targets.affinities import AffinityTarget
from volnet.targets.boundary import BoundaryTarget
from volnet.targets.classes import ClassTarget
from volnet.targets.codes import OTHER, UNKNOWN, grow_boundaries
from volnet.training.data.stacks import encode

SHAPES = arrays.array_shapes(min_dims=3, max_dims=3, max_side=5)
OFFSETS = st.lists(st.tuples(*[st.integers(-6, 3)] * 3).filter(any), min_size=1, max_size=4, unique=True)


def edges(shape, offsets):
    for channel, offset in enumerate(offsets):
        for voxel in np.ndindex(shape):
            far = tuple(np.add(voxel, offset))
            if all(0 <= at < size for at, size in zip(far, shape, strict=True)):
                yield (channel, *voxel), voxel, far


@given(arrays.arrays(np.int32, SHAPES, elements=st.integers(OTHER, 3), fill=st.nothing()), OFFSETS)
def test_affinities_equal_a_loop_over_edges(codes, offsets):
    joined, known, plain = np.zeros((3, len(offsets), *codes.shape), bool)
    for edge, near, far in edges(codes.shape, offsets):
        a, b = codes[near], codes[far]
        plain[edge], joined[edge] = a == b != 0, a == b > 0
        known[edge] = UNKNOWN not in (a, b) and (a, b) != (OTHER, OTHER)
    np.testing.assert_array_equal(
        AffinityTarget(offsets=offsets).derive(codes, len(offsets)), (joined, known)
    )
    np.testing.assert_array_equal(volnet.affinities_from_labels(codes, offsets=offsets), plain)


@pytest.mark.parametrize("case", ["3d", "2d", "background"])
def test_affinities_equal_znns_in_reversed_order(shared, case):
    stored = np.load(shared / f"znn/cases/zalis_{case}.npz")
    affinities = volnet.affinities_from_labels(stored["labels"])
    assert affinities.dtype == np.float32
    np.testing.assert_array_equal(affinities[::-1], stored["true_affs"])


def test_huge_ids_stay_distinct():
    labels = np.array([[[2**53, 2**53 + 1, 2**64 - 2, 2**64 - 2, 0, 0, 2**32 + 1, 1]]], np.uint64)
    assert volnet.affinities_from_labels(labels)[2, 0, 0].tolist() == [0, 0, 0, 1, 0, 0, 0, 0]
    codes = encode(labels, Source(raw="", labels="", ignore_ids=[2**53 + 1, -1]))[0, 0]
    assert codes[1] == UNKNOWN and codes[4] == 0 and codes[2] == codes[3]
    assert len({*codes[[0, 2, 6, 7]]}) == 4 and codes[[0, 2, 6, 7]].min() > 0


def test_negative_ids_are_objects():
    codes = encode(np.array([[[-1, -2, 0, 5]]]), Source(raw="", labels="", zero="other"))[0, 0]
    assert codes[2] == OTHER and len({*codes}) == 4 and codes[[0, 1, 3]].min() > 0


@pytest.mark.parametrize("labels", [np.zeros(4, int), np.full((2, 2), 0.5), np.full((2, 2), np.nan)])
def test_what_is_no_labels_is_refused(labels):
    with pytest.raises(volnet.InputError, match="labels"):
        volnet.affinities_from_labels(labels)


def test_growing_takes_voxels_off_each_side_but_not_beside_the_unknown():
    row = np.array([UNKNOWN, 1, 1, 1, 2, 2, 2, 2, 2, OTHER], np.int32)[None, None]
    assert grow_boundaries(row, (0, 0, 2))[0, 0].tolist() == [UNKNOWN, 1, 0, 0, 0, 0, 2, 0, 0, OTHER]
    np.testing.assert_array_equal(grow_boundaries(row, (2, 2, 0)), row)


def test_boundaries_are_background_and_where_objects_touch():
    row = np.array([1, 1, 2, 2, 2, 0, 3, 3, OTHER, OTHER, UNKNOWN, 4], np.int32)[None, None]
    boundary, known = BoundaryTarget(offsets=[(0, 0, -1)]).derive(row, 1)
    assert boundary.ravel().tolist() == [0, 1, 1, 0, 0, 1, 0, 1, 1, 0, 0, 0]
    assert known.ravel().tolist() == [1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 1]


def test_classes_follow_the_listed_order():
    source = Source(raw="", labels="", ignore_ids=[9])
    member, known = ClassTarget(classes=(7, 0, 3)).derive(
        encode(np.array([[[0, 7, 3, 5, 9]]]), source, (7, 0, 3)), 3
    )
    assert member[:, 0, 0].tolist() == [[0, 1, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 1, 0, 0]]
    assert known[0, 0, 0].tolist() == [1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    "voxel_size, count", [((10, 10, 10), 48), ((8, 8.2, 8), 48), ((40, 4, 4), 16), (None, 16), ((3, 2, 1), 8)]
)
def test_symmetries_respect_the_voxel_size(voxel_size, count):
    assert len(set(symmetries(voxel_size))) == count


@pytest.mark.parametrize("shape", [(4, 6, 8), (5, 6, 7)])
def test_every_symmetry_undone_gives_the_labels_own_affinities(shape):
    labels = np.random.default_rng(0).integers(0, 3, shape)
    offsets = [(-1, 0, 0), (0, -1, 0), (0, 0, -1), (-3, 0, 0), (0, -3, 0), (0, 0, -3)]
    expected, box = volnet.affinities_from_labels(labels, offsets=offsets), Box((1, 0, 2), (3, 5, 7))
    for symmetry in symmetries((1, 1, 1)):
        moved = symmetry.apply(labels)
        np.testing.assert_array_equal(
            moved[symmetry.move_box(box, shape).slices], symmetry.apply(labels[box.slices])
        )
        back = symmetry.inverse.apply(volnet.affinities_from_labels(moved, offsets=offsets))
        for channel, (source, turned) in enumerate(symmetry.edge_sources(offsets)):
            found = (
                np.roll(back[source], np.negative(offsets[channel]), (0, 1, 2)) if turned else back[source]
            )
            np.testing.assert_array_equal(found, expected[channel])


def of_type(name):
    return parse_targets({"type": name, "classes": [1, 2] * TARGET_TYPES[name].takes_classes})


@pytest.mark.parametrize("name", TARGET_TYPES)
def test_every_target_needs_no_more_context_than_it_states(name):
    target, inner = of_type(name), Box((3, 4, 5), (6, 8, 10))
    codes = np.random.default_rng(0).integers(OTHER, 3, (9, 12, 15), np.int32)
    wide = inner.grow(target.context).intersect(Box.of(codes.shape))
    whole, part = (np.array(target.derive(each, target.channels)) for each in (codes, codes[wide.slices]))
    assert whole.shape == (2, target.channels, *codes.shape)
    np.testing.assert_array_equal(part[..., *inner.relative_to(wide).slices], whole[..., *inner.slices])


@pytest.mark.parametrize("name", TARGET_TYPES)
def test_every_target_is_known_again_from_its_dump_and_its_stamp(name):
    target = of_type(name)
    assert (
        parse_targets(target.model_dump(exclude_defaults=True))
        == target
        == pickle.loads(pickle.dumps(target))
    )
    assert predicted_target(target, target.stamp(target.channels), target.channels, "output").type == name
