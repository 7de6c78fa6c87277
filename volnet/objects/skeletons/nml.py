"""NML, the tracings of webKnossos and KNOSSOS: a `thing` for each tree, with nodes in x, y, z voxels."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO
from xml.etree import ElementTree

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Spacing, spacing
from volnet.objects.skeletons.skeleton import Skeleton
from volnet.volumes.metadata import nanometres

SUFFIXES = (".nml", ".nmx", ".zip")

Tree = tuple[str, Skeleton, Spacing | None]
"""Its name, its nodes in voxels from 0, and the size of those in nm if the file states it."""


def read_nml(path: Path) -> Iterator[Tree]:
    """The trees of a file, or of all NML in a zip file, as webKnossos downloads and KNOSSOS saves them."""
    if path.suffix.lower() == ".nml":
        with path.open("rb") as file:
            yield from _trees(file, str(path))
        return
    try:
        with zipfile.ZipFile(path) as archive:
            for name in sorted(archive.namelist()):
                if name.lower().endswith((".nml", "annotation.xml")) and not Path(name).name.startswith("."):
                    with archive.open(name) as file:
                        yield from _trees(file, f"{name} in {path}")
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{path} cannot be unpacked: {error}. Download it again, or unpack it.") from None


def _trees(file: IO[bytes], where: str) -> list[Tree]:
    trees, scale, first = [], None, 0
    try:
        for _, element in ElementTree.iterparse(file):
            if element.tag == "parameters":
                scale = _scale(element.find("scale"))
                is_knossos = element.find("createdin") is not None or element.find("lastsavedin") is not None
                first = int(is_knossos and element.find("nodes_0_based") is None)
            elif element.tag == "thing":
                trees.append((element.get("name") or f"tree {element.get('id')}", _skeleton(element)))
                element.clear()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        cause = f"a node or an edge lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{where} is damaged, or is no NML: {cause}. Export the tracing again.") from None
    return [
        (name, Skeleton(tree.vertices - first, tree.edges, tree.radii), scale)
        for name, tree in trees
        if len(tree.vertices)
    ]


def _scale(element: ElementTree.Element | None) -> Spacing | None:
    if element is None:
        return None
    sizes = [nanometres(element.get(axis), element.get("unit", "nm")) or 0 for axis in "zyx"]
    if not all(0 < size < np.inf for size in sizes):
        raise ValueError(f"its scale, {element.attrib}, is no voxel size")
    return spacing(sizes)


def _skeleton(thing: ElementTree.Element) -> Skeleton:
    nodes = [node.attrib for node in thing.iterfind("nodes/node")]
    numbers = {node["id"]: number for number, node in enumerate(nodes)}
    vertices = np.array([[float(node[axis]) for axis in "zyx"] for node in nodes]).reshape(-1, 3)
    if len(numbers) < len(nodes) or not np.isfinite(vertices).all():
        raise ValueError(f"in the tree {thing.get('id')}, two nodes share an id, or one has no place")
    ends = [edge.attrib[end] for edge in thing.iterfind("edges/edge") for end in ("source", "target")]
    if absent := set(ends) - numbers.keys():
        raise ValueError(
            f"an edge of the tree {thing.get('id')} leads to the node {min(absent)}, which it lacks"
        )
    edges = np.sort(np.array([numbers[end] for end in ends], np.int64).reshape(-1, 2))
    radii = np.array([float(node.get("radius", 0)) for node in nodes])
    return Skeleton(vertices, np.unique(edges, axis=0), radii)  # an edge may be listed in both directions
