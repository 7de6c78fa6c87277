"""What happens to a layer's sums between the registers and memory."""

from typing import NamedTuple

from volnet.kernels.net.activations import FUNCTIONS, GRADIENTS
from volnet.kernels.net.jobs import Place, View, grid
from volnet.kernels.net.vectors import LANES, LINE, Code, Int, Vector


class Form(NamedTuple):
    """The constants of a finish: `target = function(sums + addend + bias)`.

    With `backward`, `sums + addend` is the gradient of such a function's result. It is carried back through
    the function into the target, and summed over the voxels for the bias.
    """

    function: str = "identity"
    addend: bool = False
    backward: bool = False


class Finish(NamedTuple):
    arguments: int = 0  # the function's two
    bias: int = 0
    floats: int = 0
    target: View = View()
    addend: View = View()
    result: View = View()  # these two serve `backward` alone
    totals: int = 0  # a row for each piece of work

    def begin(self, code: Code, piece: Int) -> "Finish":
        """The finish of one piece, whose totals start at 0."""
        own = self.totals + piece * self.floats
        with code.when(self.totals > 0), code.range(self.floats, step=LANES) as lane:
            code.pointer(own)[lane] = 0.0
        return self._replace(totals=own)  # type: ignore[arg-type]


class Finisher:
    """Finishes voxels that lie `gaps` apart in a slice, from `place` on."""

    def __init__(
        self, code: Code, form: Form, finish: Finish, place: Place, gaps: tuple[Int | int, ...] = (1, 1)
    ) -> None:
        views = finish.target, finish.addend, finish.result
        self._grids = [grid(code, view, place, *gaps) for view in views]
        self._arguments, self._bias, self._totals = map(code.pointer, (*finish[:2], finish.totals))
        self._form = form

    def store(self, row: Int | int, column: Int | int, lane: Int | int, sums: Vector) -> Vector:
        target, addend, result = (each.at(row, column, lane) for each in self._grids)
        form, arguments = self._form, (self._arguments.broadcast(0), self._arguments.broadcast(1))
        if form.addend:
            sums = sums + addend[0]
        if form.backward:
            value = GRADIENTS[form.function](sums, result[0], *arguments)
        else:
            value = FUNCTIONS[form.function](sums + self._bias[lane], *arguments)
        target[0] = value
        return value

    def count(self, lane: Int | int, stored: Vector) -> None:
        """Add to the totals what `store` returned, or a sum of that."""
        if self._form.backward:
            self._totals[lane] += stored

    def prefetch(self, row: Int | int, column: Int | int, lane: Int | int, vectors: int = 1) -> None:
        function, addend, backward = self._form
        for each, used in zip(self._grids, (True, addend, backward and function != "identity"), strict=True):
            for offset in range(0, vectors * LANES * used, LINE):
                each.at(row, column, lane + offset).prefetch()
