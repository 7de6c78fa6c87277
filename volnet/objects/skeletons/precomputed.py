"""Neuroglancer's skeletons: an `info` file, and the bytes of each in a file of its own or in shards."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.objects import sharded
from volnet.objects.skeletons.skeleton import Skeleton

TYPE = "neuroglancer_skeletons"
INFO = {
    "@type": TYPE,
    "transform": np.eye(3, 4).ravel().tolist(),
    "vertex_attributes": [{"id": "radius", "data_type": "float32", "num_components": 1}],
}


def encode(skeleton: Skeleton) -> bytes:
    arrays = (
        np.array([len(skeleton.vertices), len(skeleton.edges)], "<u4"),
        skeleton.vertices[:, ::-1].astype("<f4"),
        skeleton.edges.astype("<u4"),
        skeleton.radii.astype("<f4"),
    )
    return b"".join(array.tobytes() for array in arrays)


def decode(content: bytes, info: dict[str, Any]) -> Skeleton:
    count, edge_count = np.frombuffer(content, "<u4", 2).tolist()
    stored = np.frombuffer(content, "<f4", 3 * count, 8).reshape(-1, 3)
    edges = np.frombuffer(content, "<u4", 2 * edge_count, 8 + 12 * count).reshape(-1, 2).astype(np.int64)
    if edges.max(initial=-1) >= count or not np.isfinite(stored).all():
        raise ValueError("a vertex is missing")
    radii, place = np.zeros(count), 8 + 12 * count + 8 * edge_count
    for attribute in info.get("vertex_attributes", ()):
        dtype = np.dtype(attribute["data_type"]).newbyteorder("<")
        if attribute["id"] == "radius":
            radii = np.frombuffer(content, dtype, count, place).astype(float)
        place += dtype.itemsize * attribute["num_components"] * count
    matrix = np.reshape(info.get("transform", INFO["transform"]), (3, 4)).astype(float)
    vertices = stored @ matrix[:, :3].T + matrix[:, 3]
    return Skeleton(vertices[:, ::-1], edges, radii * np.linalg.norm(matrix[:, :3], axis=0).mean())


def read_precomputed(folder: Path) -> Iterator[tuple[int, Skeleton]]:
    """By id, in nm. `folder` may also be a volume whose `info` names its skeletons."""
    try:
        info = json.loads((folder / "info").read_bytes())
        if "skeletons" in info:
            folder /= info["skeletons"]
            info = json.loads((folder / "info").read_bytes())
        if info.get("@type") != TYPE:
            raise ValueError(f'its "@type" is not {TYPE}')
        for label, content in (
            sharded.read(folder, info["sharding"]) if info.get("sharding") else _files(folder)
        ):
            yield label, decode(content, info)
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, EOFError, zlib.error) as error:
        raise InputError(f"{folder} cannot be read as precomputed skeletons: {error}.") from None


def _files(folder: Path) -> Iterator[tuple[int, bytes]]:
    """CloudVolume stores each as `<id>.gz`."""
    names = (re.fullmatch(r"([0-9]+)(\.gz)?", path.name) for path in folder.iterdir())
    for name in sorted(filter(None, names), key=lambda name: int(name[1])):
        content = (folder / name[0]).read_bytes()
        yield int(name[1]), gzip.decompress(content) if name[2] else content
