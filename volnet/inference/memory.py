"""The memory of a plan, beyond the fixed cost of the libraries and the weights.

That of a forward pass is found by going through its allocations without computing anything.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from volnet.errors import InputError
from volnet.geometry import Box, format_shape
from volnet.inference.layout import Layout
from volnet.inference.plan import MOST_VALUES, Plan, largest_tensor
from volnet.jobs.cluster import ALONE, Cluster
from volnet.machine import usable_memory
from volnet.network.accelerated import AcceleratedNetwork, spectral_floats
from volnet.network.module import Network
from volnet.network.tuned import has_tuned_convolution, has_tuned_maximum
from volnet.spec import edges
from volnet.spec.costs import FLOAT
from volnet.spec.graph import Graph, Shapes

# One in use and one being read, as stored, scaled and mirrored.
_INPUT_COPIES = 4
# One being summed and one being written, as it came, converted and in the format's own buffer.
_OUTPUT_COPIES = 4
_VIEWS = (edges.Crop, edges.Identity, edges.Dropout)
# Up to this many rows, PyTorch convolves with a small kernel by copying out every window.
_UNFOLDED_ROWS = 20480


def default_memory(network: Network, cluster: Cluster = ALONE, device_name: str = "auto") -> int:
    """Half of a worker's share of the net's device. On a CPU, blocks over 4 GB gain little.

    That is also the limit for a scheduler's workers, whose GPUs cannot be seen from here.
    """
    device = network.device
    if device.type != "cuda":
        return min(usable_memory() // 2, 4 << 30)
    gpus = 1 if ":" in device_name else torch.cuda.device_count()
    share = torch.cuda.get_device_properties(device).total_memory // math.ceil((cluster.workers or 1) / gpus)
    return min(share, 8 << 30 if cluster.scheduler else share, usable_memory()) // 2


def check_tensors(network: Network, plan: Plan) -> None:
    """Refuse a block that a GPU cannot index."""
    if network.device.type != "cpu" and largest_tensor(network.graph, plan.patch) >= MOST_VALUES:
        raise InputError(
            f"A block of {format_shape(plan.tiling.block)} has a layer of 2^31 values or more, which is too "
            "many for a GPU. Give a smaller --block or none, or --device cpu."
        )


def plan_memory(network: Network, layout: Layout, outputs: Sequence[str], plan: Plan) -> int:
    """The most bytes in use at once."""
    graph = layout.graph
    block = Box.of(plan.tiling.block, plan.tiling.box.start)
    read = sum(
        graph.nodes[node].channels * box.size for node, box in layout.context(block, plan.patch).items()
    )
    written = sum(graph.nodes[node].channels * graph.patches.on_grid(block, node).size for node in outputs)
    shapes = graph.shapes(graph.patches.input_sizes(plan.patch))
    returned = sum(math.prod(shapes[node]) for node in graph.outputs) * min(len(layout.turns), 2)
    return FLOAT * (_INPUT_COPIES * read + returned + _OUTPUT_COPIES * written) + footprint(network, shapes)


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
                channels, positions = (source, shape) if isinstance(edge, edges.Conv) else (shape, source)
                unfolded = math.prod((*edge.size, channels[0], *positions[1:]))
                passing = max(passing, unfolded + math.prod(source))
        return self.allocate(shape, passing)

    def node(self, name: str) -> _Buffer:
        if len(self.parts) == 1 and self.graph.nodes[name].only_combines:
            return self.parts[0]
        return self.allocate(self.shapes[name], passing=math.prod(self.shapes[name]))


def _blocked(shape: Sequence[int]) -> int:
    """oneDNN fills channels up to 16, but for a net's first layer."""
    return math.prod(shape[1:]) * (shape[0] if shape[0] < 4 else -(-shape[0] // 16) * 16)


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
        if not (has_tuned_convolution(edge) or has_tuned_maximum(edge) or type(edge) is edges.Upsample):
            return super().edge(name, source)
        padded = (source[0], *(w.before + n + w.after for w, n in zip(windows, source[1:], strict=True)))
        if padded != tuple(source) and isinstance(edge, edges.MaxFilter):
            self.allocate(padded)
        # Some methods work on a padded copy, and all on a copy of what PyTorch made.
        copied = padded != tuple(source) or self.values[edge.source].lease is None
        copy = self.lease(padded) if copied else None
        result = self.lease(self.graph.edge_shape(name, source))
        del copy
        return result

    def node(self, name: str) -> _Buffer:
        node, into = self.graph.nodes[name], self.graph.into(name)
        parts = zip(into, self.parts, strict=True)
        fusing = [part for edge, part in parts if has_tuned_convolution(self.graph.edges[edge])]
        if not fusing or (len(into) > 1 and node.combine != "sum"):
            return super().node(name)
        if len(into) > 2:
            self.allocate(self.shapes[name])
        if node.norm in ("group", "instance") or node.activation.type in ("softmax", "forward_sigmoid"):
            return self.allocate(self.shapes[name], passing=2 * math.prod(self.shapes[name]))
        return self.lease(self.shapes[name]) if node.norm and len(into) > 1 else fusing[-1]
