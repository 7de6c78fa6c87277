"""The memory of one forward pass, found by going through its allocations without computing anything."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor

from volnet.machine import usable_memory
from volnet.network.accelerated import AcceleratedNetwork
from volnet.network.module import Network
from volnet.network.spectral import spectral_floats
from volnet.network.tuned import has_tuned_convolution, has_tuned_maximum
from volnet.spec import edges
from volnet.spec.costs import FLOAT
from volnet.spec.graph import Graph, Shapes

_VIEWS = (edges.Crop, edges.Identity, edges.Dropout)
# Up to this many rows, PyTorch convolves with a small kernel by copying out every window.
_UNFOLDED_ROWS = 20480


def footprint(network: Network, shapes: Shapes) -> int:
    """The most bytes held at once, inputs and weights apart.

    No arena is asked for more than this machine has, as a scheduler's workers may: plain PyTorch stands in.
    """
    spectral = network.spectral if isinstance(network, AcceleratedNetwork) else ()
    plain, limit = _Pass(network.graph, shapes, spectral), usable_memory()
    if type(network) in (Network, AcceleratedNetwork) or FLOAT * max(map(math.prod, shapes.values())) > limit:
        return plain.peak()
    try:
        return _TunedPass(network.graph, shapes).peak()
    except MemoryError:  # not even the addresses are to be had
        return max(limit + 1, plain.peak())


@dataclass(eq=False)
class _Buffer:
    """Either bytes from PyTorch, which gives them back when they are freed, or a lease on the arena."""

    heap: int = 0
    lease: Tensor | None = None


class _Pass:
    """Plain PyTorch, in which every step makes a new tensor. The `spectral` edges convolve by FFT."""

    def __init__(self, graph: Graph, shapes: Shapes, spectral: Collection[str] = ()) -> None:
        self.graph, self.shapes, self.spectral = graph, shapes, spectral
        self.values: dict[str, _Buffer] = {}
        self.parts: list[_Buffer] = []
        self.heap_peak = self.kept = 0

    def peak(self) -> int:
        for name, finished in self.graph.last_uses.items():
            for edge in self.graph.into(name):
                source = self.graph.edges[edge].source
                is_view = type(self.graph.edges[edge]) in _VIEWS
                self.parts.append(self.values[source] if is_view else self.edge(edge, self.shapes[source]))
            self.values[name] = self.node(name) if self.parts else _Buffer()  # inputs are the caller's
            self.parts.clear()
            for source in finished:
                del self.values[source]
        return self.heap_peak + FLOAT * self.kept

    def allocate(self, shape: Sequence[int], passing: int = 0) -> _Buffer:
        """A tensor, made with the help of `passing` values that are freed at once."""
        buffer = _Buffer(FLOAT * math.prod(shape))
        alive = sum(each.heap for each in {*self.values.values(), *self.parts, buffer})
        self.heap_peak = max(self.heap_peak, alive + FLOAT * passing)
        return buffer

    def edge(self, name: str, source: Sequence[int]) -> _Buffer:
        edge, shape = self.graph.edges[name], self.graph.edge_shape(name, source)
        passing = math.prod(source)  # padded, or in the library's own order
        if name in self.spectral:
            size = [w.before + n + w.after for w, n in zip(self.graph.windows[name], source[1:], strict=True)]
            kept, passing = spectral_floats(size, self.graph.weight_shape(name), self.graph.dilation(name))
            self.kept += kept
        elif isinstance(edge, edges.MaxPool | edges.MaxFilter):
            passing += 2 * math.prod(shape)  # the 64-bit place of each maximum
        elif isinstance(edge, edges.Weighted):
            passing += _blocked(source) + _blocked(shape)
            if math.prod(source[:3]) <= _UNFOLDED_ROWS and min(edge.size[1:]) <= 3:
                passing = max(passing, _unfolded(edge, source, shape))
        return self.allocate(shape, passing)

    def node(self, name: str) -> _Buffer:
        if len(self.parts) == 1 and self.graph.nodes[name].only_combines:
            return self.parts[0]
        return self.allocate(self.shapes[name], passing=math.prod(self.shapes[name]))


def _blocked(shape: Sequence[int]) -> int:
    """oneDNN fills channels up to 16, but for a net's first layer."""
    return math.prod(shape[1:]) * (shape[0] if shape[0] < 4 else -(-shape[0] // 16) * 16)


def _unfolded(edge: edges.Weighted, source: Sequence[int], shape: Sequence[int]) -> int:
    channels, positions = (source, shape) if isinstance(edge, edges.Conv) else (shape, source)
    return math.prod((*edge.size, channels[0], *positions[1:])) + math.prod(source)


class _TunedPass(_Pass):
    """The tuned engine, whose arena keeps every page that it has touched. A real one is asked, untouched."""

    def __init__(self, graph: Graph, shapes: Shapes) -> None:
        from volnet.network.tuned.memory import Arena  # numba loads only where it is used

        super().__init__(graph, shapes)
        self.arena = Arena()
        self.touched: list[tuple[int, int]] = []

    def peak(self) -> int:
        total, end = super().peak(), 0
        for start, stop in sorted(self.touched):
            total, end = total + max(stop - max(start, end), 0), max(stop, end)
        return total

    def lease(self, shape: Sequence[int]) -> _Buffer:
        volume = self.arena.volume((1, *shape))
        self.touched.append((volume.data_ptr(), volume.data_ptr() + FLOAT * volume.stride(0)))
        return _Buffer(lease=volume)

    def edge(self, name: str, source: Sequence[int]) -> _Buffer:
        edge, windows = self.graph.edges[name], self.graph.windows[name]
        if not has_tuned_convolution(edge) and not has_tuned_maximum(edge):
            return super().edge(name, source)
        padded = (source[0], *(w.before + n + w.after for w, n in zip(windows, source[1:], strict=True)))
        if padded != tuple(source) and isinstance(edge, edges.MaxFilter):
            self.allocate(padded)
        # Some methods work on a padded copy, and all on a copy of what PyTorch made.
        copy = (
            self.lease(padded) if padded != tuple(source) or self.values[edge.source].lease is None else None
        )
        result = self.lease(self.graph.edge_shape(name, source))
        del copy
        return result

    def node(self, name: str) -> _Buffer:
        node, into = self.graph.nodes[name], self.graph.into(name)
        fusing = [
            part
            for e, part in zip(into, self.parts, strict=True)
            if has_tuned_convolution(self.graph.edges[e])
        ]
        if not fusing or (len(into) > 1 and node.combine != "sum"):
            return super().node(name)
        if len(into) > 2:
            self.allocate(self.shapes[name])
        if node.norm in ("group", "instance") or node.activation.type in ("softmax", "forward_sigmoid"):
            return self.allocate(self.shapes[name], passing=2 * math.prod(self.shapes[name]))
        return self.lease(self.shapes[name]) if node.norm and len(into) > 1 else fusing[-1]
