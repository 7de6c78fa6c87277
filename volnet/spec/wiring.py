"""Which edges join which nodes, checked, and an order in which the nodes can be computed."""

import graphlib
import itertools
import json
from collections.abc import Mapping
from functools import cached_property

from volnet.errors import did_you_mean
from volnet.fields import SpecError
from volnet.spec.edges import Edge, Weighted
from volnet.spec.nodes import Node


class Wiring:
    """Nodes in topological order, and edges in the spec's order. Inputs and outputs keep the spec's too."""

    def __init__(self, nodes: Mapping[str, Node], edges: Mapping[str, Edge]) -> None:
        self.edges = dict(edges)
        self._into: dict[str, list[str]] = {name: [] for name in nodes}
        self._out_of: dict[str, list[str]] = {name: [] for name in nodes}
        if not edges:
            raise SpecError(("edges",), "The net has no edges. Join an input node to an output node.")
        for name, edge in edges.items():
            for key, verb, node in (("from", "reads from", edge.source), ("to", "leads to", edge.target)):
                if node not in nodes:
                    raise SpecError(
                        ("edges", name, key),
                        f'edge "{name}" {verb} "{node}", which is not a node. {did_you_mean(node, nodes)}',
                    )
            self._out_of[edge.source].append(name)
            self._into[edge.target].append(name)
        self.inputs = tuple(name for name in nodes if not self._into[name])
        self.outputs = tuple(name for name in nodes if not self._out_of[name])
        self.nodes = {name: nodes[name] for name in self._in_order()}
        for name in self.inputs:
            if not self._out_of[name]:
                raise SpecError(("nodes", name), f'node "{name}" has no edges. Connect it, or remove it.')
            if not self.nodes[name].only_combines:
                raise SpecError(
                    ("nodes", name),
                    f'No edge leads to node "{name}", so it is an input, and an input has no bias, norm or '
                    "activation. Add the edge that should feed it, or remove those.",
                )
        for name, edge in edges.items():
            if isinstance(edge, Weighted) and edge.share is not None:
                self._check_share(name, edge, edge.share)

    def into(self, node: str) -> list[str]:
        """The names of the edges that feed a node, in the order in which it combines them."""
        return self._into[node]

    def out_of(self, node: str) -> list[str]:
        return self._out_of[node]

    def edges_in_order(self) -> list[tuple[str, Edge]]:
        """Each edge with its name, after all those that it depends on."""
        return [(name, self.edges[name]) for node in self.nodes for name in self._into[node]]

    def owner(self, edge: str) -> str:
        """The edge that holds this edge's weights: itself, unless it shares another's."""
        return getattr(self.edges[edge], "share", None) or edge

    @cached_property
    def last_uses(self) -> dict[str, list[str]]:
        """For each node in order, the nodes that nothing reads once it is computed."""
        last = {edge.source: edge.target for _, edge in self.edges_in_order()}
        finished: dict[str, list[str]] = {node: [] for node in self.nodes}
        for source, reader in last.items():
            finished[reader].append(source)
        return finished

    def _in_order(self) -> list[str]:
        sources = {node: [self.edges[edge].source for edge in into] for node, into in self._into.items()}
        try:
            return list(graphlib.TopologicalSorter(sources).static_order())
        except graphlib.CycleError as error:
            cycle = error.args[1]
            steps = set(itertools.pairwise(cycle))
            last = [name for name, edge in self.edges.items() if (edge.source, edge.target) in steps][-1]
            shown = cycle if len(cycle) <= 12 else [*cycle[:10], "...", cycle[-1]]
            raise SpecError(
                ("edges", last),
                f'edge "{last}" closes a cycle: {" -> ".join(shown)}. Remove it, or lead it to a new node.',
            ) from None

    def _check_share(self, name: str, edge: Weighted, wanted: str) -> None:
        place = ("edges", name, "share")
        owner = self.edges.get(wanted)
        if owner is None:
            alike = [other for other, each in self.edges.items() if each.type == edge.type and other != name]
            raise SpecError(
                place, f'edge "{name}" shares "{wanted}", which is not an edge. {did_you_mean(wanted, alike)}'
            )
        if owner.type != edge.type or getattr(owner, "share", None) is not None:
            raise SpecError(
                place,
                f'edge "{name}" shares "{wanted}", which is not a {edge.type} with weights of its own. '
                "Name the edge that holds the weights.",
            )
        for key in ("size", "repeat", "groups", "frozen"):
            ours, theirs = getattr(edge, key, None), getattr(owner, key, None)
            if ours != theirs and key in edge.model_fields_set:
                raise SpecError(
                    ("edges", name, key),
                    f'edge "{name}" shares the weights of "{wanted}", but their "{key}" differs '
                    f"({json.dumps(ours)} and {json.dumps(theirs)}). Give both the same.",
                )
