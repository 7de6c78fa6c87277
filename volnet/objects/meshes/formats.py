"""A mesh as PLY and as OBJ. `precision` is the length that a file must still tell apart."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from volnet.errors import InputError

_FACE = np.dtype([("count", "u1"), ("corners", "<u4", 3)])
_PLY = """ply
format binary_little_endian 1.0
comment Written by volnet. Lengths are in {unit}.
element vertex {vertices}
property {kind} x
property {kind} y
property {kind} z
element face {faces}
property list uchar int vertex_indices
end_header
"""
_KINDS = {"float": "<f4", "double": "<f8"}


@dataclass(frozen=True)
class Mesh:
    """`vertices` are z, y, x. `faces` go anticlockwise from outside, if those axes are right-handed."""

    vertices: np.ndarray
    faces: np.ndarray

    def mirrored(self) -> "Mesh":
        """From z, y, x to x, y, z, or back. The faces turn over too, so that they still face outwards."""
        return Mesh(self.vertices[:, ::-1], self.faces[:, ::-1])


def encode_ply(mesh: Mesh, unit: str, precision: float) -> bytes:
    mesh, faces = mesh.mirrored(), np.empty(len(mesh.faces), _FACE)
    faces["count"] = 3
    for corner in range(3):  # NumPy is slow on rows of three
        faces["corners"][:, corner] = mesh.faces[:, corner]
    kind = "float" if np.spacing(np.float32(np.abs(mesh.vertices).max())) <= precision else "double"
    header = _PLY.format(unit=unit, vertices=len(mesh.vertices), kind=kind, faces=len(faces))
    return b"".join([header.encode(), mesh.vertices.astype(_KINDS[kind]).tobytes(), faces.data])


def encode_obj(mesh: Mesh, unit: str, precision: float) -> bytes:
    mesh, number = mesh.mirrored(), f" %.{max(math.ceil(-math.log10(precision)), 0)}f"
    vertices = f"v{number * 3}\n" * len(mesh.vertices) % tuple(mesh.vertices.ravel().tolist())
    faces = "f %d %d %d\n" * len(mesh.faces) % tuple((mesh.faces + 1).ravel().tolist())
    return f"# Written by volnet. Lengths are in {unit}.\n{vertices}{faces}".encode()


def read_mesh(path: Path) -> Mesh:
    """A file that volnet wrote."""
    content = path.read_bytes()
    try:
        if path.suffix == ".obj":
            vertices, faces = (np.loadtxt(re.findall(b"(?m)^%s (.*)" % key, content)) for key in (b"v", b"f"))
            return Mesh(vertices.reshape(-1, 3), faces.reshape(-1, 3).astype(np.uint32) - 1).mirrored()
        header, _, body = content.partition(b"end_header\n")
        count, kind = re.findall(r"element vertex ([0-9]+)\nproperty (\w+)", header.decode())[0]
        vertices = np.frombuffer(body, _KINDS[kind], 3 * int(count)).reshape(-1, 3)
        return Mesh(vertices, np.frombuffer(body, _FACE, offset=vertices.nbytes)["corners"]).mirrored()
    except (ValueError, LookupError):
        raise InputError(f"{path} is not a mesh as volnet writes them.") from None
