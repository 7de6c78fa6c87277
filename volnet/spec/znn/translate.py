"""A ZNN net, with its config if there is one, as a checked spec."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from volnet.spec.document import Keys
from volnet.spec.load import Spec, build_spec
from volnet.spec.znn.config import Config
from volnet.spec.znn.net import ZnnNet


@dataclass(frozen=True)
class Translation:
    spec: Spec
    net: ZnnNet
    outputs: dict[str, dict[str, Any]]
    """What to stamp on each output's predictions."""
    edge: str


def translate(path: Path, config: Path | None = None, dataset: Path | None = None) -> Translation:
    """What could not be carried over is listed in the result's `net.left_out`."""
    net = ZnnNet(path)
    where = str(path)
    network = Keys(net.nodes.where, {"nodes": net.nodes, "edges": net.edges})
    root = Keys(where, {"network": network, "data": {"normalize": "none"}})
    optimizer = Keys(where, {"type": "znn"})
    train = Keys(where, {"schedule": {"decay": "none", "warmup": 0}, "optimizer": optimizer})
    targets, stamps, edge = {}, {}, "mirror"
    if config:
        graph = build_spec(root, path).graph
        settings = Config(config, dataset, graph, net.left_out)
        train, edge = settings.train(), settings.edge
        root.put("data", settings.data(), str(config))
        for node, target in settings.targets.items():
            loss = settings.losses[node]
            output = _add_softmax(net, node, root["data"]) if loss == "softmax" else node
            targets[output] = target.model_dump() | {"loss": "zalis" if settings.malis else loss}
            stamps[output] = target.stamp(graph.nodes[node].channels)
        root.put("target", {"outputs": targets} if len(targets) > 1 else targets[output], str(config))
        settings.list_unused()
    train["optimizer"].put("layers", net.rates, where)
    for key in ("clip", "average"):  # ZNN has neither
        train.put(key, 0, where)
    root.put("train", train, train.where)
    return Translation(build_spec(root, path), net, stamps, edge)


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
    for source in (*data.get("train", ()), *data.get("validation", ())):
        for names in (source["labels"], source.get("mask")):
            if isinstance(names, dict) and name in names:
                names[output] = names.pop(name)
    return output
