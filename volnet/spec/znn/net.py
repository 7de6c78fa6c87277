"""A `.znn` net as the sections of a spec. Every key keeps its line, so that faults point into that file."""

from pathlib import Path
from typing import Any

from volnet.errors import InputError
from volnet.spec.document import Keys
from volnet.spec.text import read_text
from volnet.spec.znn.options import Options

_FUNCTIONS = ("linear", "rectify_linear", "tanh", "soft_sign", "logistics", "forward_logistics")
_INITIALISERS = ("zero", "constant", "uniform", "gaussian", "normal", "bernoulli", "xavier", "msra")
_EDGES = ("conv", "max_filter", "max_pool", "crop", "dummy", "maxout", "dropout")


class ZnnNet:
    def __init__(self, path: Path) -> None:
        self.groups = _read_groups(path)  # as the file has them
        self.nodes, self.edges = Keys(f"{path}:1"), Keys(f"{path}:1")
        self.rates = Keys(f"{path}:1")  # the optimiser's values for each group that has its own
        self.unseeded: set[str] = set()  # groups with `seeding 0`, which take nothing from a checkpoint
        self.optional: set[str] = set()  # groups with `load 0`, which take only what fits them
        self.left_out: list[str] = []
        unused: dict[str, list[str]] = {}
        for group in self.groups:
            self._add(group)
            for key in group.unused():
                unused.setdefault(key, []).append(group.name)
        self._check_inputs()
        for key, groups in unused.items():
            why = "--engine chooses the method" if key == "fft" else "it has no effect there in ZNN's rules"
            self.left_out.append(f'"{key}" of {", ".join(groups)}: {why}')

    def _add(self, group: Options) -> None:
        name, where = group.name, group.where
        part, translate = (self.nodes, _node) if group.kind == "nodes" else (self.edges, _edge)
        if name in part:
            first = part.places[name].rpartition(":")[2]
            raise InputError(f"{where}: {group} repeats the name of line {first}. Rename one.")
        part.put(name, translate(group), where)
        if group.text("type").lower() not in ("transfer", "conv"):  # the others learn nothing
            return
        if rates := group.given("rate", "momentum", "weight_decay"):
            if self.rates.get(name, rates) != rates:
                raise InputError(f"{where}: A node and an edge with other rates share this name. Rename one.")
            self.rates.put(name, group.translated(rates), where)
        if not group.switch("seeding", True):
            self.unseeded.add(name)
        if not group.switch("load", True):
            self.optional.add(name)

    def _check_inputs(self) -> None:
        """A spec takes every node without edges into it for an input, where ZNN wants to be told."""
        inputs = {group.name for group in self.groups if group.text("type").lower() == "input"}
        fed = {edge["to"]: name for name, edge in self.edges.items()}
        if fed.keys() - self.nodes.keys():
            return  # the graph names the misspelt node
        for name, where in self.nodes.places.items():
            if name in inputs and name in fed:
                edge = f'{self.edges[fed[name]].places["to"]}: edge "{fed[name]}"'
                raise InputError(f'{edge} leads to the input "{name}". Lead it to another node.')
            if name not in inputs and name not in fed:
                raise InputError(f'{where}: No edge leads to "{name}". Add one, or make it an input.')


def _read_groups(path: Path) -> list[Options]:
    groups: list[Options] = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not (words := line.partition("#")[0].split()):
            continue
        key, value, where = words[0].lower(), " ".join(words[1:]), f"{path}:{number}"
        if key in ("nodes", "edges") and len(words) == 2:
            groups.append(Options(key, value, where))
        elif groups and value and key not in ("nodes", "edges"):
            groups[-1].add(key, value, where)
        else:
            takes = 'an option and its value, or "nodes NAME" or "edges NAME"' if groups else '"nodes NAME"'
            raise InputError(f'{where}: Found "{line.strip()[:60]}" where a ZNN net has {takes}.')
    if not groups:
        raise InputError(f"{path} is empty. Name a .znn file with groups of nodes and edges.")
    return groups


def _function(group: Options, key: str, valid: tuple[str, ...], default: str | None = None) -> dict[str, Any]:
    return {"type": group.choice(key, valid, default), "args": group.numbers(f"{key}_args")}


def _node(group: Options) -> Keys:
    kind = group.choice("type", ("input", "sum", "transfer", "maxout"))
    node: dict[str, Any] = {"channels": group.text("size"), "bias": kind == "transfer"}
    node["dense"] = group.switch("dense", False)
    if kind == "transfer":
        node["activation"] = _function(group, "function", _FUNCTIONS)
        node["init"] = _function(group, "init", _INITIALISERS, "zero")
    if kind == "maxout":
        node["combine"] = "max"
    return group.translated(node)


def _edge(group: Options) -> Keys:
    kind = group.choice("type", _EDGES)
    edge: dict[str, Any] = {"type": kind, "from": group.text("input"), "to": group.text("output")}
    if kind in ("conv", "max_filter", "max_pool"):
        edge["size"] = group.size("size")
    if kind in ("conv", "max_filter"):
        edge["dilate_after"] = group.size("stride", "1")
    if kind == "conv":
        edge |= {"repeat": group.size("repeat", "1"), "init": _function(group, "init", _INITIALISERS, "msra")}
    elif kind == "max_pool" and group.get("stride") == group["size"]:
        group.text("stride")  # pooling strides by its size anyway
    elif kind == "crop":
        edge["offset"] = group.size("offset", minimum=0)
    elif kind == "dropout":
        if not 0 < (kept := group.number("ratio", 0.5)) <= 1:
            raise group.refusal("ratio", "Give the share of voxels to keep, above 0 and up to 1.")
        edge["rate"] = round(1 - kept, 12)
    elif kind in ("dummy", "maxout"):
        edge["type"] = "identity"
    return group.translated(edge)
