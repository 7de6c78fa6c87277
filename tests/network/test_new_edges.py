"""An edge type that the engines do not know runs by its own `apply`, even if it extends one that they do."""

from typing import Literal

import pytest
import torch
import torch.nn.functional as F

from volnet.inference.unpadded import unpadded
from volnet.network.accelerated import AcceleratedNetwork
from volnet.network.module import Network
from volnet.network.tuned.module import TunedNetwork
from volnet.spec.edges import Conv, Edge, MaxFilter, base
from volnet.spec.graph import Graph
from volnet.spec.nodes import Node
from volnet.spec.windows import Window


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(base, "EDGE_TYPES", types := {})
    return types


def chain(first, second):
    edges = {"one": first(source="a", target="b"), "two": second(source="b", target="c")}
    return Graph({"a": Node(), "b": Node(channels=2), "c": Node()}, edges)


@pytest.mark.parametrize("build", [Network, TunedNetwork, lambda graph: AcceleratedNetwork(graph, fft=True)])
def test_every_engine_falls_back(registered, build):
    class Doubled(Conv):
        type: Literal["doubled"] = "doubled"

        def apply(self, x, context):
            return 2 * super().apply(x, context)

    class MinFilter(MaxFilter):
        type: Literal["min_filter"] = "min_filter"

        def apply(self, x, context):
            return -super().apply(-x, context)

    assert registered == {"doubled": Doubled, "min_filter": MinFilter}
    network = build(chain(lambda **ends: Doubled(size=2, **ends), lambda **ends: MinFilter(size=2, **ends)))
    x = torch.randn(1, 1, 5, 6, 7, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(network(x), -F.max_pool3d(-2 * F.conv3d(x, network.weight("one")), 2, 1))


def test_a_net_is_not_unpadded_around_an_edge_that_always_pads():
    class Blur(Edge):
        type: Literal["blur"] = "blur"

        def windows(self, dilation):
            return [Window.same(3, 1)] * 3

    graph = chain(lambda **ends: Conv(size=3, padding="same", **ends), Blur)
    assert unpadded(graph) is graph
