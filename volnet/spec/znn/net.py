"""A `.znn` net as the sections of a spec. Every key keeps its line, so that faults point into that file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from volnet.errors import InputError, did_you_mean
from volnet.spec.document import Keys
from volnet.spec.znn.options import Options

_FUNCTIONS = ("linear", "rectify_linear", "tanh", "soft_sign", "logistics", "forward_logistics")
_INITIALISERS = ("zero", "constant", "uniform", "gaussian", "normal", "bernoulli", "xavier", "msra")
_EDGES = ("conv", "max_filter", "max_pool", "crop", "dummy", "maxout", "dropout")
_RATES = {"eta": "rate", "momentum": "momentum", "weight_decay": "weight_decay"}


@dataclass
class ZnnNet:
    nodes: Keys
    edges: Keys
    rates: Keys
    """The optimiser's values for each group that has its own."""
    unseeded: set[str] = field(default_factory=set)
    """Groups with `seeding 0`, which take nothing from a checkpoint."""
    optional: set[str] = field(default_factory=set)
    """Groups with `load 0`, which take from a checkpoint only what fits them."""
    left_out: list[str] = field(default_factory=list)
    groups: list[Options] = field(default_factory=list)
    """As the file has them."""


def read_net(text: str, path: Path) -> ZnnNet:
    start = f"{path}:1"
    net = ZnnNet(Keys(start), Keys(start), Keys(start), groups=_read_groups(text, path))
    inputs, unused = dict[str, bool](), dict[str, list[str]]()
    for group in net.groups:
        part = net.nodes if group.kind == "nodes" else net.edges
        if group.name in part:
            first = part.places[group.name].rpartition(":")[2]
            raise InputError(f"{group.where}: {group} repeats the name of line {first}. Rename one.")
        entry = _node(group) if group.kind == "nodes" else _edge(group)
        part.put(group.name, entry, group.where)
        if group.kind == "nodes":
            inputs[group.name] = group.text("type").lower() == "input"
        if entry.get("bias") or entry.get("type") == "conv":
            _read_learning(group, net)
        for key in group.unused():
            unused.setdefault(key, []).append(group.name)
    _check_inputs(net, inputs)
    for key, groups in unused.items():
        reason = "--engine chooses the method" if key == "fft" else "it has no effect there in ZNN's rules"
        net.left_out.append(f'"{key}" of {", ".join(groups)}: {reason}')
    return net


def _read_groups(text: str, path: Path) -> list[Options]:
    groups: list[Options] = []
    for number, line in enumerate(text.split("\n"), 1):
        if not (words := line.partition("#")[0].split()):
            continue
        key, value, where = words[0].lower(), " ".join(words[1:]), f"{path}:{number}"
        if key in ("nodes", "edges") and len(words) == 2:
            groups.append(Options(key, value, where))
        elif groups and value and key not in ("nodes", "edges"):
            groups[-1].add(key, value, where)
        else:
            expected = (
                'an option and its value, or "nodes NAME" or "edges NAME"' if groups else '"nodes NAME"'
            )
            raise InputError(f'{where}: Found "{line.strip()[:60]}" where a ZNN net has {expected}.')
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
    return group.translated(node, {"channels": "size", "activation": "function"})


def _edge(group: Options) -> Keys:
    kind = group.choice("type", _EDGES)
    edge: dict[str, Any] = {"type": kind, "from": group.text("input"), "to": group.text("output")}
    if kind in ("conv", "max_filter", "max_pool"):
        edge["size"] = group.size("size")
    if kind in ("conv", "max_filter"):
        edge["dilate_after"] = group.size("stride", "1")
    if kind == "conv":
        edge |= {"repeat": group.size("repeat", "1"), "init": _function(group, "init", _INITIALISERS, "msra")}
    elif kind == "max_pool" and group.values.get("stride") == group.values["size"]:
        group.text("stride")  # pooling strides by its size anyway
    elif kind == "crop":
        edge["offset"] = group.size("offset", minimum=0)
    elif kind == "dropout":
        if not 0 < (kept := group.number("ratio", 0.5)) <= 1:
            raise group.refusal("ratio", "Give the share of voxels to keep, above 0 and up to 1.")
        edge["rate"] = round(1 - kept, 12)
    elif kind in ("dummy", "maxout"):
        edge["type"] = "identity"
    return group.translated(
        edge, {"from": "input", "to": "output", "dilate_after": "stride", "rate": "ratio"}
    )


def _read_learning(group: Options, net: ZnnNet) -> None:
    if rates := {ours: group.number(theirs, 0) for theirs, ours in _RATES.items() if theirs in group}:
        if net.rates.get(group.name, rates) != rates:
            raise InputError(
                f"{group.where}: A node and an edge with other rates share this name. Rename one."
            )
        net.rates.put(group.name, group.translated(rates, {"rate": "eta"}), group.where)
    if not group.switch("seeding", True):
        net.unseeded.add(group.name)
    if not group.switch("load", True):
        net.optional.add(group.name)


def _check_inputs(net: ZnnNet, inputs: dict[str, bool]) -> None:
    """A spec takes every node without edges into it for an input, where ZNN wants to be told."""
    fed = {edge["to"]: name for name, edge in net.edges.items()}
    for target, name in fed.items():
        where = net.edges[name].places["to"]
        if target not in inputs:
            hint = did_you_mean(target, inputs)
            raise InputError(f'{where}: edge "{name}" leads to "{target}", which is not a node. {hint}')
        if inputs[target]:
            raise InputError(
                f'{where}: edge "{name}" leads to the input "{target}". Lead it to another node.'
            )
    for name, is_input in inputs.items():
        if not is_input and name not in fed:
            raise InputError(
                f'{net.nodes.places[name]}: No edge leads to "{name}". Add one, or make it an input.'
            )
