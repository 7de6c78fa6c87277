"""Fill in the channel counts that a spec leaves out, forwards and backwards, until nothing changes."""

from collections import deque
from collections.abc import Callable

from volnet.fields import SpecError
from volnet.spec.edges import PRelu, Reduce, Weighted
from volnet.spec.wiring import Wiring


class _Counts:
    """The channels of each node, and those that each edge delivers. 0 stands for unknown."""

    def __init__(self, net: Wiring) -> None:
        self.net = net
        self.nodes = {name: node.channels for name, node in net.nodes.items()}
        weighted = {name: edge for name, edge in net.edges.items() if isinstance(edge, Weighted)}
        self.made = {name: edge.channels for name, edge in weighted.items() if not isinstance(edge, PRelu)}
        self.sharers: dict[str, list[str]] = {}
        for name in self.made:
            self.sharers.setdefault(net.owner(name), []).append(name)
        self.ahead, self.behind = deque(net.nodes), deque(reversed(net.nodes))

    def delivered(self, name: str) -> int:
        edge = self.net.edges[name]
        if isinstance(edge, Reduce) and 0 in edge.axes:
            return 1
        return self.made.get(name, self.nodes[edge.source])

    def give(self, node: str, count: int) -> None:
        if self.nodes[node] or count < 1:
            return
        self.nodes[node] = count
        self.behind.append(node)
        for name in self.net.out_of(node):
            self._revisit(self.net.edges[name].target)
            for twin in self.sharers.get(self.net.owner(name), ()):
                self.behind.append(self.net.edges[twin].target)

    def _revisit(self, node: str) -> None:
        self.ahead.append(node)
        self.behind.append(node)

    def _ask(self, name: str, count: int) -> None:
        if name not in self.made:
            self.give(self.net.edges[name].source, count)
        elif count > 0:
            for twin in self.sharers[self.net.owner(name)]:
                if not self.made[twin]:
                    self.made[twin] = count
                    self._revisit(self.net.edges[twin].target)

    def _forward(self, node: str) -> None:
        counts = [self.delivered(name) for name in self.net.into(node)]
        if self.net.nodes[node].joins(0):
            self.give(node, sum(counts) if all(counts) else 0)
        elif counts and (all(counts) or max(counts) > 1):  # a single channel may be broadcast to more
            self.give(node, max(counts))

    def _backward(self, node: str) -> None:
        counts = {name: self.delivered(name) for name in self.net.into(node)}
        unknown = [name for name, count in counts.items() if not count]
        if not self.net.nodes[node].joins(0):
            for name in unknown:
                self._ask(name, self.nodes[node])
        elif len(unknown) == 1:
            self._ask(unknown[0], self.nodes[node] - sum(counts.values()))
        for name in counts.keys() & self.made.keys():
            self._ask(name, counts[name])
            for twin in self.sharers[self.net.owner(name)]:
                self.give(self.net.edges[name].source, self.nodes[self.net.edges[twin].source])

    def propagate(self) -> None:
        """Forward steps go first: a backward step assumes that nothing is broadcast."""
        while self.ahead or self.behind:
            if self.ahead:
                self._forward(self.ahead.popleft())
            else:
                self._backward(self.behind.popleft())


def infer_channels(net: Wiring, of_output: Callable[[str], int]) -> tuple[dict[str, int], dict[str, int]]:
    """The channels of each node, and those that each edge delivers.

    Where the graph leaves a choice, an input has one channel, and an output has `of_output(name)`.
    """
    counts = _Counts(net)
    counts.propagate()
    for node in (*net.inputs, *net.outputs):
        counts.give(node, of_output(node) if net.into(node) else 1)
        counts.propagate()
    for node in net.nodes:
        if not net.nodes[node].joins(0):
            counts.give(node, max(map(counts.delivered, net.into(node)), default=0))
            counts.propagate()
        elif unknown := [name for name in net.into(node) if not counts.delivered(name)]:
            raise SpecError(
                ("edges", unknown[0]),
                f'Nothing says how many channels edge "{unknown[0]}" adds to the concatenation in node '
                f'"{node}". Give the edge "channels: N".',
            )
        if not counts.nodes[node]:
            raise SpecError(
                ("nodes", node), f'Nothing says how many channels node "{node}" has. Give it "channels: N".'
            )
    for name, made in counts.made.items():
        groups, taken = getattr(net.edges[name], "groups", 1), counts.nodes[net.edges[name].source]
        if taken % groups or made % groups:
            raise SpecError(
                ("edges", name, "groups"),
                f'edge "{name}" takes {taken} channels to {made}, which do not split into {groups} groups. '
                'Give "groups" a divisor of both.',
            )
        owner = net.owner(name)
        ours, theirs = ((counts.nodes[net.edges[each].source], counts.made[each]) for each in (name, owner))
        if ours != theirs:
            raise SpecError(
                ("edges", name, "share"),
                f'edge "{name}" takes {ours[0]} channels to {ours[1]}, but "{owner}", whose weights it '
                f"shares, takes {theirs[0]} to {theirs[1]}. Give their nodes the same channels.",
            )
    return counts.nodes, {name: counts.delivered(name) for name in net.edges}
