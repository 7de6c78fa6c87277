"""SWC (Cannon et al. 1998): a line of `id type x y z radius parent` for each vertex."""

import re
from pathlib import Path

import numpy as np

from volnet.errors import InputError
from volnet.objects.skeletons.skeleton import Skeleton

_COLUMNS = "id type x y z radius parent"
_UNKNOWN = ("", "na", "nan", "none", "null")


def encode(skeleton: Skeleton, unit: str) -> bytes:
    """The skeleton's edges lead from a parent to a later child. Type 0 is "undefined"."""
    parents = np.full(len(skeleton.vertices), -1)
    parents[skeleton.edges[:, 1]] = skeleton.edges[:, 0] + 1
    rows = zip(skeleton.vertices.tolist(), skeleton.radii.tolist(), parents.tolist(), strict=True)
    lines = (
        f"{node} 0 {x:.3f} {y:.3f} {z:.3f} {radius:.3f} {parent}\n"
        for node, ((z, y, x), radius, parent) in enumerate(rows, 1)
    )
    return f"# Written by volnet. Lengths are in {unit}.\n# {_COLUMNS}\n{''.join(lines)}".encode()


def _fields(line: str) -> list[str]:
    """Where something else parts the columns, a comma is a decimal mark."""
    line = line.replace('"', "")
    for fields in (line.split(";"), line.split("\t"), line.split()):
        if len(fields) >= 7 and not fields[0].endswith(","):
            return [field.strip().replace(",", ".") for field in fields]
    return [field.strip() for field in line.split(",")]


def _is_node(line: str) -> bool:
    return bool(re.match(r"""["\s]*[-+]?[0-9]""", line))


def read_swc(path: Path) -> Skeleton:
    """In the file's own unit. Nodes may come in any order, and a root's parent is negative, 0 or itself."""
    numbers: dict[int, int] = {}
    rows: list[list[float]] = []
    parents, offset = [], np.zeros(3)
    for number, whole in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        line = whole.partition("#")[0].strip()
        try:
            if shift := re.fullmatch(r"#\s*OFFSET((?:\s+[-+.0-9eE]+){3})\s*", whole):  # as Horta writes
                offset = np.array(shift[1].split(), float)
            if not line.strip('",; \t') or not (rows or _is_node(line)):  # a title, or the columns' names
                continue
            node, _, x, y, z, radius, parent = _fields(line)[:7]
            row = [float(z), float(y), float(x), 0.0 if radius.lower() in _UNKNOWN else float(radius)]
            if not np.isfinite(row).all():
                raise ValueError
            own, above = _whole(node), -1 if parent.lower() in _UNKNOWN else _whole(parent)
        except ValueError:
            raise InputError(
                f'{path}:{number}: "{whole.strip()[:80]}" is no line of SWC. Give the numbers {_COLUMNS}.'
            ) from None
        if numbers.setdefault(own, len(rows)) != len(rows):
            raise InputError(f"{path}:{number}: an earlier node has the id {own}, too. Give each its own.")
        rows.append(row)
        parents.append((number, own, above))
    if not rows:
        raise InputError(f"{path} has no nodes. SWC is UTF-8 text, with the numbers {_COLUMNS} on each line.")
    edges = []
    for number, own, above in parents:
        if above > 0 and above not in numbers:
            raise InputError(f"{path}:{number}: the parent {above} is no node. Give a root the parent -1.")
        if above in numbers and above != own:
            edges.append((numbers[above], numbers[own]))
    table = np.array(rows)
    return Skeleton(table[:, :3] + offset[::-1], np.array(edges, np.int64).reshape(-1, 2), table[:, 3])


def _whole(text: str) -> int:
    """NumPy and MATLAB write ids as `1.0` or `1.000e+00`."""
    if re.fullmatch(r"[-+]?[0-9]+", text):
        return int(text)
    if not float(text).is_integer():
        raise ValueError
    return int(float(text))
