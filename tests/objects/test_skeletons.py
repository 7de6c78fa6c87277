"""`volnet skeletonize`: trees inside their objects, along known centre lines."""

import itertools

import numpy as np
import pytest
from scipy import ndimage
from shape_samples import blobs, capsule

import volnet
from volnet.geometry import Box
from volnet.kernels.skeletons.depth import depth
from volnet.objects.skeletons.files import read_skeletons


@pytest.fixture
def traced(tmp_path, monkeypatch):
    """Each id's skeleton, from the first voxel's centre. With cubic voxels, a cell has 3 times `bricks`."""
    numbers = itertools.count()

    def run(labels, bricks=8, size=(1, 1, 1), offset=(0, 0, 0), **options):
        monkeypatch.setattr("volnet.objects.skeletons.tracer.CELL_BRICKS", bricks)
        folder = tmp_path / str(next(numbers))
        labels = labels.astype(np.uint8) if labels.dtype == bool else labels
        volnet.write_volume(name := folder.with_suffix(".h5"), labels, voxel_size=size, offset=offset)
        volnet.skeletonize(name, folder, trust_labels=True, **options)
        found = {int(label): skeleton for label, skeleton in read_skeletons(folder)}
        for skeleton in found.values():
            skeleton.vertices[:] -= np.add(offset, np.divide(size, 2))
        return found

    return run


def check_trees(skeletons, labels, size):
    assert sorted(skeletons) == np.unique(labels[labels != 0]).tolist()
    for label, skeleton in skeletons.items():
        pieces, count = ndimage.label(labels == label, np.ones((3, 3, 3)))
        homes = pieces[tuple(np.rint(skeleton.vertices / size).astype(int).T)]
        assert len(set(zip(homes, skeleton.pieces, strict=True))) == skeleton.pieces.max() + 1 == count
        assert set(homes) == set(range(1, count + 1))
        assert len(skeleton.edges) == len(skeleton.vertices) - count
        assert (skeleton.edges[:, 0] < skeleton.edges[:, 1]).all()
        a, b = skeleton.vertices[skeleton.edges.T]
        along = a + np.linspace(0.013, 0.97, 20)[:, None, None] * (b - a)
        assert (labels[tuple(np.rint(along / size).astype(int).T)] == label).all()


@pytest.mark.parametrize("size", [(1, 1, 1), (30, 6, 6), (0.5, 0.7, 2)])
@pytest.mark.parametrize(("blur", "count"), [(0, 9), (0.7, 5), (2, 4)])
def test_each_piece_has_one_tree_that_lies_inside_it(traced, size, blur, count):
    labels = blobs((27, 44, 51), 0, blur, count)
    check_trees(traced(labels, size=size, offset=(60, -12, 6)), labels, size)


def test_real_neurons(traced, shared):
    labels = volnet.read_volume(shared / "data/snemi3d.h5:/test/labels")[:20, :130, :130]
    check_trees(traced(labels, 16, (30, 6, 6)), labels, (30, 6, 6))


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 30, 40), (25, 1, 1), (24, 24, 24)])
def test_a_volume_that_is_all_one_object(traced, shape):
    labels = np.ones(shape, np.uint8)
    check_trees(traced(labels), labels, (1, 1, 1))


@pytest.mark.parametrize(
    ("a", "b", "radius", "size"),
    [
        ((8, 9, 7), (30, 40, 90), 2.5, (1, 1, 1)),
        ((8, 9, 7), (30, 40, 90), 6, (1, 1, 1)),
        ((24, 24, 10), (24, 23.5, 88), 7, (1, 1, 1)),  # along an edge of the cells
        ((20, 20, 10), (27, 29, 88), 7, (1, 1, 1)),  # through their faces at a shallow angle
        ((90, 80, 70), (1000, 220, 500), 55, (30, 6, 6)),
    ],
)
def test_a_tube_gives_its_axis_and_radius(traced, a, b, radius, size):
    skeleton = traced(capsule((40, 50, 100), a, b, radius, size), size=size)[1]
    length = np.linalg.norm(np.subtract(b, a))
    assert (skeleton.branch_points, skeleton.cable_length) == (0, pytest.approx(length, abs=2.5 * max(size)))
    off_axis = np.linalg.norm(np.cross(skeleton.vertices - a, np.subtract(b, a)), axis=1) / length
    assert off_axis.mean() < 0.5 * np.mean(size) and off_axis.max() < 1.5 * np.mean(size)
    assert np.median(skeleton.radii) == pytest.approx(radius, rel=0.1)


def test_a_fork_has_one_branch_point_and_its_root_in_the_soma(traced):
    shape, soma, fork = (21, 70, 110), (10, 35, 12), (10, 35, 60)
    lines = [(soma, soma, 9), (soma, fork, 4), (fork, (10, 5, 100), 2.5), (fork, (10, 65, 100), 2.5)]
    labels = np.any([capsule(shape, *line) for line in lines], axis=0)
    skeleton = traced(labels)[1]
    assert skeleton.cable_length == pytest.approx(48 + 50 + 50, rel=0.04)
    np.testing.assert_allclose(skeleton.vertices[skeleton.degrees > 2], [fork], atol=4)
    np.testing.assert_allclose(skeleton.vertices[0], soma, atol=1)
    assert traced(labels, 48, branch_length=60)[1].branch_points == 0
    assert traced(labels, 48, branch_radii=30)[1].branch_points == 0


@pytest.mark.parametrize(("shape", "radius"), [((80, 80, 80), 38), ((1, 480, 480), 230)])
def test_a_ball_thicker_than_the_context_has_its_radius(traced, shape, radius):
    middle = np.array(shape) // 2
    skeleton = traced(capsule(shape, middle, middle, radius), 16, block=48)[1]
    assert skeleton.radii[0] == pytest.approx(radius, rel=0.1)
    assert np.linalg.norm(skeleton.vertices - middle, axis=1).max() < 0.2 * radius


@pytest.mark.parametrize("limit", [7.5, 100])
def test_depths_are_scipys(limit):
    labels, size, core = blobs((12, 19, 43), 1, 3, 2), (5, 1.5, 1), Box((2, 0, 5), (12, 15, 40))
    expected = sum(ndimage.distance_transform_edt(labels == label, size) for label in (1, 2))
    np.testing.assert_allclose(depth(labels, core, size, limit), expected.clip(max=limit)[core.slices], 1e-6)


def test_precomputed_holds_what_swc_does(traced):
    labels = blobs((9, 30, 31), 2).astype(np.uint64) * (2**62 - 1)
    plain, packed = (traced(labels, size=(30, 6, 5), format=each) for each in ("swc", "precomputed"))
    assert list(plain) == list(packed) == np.unique(labels)[1:].tolist()
    for a, b in zip(plain.values(), packed.values(), strict=True):
        np.testing.assert_array_equal(a.edges, b.edges)
        np.testing.assert_allclose(np.c_[a.vertices, a.radii], np.c_[b.vertices, b.radii], atol=1e-3)


def test_a_cell_that_cuts_a_sliver_off_a_tip_bends_no_line(traced):
    skeleton = traced(capsule((1, 100, 200), (0, 50, 45), (0, 50, 158), 40), 16)[1]
    assert skeleton.cable_length == pytest.approx(113, rel=0.08)
