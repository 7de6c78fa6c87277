"""A checked net: its channels, crops and dilations worked out, and its shapes for any input."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from volnet.errors import InputError, did_you_mean
from volnet.fields import AXES, LARGEST, SpecError
from volnet.geometry import Triple, format_shape, triple
from volnet.spec.channels import infer_channels
from volnet.spec.edges import ONE, Edge, PRelu, Reduce, Resize, Softmax, Weighted
from volnet.spec.fit import Fit, combination
from volnet.spec.nodes import Node
from volnet.spec.patches import Patches, nearest_sizes
from volnet.spec.wiring import Wiring

Shape = tuple[int, int, int, int]
Shapes = dict[str, Shape]


class Graph(Wiring):
    """Raises `SpecError` unless the nodes and edges make a net that can run.

    `output_channels` is asked about outputs whose channels do not follow from the graph. A net with a
    `patch` is only ever run at that size, and a `halo` of each patch is dropped.
    """

    def __init__(
        self,
        nodes: Mapping[str, Node],
        edges: Mapping[str, Edge],
        output_channels: Callable[[str], int] = lambda node: 0,
        patch: Triple | None = None,
        halo: Triple = (0, 0, 0),
    ) -> None:
        super().__init__(nodes, edges)
        self.patch, self.halo = patch, halo
        channels, self._delivered = infer_channels(self, output_channels)
        self._dilations: dict[str, Triple] = {}
        for name in self.nodes:
            self._dilations[name] = self._inherit_dilation(name)
            self.nodes[name] = self._complete(name, channels[name])
        windows = {name: edge.windows(self.dilation(name)) for name, edge in self.edges.items()}
        self.fit = Fit(self, windows, self._delivered)
        self.windows = self.fit.windows
        self.edges.update(self.fit.crops)
        for name, edge in self.edges.items():
            if isinstance(edge, Weighted) and edge.share:
                owner = edges[edge.share].model_dump(include={"repeat", "groups"})
                self.edges[name] = edge.model_copy(update=owner)

    def dilation(self, edge: str) -> Triple:
        """The spacing of an edge's window: its own dilation times that of the node that it reads."""
        return self.edges[edge].spacing(self._dilations[self.edges[edge].source])

    def node_dilation(self, node: str) -> Triple:
        return self._dilations[node]

    def is_convolved(self, node: str) -> bool:
        edges = (self.edges[name] for name in self.into(node))
        return any(isinstance(edge, Weighted) and not isinstance(edge, PRelu) for edge in edges)

    def weight_shape(self, name: str) -> tuple[int, ...]:
        """The shape of a convolution's weights, as PyTorch lays them out."""
        edge = self.edges[name]
        assert isinstance(edge, Weighted)
        return edge.weight_shape(self.nodes[edge.source].channels, self._delivered[name])

    def edge_shape(self, name: str, source: Sequence[int]) -> Shape:
        """The `(c, z, y, x)` that an edge delivers, given the shape of the node that it reads."""
        z, y, x = (window.size(n) for window, n in zip(self.windows[name], source[-3:], strict=True))
        return self._delivered[name], z, y, x

    def shapes(self, inputs: Mapping[str, Sequence[int]]) -> Shapes:
        """Every node's `(c, z, y, x)`, from each input's `(z, y, x)` or `(c, z, y, x)`."""
        self.check_names(inputs, "input")
        shapes = {name: self._input_shape(name, inputs) for name in self.inputs}
        for name in filter(self.into, self.nodes):
            node = self.nodes[name]
            arriving = {e: self.edge_shape(e, shapes[self.edges[e].source]) for e in self.into(name)}
            sizes = list(zip(*arriving.values(), strict=True))
            if min(map(min, sizes)) < 1:
                raise self._unfit(inputs, f'nothing is left of it by node "{name}"')
            if any(len(set(along) - {1}) > 1 for axis, along in enumerate(sizes) if not node.joins(axis)):
                raise self._unfit(inputs, combination(self, name, arriving))
            c, z, y, x = (sum(along) if node.joins(axis) else max(along) for axis, along in enumerate(sizes))
            shapes[name] = c, z, y, x
        return {name: shapes[name] for name in self.nodes}

    def input_sizes(self, first: Sequence[int]) -> dict[str, Triple]:
        """Each input's `(z, y, x)`, given a valid one for the first."""
        return {
            name: triple(int(length.at(n)) for length, n in zip(self.fit.lengths[name], first, strict=True))
            for name in self.inputs
        }

    @cached_property
    def patches(self) -> Patches:
        """Where inputs and outputs lie, and which sizes are valid."""
        return Patches(self.fit)

    def squashing(self, output: str) -> str | None:
        """`sigmoid` or `softmax` if an output ends in one, which `logits=True` leaves out."""
        node, into = self.nodes[output], self.into(output)
        if node.only_combines and len(into) == 1 and isinstance(self.edges[into[0]], Softmax):
            return "softmax"
        kind = node.activation.type.removeprefix("forward_")
        return kind if kind in ("sigmoid", "softmax") else None

    @property
    def block_dependent(self) -> list[str]:
        """The parts that see the whole block, so that the result depends on how a volume is cut."""
        parts = []
        for name, node in self.nodes.items():
            if node.norm in ("group", "instance"):
                parts.append(f'the {node.norm} norm of node "{name}"')
            if node.axis:
                parts.append(f'the concatenation along {AXES[node.axis]} in node "{name}"')
        for name, edge in self.edges.items():
            if isinstance(edge, Reduce) and (axes := [AXES[axis] for axis in sorted(edge.axes) if axis]):
                parts.append(f'the reduce over {",".join(axes)} of edge "{name}"')
            if isinstance(edge, Resize):
                parts.append(f'the resize of edge "{name}"')
        return parts or ["the net's stated patch"] * bool(self.patch)

    def check_names(self, given: Mapping[str, object], role: str) -> None:
        """Refuse names that are not those of an `input`, an `output`, or an `edge or node`."""
        valid = {"input": self.inputs, "output": self.outputs}.get(role) or [*self.nodes, *self.edges]
        for name in given:
            if name not in valid:
                raise SpecError((name,), f'"{name}" is not an {role} of the net. {did_you_mean(name, valid)}')

    def _input_shape(self, name: str, inputs: Mapping[str, Sequence[int]]) -> Shape:
        if name not in inputs:
            raise InputError(f'The net\'s input "{name}" is missing. It takes {", ".join(self.inputs)}.')
        channels, (*given, z, y, x) = self.nodes[name].channels, inputs[name]
        if given and given != [channels]:
            raise InputError(f'Input "{name}" has {given[0]} channels, but the net takes {channels}.')
        return channels, z, y, x

    def _unfit(self, inputs: Mapping[str, Sequence[int]], reason: str) -> InputError:
        def show(sizes: Mapping[str, Sequence[int]]) -> str:
            named = len(self.inputs) > 1
            return " with ".join(f'"{n}" ' * named + format_shape(sizes[n][-3:]) for n in self.inputs)

        nearest = nearest_sizes(inputs[self.inputs[0]][-3:], self.fit.smallest, self.fit.step)
        valid = " or ".join(show(self.input_sizes(size)) for size in nearest)
        return InputError(f"An input of {show(inputs)} does not fit the net: {reason}. Use {valid}.")

    def _inherit_dilation(self, name: str) -> Triple:
        brought = {}
        for edge in self.into(name):
            inherited, factor = self._dilations[self.edges[edge].source], self.edges[edge].dilate_after
            brought[triple(a * b for a, b in zip(inherited, factor, strict=True))] = edge
        if self.nodes[name].dense or not brought:
            return ONE
        (first, one), *others = brought.items()
        if others and self.out_of(name):
            second, other = others[0]
            raise SpecError(
                ("edges", other),
                f'node "{name}" gets dilation {list(first)} from "{one}" and {list(second)} from "{other}". '
                'Give both paths the same "dilate_after", or make the node "dense: true".',
            )
        if max(first) > LARGEST:
            raise SpecError(
                ("edges", one), f'edge "{one}" brings the dilation past {LARGEST}. Use fewer "dilate_after".'
            )
        return first

    def _complete(self, name: str, channels: int) -> Node:
        node = self.nodes[name]
        filled: dict[str, object] = {"channels": channels}
        if node.bias is None:
            filled["bias"] = self.is_convolved(name)
        if node.norm == "group":
            groups = filled["groups"] = node.groups or max(n for n in range(1, 9) if channels % n == 0)
            if channels % groups:
                raise SpecError(
                    ("nodes", name, "groups"),
                    f'node "{name}" has {channels} channels, which do not split into {groups} groups. '
                    f'Give "groups" a divisor of {channels}.',
                )
        return node.model_copy(update=filled)
