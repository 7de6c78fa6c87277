"""A ZNN net, with its config if there is one, as a checked spec."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from volnet.affinities.layouts import DEFAULT_OFFSETS, ZNN_OFFSETS
from volnet.errors import InputError
from volnet.spec.document import Keys
from volnet.spec.graph import Graph
from volnet.spec.load import Spec, build_spec
from volnet.spec.znn.dataset import Dataset
from volnet.spec.znn.net import ZnnNet
from volnet.spec.znn.options import Options, read_ini
from volnet.targets import Target
from volnet.targets.affinities import AffinityTarget
from volnet.targets.boundary import BoundaryTarget
from volnet.targets.interior import InteriorTarget

_LOSSES = {
    "square_loss": "square",
    "square_square_loss": "square_square",
    "binomial_cross_entropy": "bce",
    "multinomial_cross_entropy": "softmax",
    "softmax_loss": "softmax",
    "auto": "auto",
}
_REASONS = {
    "the command line chooses these": (
        "fnet_spec num_threads dtype train_net_prefix train_conv_mode forward_conv_mode forward_net "
        "forward_outsz output_prefix is_train_optimize is_forward_optimize force_fft"
    ),
    "volnet logs, validates and saves in its own way": (
        "logging is_stdio is_debug is_check is_visual num_iter_per_show num_iter_per_test test_num "
        "num_iter_per_save"
    ),
}


@dataclass(frozen=True)
class Translation:
    spec: Spec
    net: ZnnNet
    outputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What to stamp on each output's predictions."""
    edge: str = "mirror"


def translate(path: Path, config: Path | None = None, dataset: Path | None = None) -> Translation:
    """What could not be carried over is listed in the result's `net.left_out`."""
    net, where = ZnnNet(path), str(path)
    optimizer = Keys(where, {"type": "znn", "layers": net.rates})
    # ZNN neither warms up, nor clips gradients, nor averages weights.
    train = {"optimizer": optimizer, "schedule": {"decay": "none", "warmup": 0}, "clip": 0, "average": 0}
    network = Keys(net.nodes.where, {"nodes": net.nodes, "edges": net.edges})
    root = Keys(where, {"network": network, "data": {"normalize": "none"}, "train": Keys(where, train)})
    bare = build_spec(root, path)
    if not config:
        return Translation(bare, net)
    graph, left_out, sections = bare.graph, net.left_out, read_ini(config)
    if (options := sections.pop("parameters", None)) is None:
        raise InputError(f'{config} has no "[parameters]" section. Name the .cfg file that ZNN was run with.')
    left_out += [f"[{section.name}]: ZNN reads only [parameters]" for section in sections.values()]
    samples, malis = Dataset(dataset, config, options, graph, left_out), options.switch("is_malis", False)
    edge = "mirror" if options.switch("is_bd_mirror", True) else "valid"
    kinds = {node: _target(options, samples, graph, node) for node in graph.outputs}
    losses = {node: _loss(options, graph, node, left_out) for node in graph.outputs}
    train |= _training(options, net, losses[graph.outputs[0]] if malis else None)
    root.put("train", options.translated(train), options.where)
    root.put("data", Keys(options.at("fdata_spec"), samples.data()), str(config))
    targets, stamps = {}, {}
    for node, target in kinds.items():
        output = _add_softmax(net, node, root["data"]) if losses[node] == "softmax" else node
        targets[output] = target.model_dump() | {"loss": "zalis" if malis else losses[node]}
        stamps[output] = target.stamp(graph.nodes[node].channels)
    root.put("target", {"outputs": targets} if len(targets) > 1 else targets[output], str(config))
    reasons = {key: reason for reason, keys in _REASONS.items() for key in keys.split()}
    for reason in (*_REASONS, None):
        if unused := [key for key in options.unused() if reasons.get(key) == reason]:
            left_out.append(f"{', '.join(unused)}: {reason or 'volnet has no such option'}")
    samples.list_unused()
    return Translation(build_spec(root, path), net, stamps, edge)


def _training(options: Options, net: ZnnNet, malis_loss: str | None) -> dict[str, Any]:
    optimizer = {"type": "znn", "layers": net.rates, "rate": 1e-4, "momentum": 0, "weight_decay": 0}
    schedule = {"decay": "exponential", "warmup": 0, "factor": 1, "every": 100}
    overall, patch = (options.switch(key, False) for key in ("is_rebalance", "is_patch_rebalance"))
    older = "patch" if patch else "global" if overall else "none"
    balance = options.choice("rebalance_mode", ("global", "patch", "none"), older)
    train: dict[str, Any] = {
        "optimizer": options.translated(optimizer | options.given("rate", "momentum", "weight_decay")),
        "schedule": options.translated(schedule | options.given("factor", "every")),
        "augment": options.switch("is_data_aug", False) and {"intensity": 0},
        "balance": balance.replace("global", "overall"),
    }
    if "train_outsz" in options:
        train["patch"] = options.size("train_outsz")
    norm = options.choice("malis_norm_type", ("none", "frac", "num", "pair", "constrain"), "none")
    constrained = options.switch("is_constrained_malis", False)
    if malis_loss:
        loss, norm = malis_loss.replace("softmax", "bce"), norm.replace("constrain", "none")
        train["zalis"] = {"constrained": constrained, "norm": norm, "loss": loss}
        if constrained:
            net.left_out.append("ZNN's variant of constrained MALIS: the textbook form takes its place")
    return train | options.given("steps", "margin")


def _target(options: Options, samples: Dataset, graph: Graph, node: str) -> Target:
    """ZNN derives affinities if either the config or the labels' section asks for them."""
    affinities = options.choice("out_type", ("boundary", "affinity", "aff")) != "boundary"
    affinities |= samples.asks_for_affinities(node)
    if (channels := graph.nodes[node].channels) not in ((3,) if affinities else (1, 2)):
        raise options.refusal(
            "out_type",
            f'The net\'s output "{node}" has {channels} channels, where affinities have 3 and a '
            "boundary map 1 or 2. Name the config that belongs to this net, or none.",
        )
    if affinities:
        return AffinityTarget(offsets=ZNN_OFFSETS)
    # A net that sees one section cannot tell where its objects end along z.
    views = (graph.patches.field_of_view(each, node) for each in graph.inputs)
    offsets = DEFAULT_OFFSETS if any(view and view[0] > 1 for view in views) else DEFAULT_OFFSETS[1:]
    return BoundaryTarget(offsets=offsets) if channels == 2 else InteriorTarget(offsets=offsets)


def _loss(options: Options, graph: Graph, node: str, left_out: list[str]) -> str:
    loss = _LOSSES[options.choice("cost_fn", _LOSSES, "auto")]
    if loss == "auto":
        loss = "bce" if graph.nodes[node].channels == 3 else "softmax"  # affinities, or a map
    if loss == "softmax" and graph.nodes[node].channels == 1:
        left_out.append(f'the softmax after "{node}": over one channel it would always give 1')
        loss = "bce"
    if loss == "bce" and graph.squashing(node) != "sigmoid":
        left_out.append(f'cross-entropy for "{node}": it has no sigmoid, so it takes the square loss')
        loss = "square"
    return loss


def _add_softmax(net: ZnnNet, name: str, data: Keys) -> str:
    """ZNN's Python applies a softmax after the net. Here it is part of the net. Returns the output's name."""
    node = net.nodes[name]
    activation = node.get("activation", {"type": "linear", "args": []})
    if activation["type"] == "linear" and activation["args"] in ([], [1], [1, 0]):
        node.put("activation", "softmax", node.where)
        return name
    output = f"{name}_softmax"
    while output in net.nodes or output in net.edges:
        output += "_"
    net.nodes.put(output, {}, node.where)
    net.edges.put(output, {"type": "softmax", "from": name, "to": output}, node.where)
    for source in data["train"] + data["validation"]:
        for names in (source["labels"], source.get("mask")):
            if isinstance(names, dict) and name in names:
                names[output] = names.pop(name)
    return output
