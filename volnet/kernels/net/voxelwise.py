"""Passes that treat each voxel alone: bias, batch norm and activation, and their gradients.

A formula takes a vector from each of its volumes, then its per-channel constants, then the two arguments
of the activation. It returns what to store, or None, and the terms to sum over all voxels.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from volnet.kernels.net.activations import FUNCTIONS, GRADIENTS
from volnet.kernels.net.jobs import Driver, View, take, voxel
from volnet.kernels.net.routines import call, routine
from volnet.kernels.net.taps import row_position
from volnet.kernels.net.vectors import LANES, Code, Int, Pointer, Vector

Result = tuple[Vector | None, list[Vector]]
MOST_SUMS = 2
ROWS = 16  # in a piece of work


def _add(_: str, x: Vector, y: Vector, /, a: Vector, b: Vector) -> Result:
    return x + y, []


def _scale(
    function: str, x: Vector, /, centre: Vector, factor: Vector, shift: Vector, a: Vector, b: Vector
) -> Result:
    return FUNCTIONS[function]((x - centre) * factor + shift, a, b), []


def _moments(_: str, x: Vector, /, centre: Vector, a: Vector, b: Vector) -> Result:
    return None, [x - centre, (x - centre) * (x - centre)]


def _activation_gradient(function: str, g: Vector, y: Vector, /, a: Vector, b: Vector) -> Result:
    g = GRADIENTS[function](g, y, a, b)
    return g, [g]


def _norm_sums(
    function: str, g: Vector, y: Vector, x: Vector, /, centre: Vector, a: Vector, b: Vector
) -> Result:
    g = GRADIENTS[function](g, y, a, b)
    return None, [g, g * (x - centre)]


def _norm_gradient(
    function: str,
    g: Vector,
    y: Vector,
    x: Vector,
    /,
    centre: Vector,
    factor: Vector,
    slope: Vector,
    shift: Vector,
    a: Vector,
    b: Vector,
) -> Result:
    return GRADIENTS[function](g, y, a, b) * factor + ((x - centre) * slope + shift), []


_FORMULAS: dict[str, Callable[..., Result]] = {
    "add": _add,
    "scale": _scale,
    "moments": _moments,
    "activation_gradient": _activation_gradient,
    "norm_sums": _norm_sums,
    "norm_gradient": _norm_gradient,
}


@routine
def formula_row(
    code: Code,
    formula: str,
    function: str,
    *,
    first: Pointer,
    first_step: Int,
    second: Pointer,
    second_step: Int,
    third: Pointer,
    third_step: Int,
    target: Pointer,
    target_step: Int,
    constants: Pointer,
    sums: Pointer,
    count: Int,
    floats: Int,
) -> None:
    kinds = [parameter.kind for parameter in inspect.signature(_FORMULAS[formula]).parameters.values()]
    volumes = [(first, first_step), (second, second_step), (third, third_step)]
    volumes = volumes[: kinds.count(inspect.Parameter.POSITIONAL_ONLY) - 1]
    per_channel = len(kinds) - len(volumes) - 3
    arguments = [constants.broadcast(floats * per_channel + i) for i in range(2)]
    with code.range(count) as x, code.range(floats, step=LANES) as lane:
        values = [start[x * step + lane] for start, step in volumes]
        values += [constants[floats * i + lane] for i in range(per_channel)]
        stored, terms = _FORMULAS[formula](function, *values, *arguments)
        if stored is not None:
            target[x * target_step + lane] = stored
        for i, term in enumerate(terms):
            sums[floats * i + lane] += term


class Voxelwise(NamedTuple):
    routine: int
    first: View
    second: View
    third: View
    target: View
    constants: int
    sums: int  # zero at first. Each piece of work has its own, which keeps them short and repeatable.
    floats: int


@Driver
def run_rows(job: Any, worker: Any) -> None:
    a, b, c, target = job.first, job.second, job.third, job.target
    rows = a.batch * a.depth * a.height
    while take(worker, -(-rows // ROWS)):
        index = worker.item
        rest = (job.constants, job.sums + index * MOST_SUMS * job.floats, a.width, job.floats)
        for row in range(index * ROWS, min((index + 1) * ROWS, rows)):
            n, z, y = row_position(a, row)
            two = (voxel(a, n, z, y, 0), a.x_step, voxel(b, n, z, y, 0), b.x_step)
            others = (voxel(c, n, z, y, 0), c.x_step, voxel(target, n, z, y, 0), target.x_step)
            call(job.routine, two + others + rest)
