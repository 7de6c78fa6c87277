"""A ZNN net, with its config if there is one, as a checked spec."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from volnet.spec.document import Keys
from volnet.spec.load import Spec, build_spec
from volnet.spec.text import read_text
from volnet.spec.znn.config import OFFSETS, Config
from volnet.spec.znn.net import ZnnNet, read_net


@dataclass(frozen=True)
class Translation:
    spec: Spec
    net: ZnnNet
    outputs: dict[str, dict[str, Any]]
    """What to stamp on each output's predictions."""
    edge: str


def translate(path: Path, config: Path | None = None, dataset: Path | None = None) -> Translation:
    """What could not be carried over is listed in the result's `net.left_out`."""
    net = read_net(read_text(path), path)
    root = Keys.of({"network": Keys.of({"nodes": net.nodes, "edges": net.edges}, net.nodes.where)}, str(path))
    plain = {"schedule": {"decay": "none", "warmup": 0}, "optimizer": Keys.of({"type": "znn"}, str(path))}
    train, outputs, edge = Keys.of(plain, str(path)), {}, "mirror"
    root.put("data", {"normalize": "none"}, str(path))
    if config:
        settings = Config(config, dataset, build_spec(root, path).graph, net.left_out)
        train, edge = settings.train(), settings.edge
        root.put("data", settings.data(), str(config))
        targets = _targets(settings, net, root["data"])
        root.put(
            "target", {"outputs": targets} if len(targets) > 1 else next(iter(targets.values())), str(config)
        )
        outputs = {node: _stamp(target) for node, target in targets.items()}
        settings.list_unused()
    train["optimizer"].put("layers", net.rates, str(path))
    for key in ("clip", "average"):  # ZNN has neither
        train.put(key, 0, str(path))
    root.put("train", train, train.where)
    return Translation(build_spec(root, path), net, outputs, edge)


def _targets(settings: Config, net: ZnnNet, data: Keys) -> dict[str, dict[str, Any]]:
    targets = {}
    for node, kind in settings.targets.items():
        loss = settings.losses[node]
        target = {"type": kind, "loss": {"zalis" if settings.malis else loss: 1}}
        output = _add_softmax(net, node, data) if loss == "softmax" else node
        targets[output] = target | ({"offsets": OFFSETS} if kind == "affinities" else {})
    return targets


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


def _stamp(target: dict[str, Any]) -> dict[str, Any]:
    if target["type"] == "affinities":
        return {"offsets": OFFSETS}
    return {"layout": "interior"} if target["type"] == "interior" else {}
