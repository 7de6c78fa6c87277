"""Neuroglancer's meshes. Those in shards are cut by a grid into fragments, which Draco compresses."""

from types import ModuleType

import numpy as np

from volnet.errors import import_extra
from volnet.objects.meshes.formats import Mesh

_BITS = 16
TYPE, LEGACY_TYPE = "neuroglancer_multilod_draco", "neuroglancer_legacy_mesh"
INFO = {
    "@type": TYPE,
    "vertex_quantization_bits": _BITS,
    "transform": np.eye(3, 4).ravel().tolist(),
    "lod_scale_multiplier": 1,
}


def draco() -> ModuleType:
    return import_extra("DracoPy", "formats", "--format precomputed")


def encode_legacy(mesh: Mesh) -> bytes:
    mesh = mesh.mirrored()
    return _words(len(mesh.vertices)) + mesh.vertices.astype("<f4").tobytes() + _words(mesh.faces)


def _words(values: object) -> bytes:
    return np.asarray(values, "<u4").tobytes()


def encode(mesh: Mesh, precision: np.ndarray) -> tuple[bytes, bytes]:
    """The fragments, and the manifest that follows them. Vertices are rounded to `precision` or finer."""
    mesh, most = mesh.mirrored(), 2**_BITS - 1
    origin = np.nextafter(mesh.vertices.min(axis=0).astype("<f4"), -np.inf)
    extent = mesh.vertices.max(axis=0) - origin
    counts = np.ceil(extent / precision[::-1] / most).astype(int)
    shape = np.nextafter((extent / counts).astype("<f4"), np.inf)
    pieces = _fragments(Mesh((mesh.vertices - origin) / shape, mesh.faces), counts)
    fragments = [
        draco().encode(
            np.rint(each.vertices * most).astype(np.uint32), np.ascontiguousarray(each.faces, np.uint32)
        )
        for each in pieces.values()
    ]
    level = np.array([1, 0, 0, 0], "<f4").tobytes()  # the one level of detail: its scale, and its offset
    listed = _words(len(pieces)) + _words(np.transpose(list(pieces))) + _words([*map(len, fragments)])
    return b"".join(fragments), shape.tobytes() + origin.tobytes() + _words(1) + level + listed


def _fragments(mesh: Mesh, counts: np.ndarray) -> dict[tuple[int, ...], Mesh]:
    """What lies in each unit cube of a grid, counted from its corner. They follow a Z curve."""
    if counts.max() == 1:
        return {(0, 0, 0): mesh}
    triangles, found = mesh.vertices[mesh.faces], {}
    for axis in range(3):
        for plane in range(1, counts[axis]):
            triangles = _cut(triangles, axis, plane)
    homes = np.minimum(triangles.mean(axis=1).astype(int), counts - 1)
    keys = sum(((homes >> bit & 1) << 3 * bit) @ (1, 2, 4) for bit in range(int(counts.max()).bit_length()))
    for key in np.unique(keys):
        home = homes[own := keys == key][0]
        corners = triangles[own].reshape(-1, 3) - home  # Draco welds them
        found[tuple(home)] = Mesh(corners, np.arange(len(corners)).reshape(-1, 3))
    return found


def _cut(triangles: np.ndarray, axis: int, plane: int) -> np.ndarray:
    """A triangle that crosses the plane becomes the tip at its lone corner, and two for the rest."""
    above = triangles[..., axis] > plane
    crossing = above.any(axis=1) & (triangles[..., axis] < plane).any(axis=1)
    lone = (above != (above.sum(axis=1, keepdims=True) == 2))[crossing].argmax(axis=1)
    a, b, c = (triangles[crossing, (lone + turn) % 3] for turn in range(3))
    ab, ac = (a + (end - a) * ((plane - a[:, axis]) / (end - a)[:, axis])[:, None] for end in (b, c))
    parts = (np.stack(corners, axis=1) for corners in ((a, ab, ac), (ab, b, c), (ab, c, ac)))
    return np.concatenate([triangles[~crossing], *parts])
