"""Seeded random nets that use the whole graph language."""

import json
import random

import torch

from volnet.spec.load import parse_spec

# A longer list would change the net of every seed.
ACTIVATIONS = ("linear", "relu", "leaky_relu", "elu", "gelu", "tanh", "soft_sign", "sigmoid")
ACTIVATIONS += ("forward_sigmoid", "softmax")


def net(nodes, edges):
    """The graph of nodes and edges given as they would be typed."""
    return parse_spec(json.dumps({"network": {"nodes": nodes, "edges": edges}})).graph


class _Builder:
    def __init__(self, seed, local):
        self.random, self.local = random.Random(seed), local
        self.nodes, self.edges = {}, {}

    def sizes(self, *choices):
        return [self.random.choice(choices) for _ in range(3)]

    def node(self, **options):
        self.nodes[name := f"n{len(self.nodes)}"] = options
        return name

    def link(self, kind, source, target=None, **options):
        target = target or self.node()
        self.edges[f"e{len(self.edges)}"] = {"type": kind, "from": source, "to": target, **options}
        return target

    def layer(self, channels=None):
        pick = self.random.choice
        norms = [None, None, "batch"] + ([] if self.local else ["group", "instance"])
        return self.node(
            channels=channels or pick([2, 3, 4]),
            activation=pick(ACTIVATIONS),
            norm=pick(norms),
            init="gaussian",
        )

    def conv(self, source, channels=None, **options):
        pick = self.random.choice
        options = {"size": self.sizes(1, 2, 3), "dilation": self.sizes(1, 1, 2), **options}
        options |= {"padding": pick(["valid", "valid", "same"]), "flip": pick([False, True])}
        return self.link("conv", source, self.layer(channels), **options)

    def keep_scale(self, source):
        pick = self.random.choice
        match self.random.randrange(8):
            case 0:
                return self.link(
                    "max_filter", source, size=self.sizes(1, 2, 3), padding=pick(["valid", "same"])
                )
            case 1:
                return self.link("crop", source, offset=self.sizes(0, 1), end=self.sizes(0, 1))
            case 2:
                return self.link(pick(["identity", "dropout", "softmax"]), source)
            case 3:
                return self.link("reduce", source, op=pick(["sum", "mean", "max", "min"]), axes="c")
            case _:
                return self.conv(source)

    def down(self, source, by):
        kind = self.random.choice(["max_pool", "average_pool", "conv"])
        if kind == "conv":
            return self.conv(source, stride=by)
        return self.link(kind, source, size=[n + self.random.randrange(2) for n in by], stride=by)

    def up(self, source, by):
        pick = self.random.choice
        if pick([False, True]):
            return self.link(
                "upsample", source, size=by, mode="nearest" if 3 in by else pick(["nearest", "linear"])
            )
        size = [n + self.random.randrange(3) for n in by]
        return self.link(
            "conv_transpose", source, self.layer(), size=size, stride=by, padding=pick(["valid", "same"])
        )

    def join(self, *branches):
        joined = self.node(combine=self.random.choice(["sum", "mean", "product", "max", "concat"]))
        for branch in branches:
            self.link("crop", self.conv(branch, 3, size=1), joined)
        return joined

    def step(self, top):
        by = self.sizes(1, 2, 2, 3)
        match self.random.randrange(7):
            case 0:
                return self.join(self.keep_scale(top), self.keep_scale(top))
            case 1:
                return self.join(self.up(self.keep_scale(self.down(top, by)), by), top)
            case 2:
                return self.down(top, self.sizes(1, 2))
            case 3:
                return self.up(top, self.sizes(1, 2))
            case 4:
                dilated = self.link("max_filter", top, size=self.sizes(1, 2), dilate_after=self.sizes(1, 2))
                end = self.keep_scale(dilated)
                self.nodes[end]["dense"] = True
                return end
            case 5 if not self.local:
                axes = self.random.sample("czyx", 2)
                gate = self.link("reduce", top, op=self.random.choice(["mean", "max"]), axes=axes)
                gated = self.node(combine=self.random.choice(["product", "sum", "concat"]))
                self.link("identity", top, gated)
                return self.link("identity", gate, gated)
            case _:
                return self.keep_scale(top)


def random_graph(seed, *, local=True):
    """Unless `local`, it may have parts that see the whole block."""
    builder = _Builder(seed, local)
    top = builder.node(channels=builder.random.choice([1, 2]))
    for _ in range(builder.random.randint(1, 4)):
        top = builder.step(top)
        if (extra := builder.random.random()) < 0.12:
            top = builder.join(top, builder.keep_scale(builder.node(channels=1)))
        elif extra < 0.24:
            builder.conv(top)
    builder.conv(top)
    return net(builder.nodes, builder.edges)


def random_inputs(graph, patch, batch=1, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return {
        name: torch.randn(batch, graph.nodes[name].channels, *size, generator=generator, dtype=dtype)
        for name, size in graph.patches.input_sizes(graph.patches.round_up(patch)).items()
    }


def named(graph, outputs):
    return outputs if isinstance(outputs, dict) else {graph.outputs[0]: outputs}
