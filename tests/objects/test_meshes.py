"""`volnet mesh`: what is promised of every surface, as trimesh reads it."""

import itertools
import json

import DracoPy
import numpy as np
import pytest
import trimesh
from scipy.spatial import KDTree
from shape_samples import blobs, capsule

import volnet
from volnet.objects import sharded
from volnet.objects.meshes import precomputed
from volnet.objects.meshes.formats import Mesh, read_mesh


@pytest.fixture
def meshed(tmp_path, monkeypatch):
    """Each id's mesh, with vertices in one place merged, as a program that imports it would."""
    numbers = itertools.count()

    def run(labels, cell=128, size=(1, 1, 1), offset=None, **options):
        monkeypatch.setattr("volnet.objects.meshes.mesher.CELL", cell)
        folder = tmp_path / str(next(numbers))
        volnet.write_volume(name := folder.with_suffix(".h5"), labels, voxel_size=size, offset=offset)
        volnet.mesh(name, folder, trust_labels=True, **options)
        return {int(path.stem): trimesh.load_mesh(path) for path in folder.glob("*.[po][lb][yj]")}

    return run


def distances(mesh, points):
    """To the nearest of the triangles that lie near."""
    near = KDTree(mesh.triangles_center).query(points, min(40, len(mesh.faces)))[1]
    points = points.repeat(near.shape[1], 0)
    nearest = trimesh.triangles.closest_point(mesh.triangles[near.ravel()], points)
    return np.linalg.norm(nearest - points, axis=1).reshape(near.shape).min(axis=1)


def check_closed(meshes, labels, size=(1, 1, 1)):
    ids, counts = np.unique(labels[labels != 0], return_counts=True)
    assert sorted(meshes) == ids.tolist()
    for label, count in zip(ids.tolist(), counts, strict=True):
        assert meshes[label].is_watertight and meshes[label].is_winding_consistent
        assert meshes[label].volume == pytest.approx(count * np.prod(size), rel=0.006)


@pytest.mark.parametrize("options", [{}, {"smooth": 0, "max_error": 0}, {"max_error": 1000}])
@pytest.mark.parametrize(("blur", "count"), [(0, 1), (0, 3), (1.5, 4)])
def test_any_labels_give_closed_surfaces_of_their_volume(meshed, options, blur, count):
    labels = blobs((13, 17, 22), 0, blur, count)
    check_closed(meshed(labels, 8, (30, 5, 7), **options), labels, (30, 5, 7))


@pytest.mark.parametrize("size", [(1, 1, 1), (40, 4, 4)])
def test_small_and_thin_objects_keep_their_volume(meshed, size):
    labels = np.zeros((12, 20, 30), np.uint8)
    labels[0, 0, 0], labels[2, 2, 2:4], labels[4, 4], labels[:, 7, 7], labels[6:8, 1:3, 1:3] = range(1, 6)
    labels[9, 9:, 9:], labels[:8, 18, 10:], labels[range(8), range(9, 17), range(20, 28)] = 6, 7, 8
    check_closed(meshed(labels, 8, size), labels, size)
    check_closed(meshed(labels[:1], 8, size), labels[:1], size)
    check_closed(meshed(np.ones((8, 16, 3), np.uint8), 8, size), np.ones((8, 16, 3), int), size)


def test_a_thin_branch_of_a_large_object_keeps_its_section(meshed):
    labels = capsule((25, 25, 70), (12, 12, 12), (12, 12, 12), 11).astype(np.uint8)
    labels[12, 12, 12:] = 1
    mesh = meshed(labels, max_error=0)[1]
    branch = trimesh.intersections.mesh_plane(mesh, (1, 0, 0), (50.3, 0, 0))[..., 1:] - 12.5
    area = np.abs(branch[:, 0, 0] * branch[:, 1, 1] - branch[:, 0, 1] * branch[:, 1, 0]).sum() / 2
    assert area == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("smooth", [0, 1, 4])
def test_cells_leave_no_trace_in_the_smoothed_surface(meshed, smooth):
    labels = blobs((21, 26, 35), 1)
    whole, cut = (meshed(labels, cell, smooth=smooth, max_error=0) for cell in (128, 12))
    for label, mesh in whole.items():
        assert len(mesh.faces) == len(cut[label].faces)
        assert KDTree(mesh.triangles_center).query(cut[label].triangles_center)[0].max() < 1e-4


def test_seams_are_simplified_like_the_rest(meshed):
    labels = capsule((50, 50, 50), (24, 24, 24), (24, 24, 24), 22).astype(np.uint8)
    whole, cut = (len(meshed(labels, cell)[1].faces) for cell in (128, 25))
    assert cut < 1.8 * whole < 0.1 * len(meshed(labels, max_error=0)[1].faces)


@pytest.mark.parametrize(("size", "error"), [((10, 10, 10), 2.5), ((30, 6, 6), 7.5), ((10, 10, 10), 12)])
def test_simplifying_keeps_within_the_error(meshed, monkeypatch, size, error):
    monkeypatch.setattr("volnet.objects.meshes.mesher.restore_volume", lambda *_: None)  # a later step
    labels = (blobs((16, 20, 24), 2, 3, 1) == 1).astype(np.uint8)
    full, simple = (meshed(labels, 11, size, max_error=each)[1] for each in (0, error))
    assert len(simple.faces) < len(full.faces) / 4
    assert error / 2 < distances(simple, full.vertices).max() < error + 0.001
    assert KDTree(full.vertices).query(simple.vertices)[0].max() < error + np.linalg.norm(size) / 2 + 0.01
    assert simple.euler_number == full.euler_number


def test_a_ball_is_round_and_lies_where_its_offset_says(meshed):
    size, offset = (12, 6, 4), (1200, -600, 40)
    labels = capsule((20, 40, 60), (114, 117, 118), (114, 117, 118), 100, size).astype(np.uint8)
    mesh = meshed(labels, 16, size, offset)[1]
    radii = np.linalg.norm(mesh.vertices[:, ::-1] - np.add(offset, 120), axis=1)
    assert np.abs(radii - 100).max() < 9
    assert mesh.area == pytest.approx(4 * np.pi * 100**2, rel=0.03)


def test_far_from_the_origin_no_precision_is_lost(meshed):
    labels = blobs((6, 7, 8), 3, 1, 1)
    near, far = (meshed(labels, size=(4, 4, 4), offset=(at, 0, 0))[1] for at in (0, 4e8))
    np.testing.assert_allclose(np.sort(far.vertices - (0, 0, 4e8), 0), np.sort(near.vertices, 0), atol=1e-3)


def test_obj_holds_what_ply_does(meshed, tmp_path):
    labels = blobs((9, 10, 11), 4)
    meshed(labels)
    check_closed(meshed(labels, format="obj"), labels)
    ply, obj = read_mesh(tmp_path / "0/1.ply"), read_mesh(tmp_path / "1/1.obj")
    np.testing.assert_array_equal(ply.faces, obj.faces)
    np.testing.assert_allclose(ply.vertices, obj.vertices, atol=1e-3)


def decoded(data, manifest):
    """By Neuroglancer's description of the format. `data` ends with the fragments."""
    (shape, origin), words = np.frombuffer(manifest, "<f4", 6).reshape(2, 3), np.frombuffer(manifest, "<u4")
    places, sizes = words[12:].reshape(4, words[11])[:3].T, words[-int(words[11]) :].tolist()
    start, pieces = len(data) - sum(sizes), []
    for place, size in zip(places, sizes, strict=True):
        piece, start = DracoPy.decode(data[start : start + size]), start + size
        assert 0 <= piece.points.min() <= piece.points.max() <= 65535
        pieces.append(trimesh.Trimesh(origin + shape * (place + piece.points / 65535), piece.faces))
    return trimesh.util.concatenate(pieces), places


def test_precomputed_holds_what_ply_does(meshed, tmp_path):
    labels = blobs((9, 10, 11), 4).astype(np.uint64) * (2**62 - 1)
    plain = meshed(labels, size=(30, 6, 5), offset=(60, 6, -5))
    meshed(labels, size=(30, 6, 5), offset=(60, 6, -5), format="precomputed")
    info, shard = json.loads((tmp_path / "1/info").read_bytes()), (tmp_path / "1/0.shard").read_bytes()
    manifests = dict(sharded.read(tmp_path / "1", info["sharding"]))
    assert sorted(manifests) == sorted(plain)
    for label, manifest in manifests.items():
        mesh = decoded(shard[: shard.index(manifest)], manifest)[0]
        assert mesh.volume == pytest.approx(plain[label].volume, rel=1e-3)
        assert KDTree(plain[label].vertices).query(mesh.vertices)[0].max() < 0.01


def test_a_vast_mesh_is_cut_into_fragments_so_that_it_keeps_its_precision():
    ball = trimesh.creation.icosphere(2, 100)
    mesh, places = decoded(*precomputed.encode(Mesh(ball.vertices, ball.faces), np.array([4, 2, 1.2]) / 1000))
    assert places.tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0], [2, 0, 0], [2, 1, 0]]
    assert (mesh.area, mesh.volume) == pytest.approx((ball.area, ball.volume), rel=1e-4)
    assert KDTree(mesh.vertices[:, ::-1]).query(ball.vertices)[0].max() < 0.003


def test_real_neurons(meshed, shared):
    labels = volnet.read_volume(shared / "data/fib25.h5:/test/labels")[:40, :70, :70]
    check_closed(meshed(labels, 32, (10, 10, 10)), labels, (10, 10, 10))
