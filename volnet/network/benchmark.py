"""Time a net against plain PyTorch, in turns, so that both meet the same machine."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from volnet.geometry import Triple
from volnet.kernels.net.peak import spin
from volnet.kernels.net.threads import set_threads
from volnet.network.module import Network, apply_activation
from volnet.spec import costs, edges
from volnet.spec.load import SHIPPED, Spec, load_spec

Call = Callable[[], object]

# The input sizes for inference and for training.
NETS: dict[str, tuple[Triple, Triple]] = {
    "unet": ((132, 132, 132), (84, 84, 84)),
    "n4": ((4, 350, 350), (2, 194, 194)),
    "zinet": ((68, 68, 68), (52, 52, 52)),
}


class Result(NamedTuple):
    seconds: float  # medians
    plain_seconds: float
    speedup: float
    slowest_speedup: float  # of the single turns
    fastest_speedup: float
    operations: float  # of a direct convolution
    error: float  # the largest difference of the outputs, over the largest output


class PlainNetwork(Network):
    """The peer: a copy of `network` as an expert would write it in plain PyTorch.

    Channels-last tensors and weights, the bias inside the convolution, and sums and activations in place.
    With `slices`, layers one voxel deep run as 2D operations on a batch of slices.
    """

    def __init__(self, network: Network, *, slices: bool) -> None:
        super().__init__(network.graph)
        self.slices = slices
        self.load_state_dict(network.state_dict())
        self.to(network.device, memory_format=torch.channels_last_3d).train(network.training)  # type: ignore[call-overload]

    def forward(self, x: Any, *, logits: bool = False) -> Tensor:
        values = {name: each.contiguous(memory_format=torch.channels_last_3d) for name, each in x.items()}
        return self.compute(values, logits)[self.graph.outputs[0]]

    def compute_node(self, name: str, values: Mapping[str, Tensor], *, activate: bool = True) -> Tensor:
        weighted = {e: isinstance(self.graph.edges[e], edges.Weighted) for e in self.graph.into(name)}
        first, *others = sorted(weighted, key=lambda edge: not weighted[edge])
        x = self._edge(first, values, self.bias(name))
        for edge in others:
            x += self._edge(edge, values, None)
        if (norm := self.norm(name)) is not None:
            x = norm(x)
        return apply_activation(self.graph.nodes[name].activation, x, in_place=weighted[first])

    def _edge(self, name: str, values: Mapping[str, Tensor], bias: Tensor | None) -> Tensor:
        edge, windows, dilation = self.graph.edges[name], self.graph.windows[name], self.graph.dilation(name)
        x, padding, stride = values[edge.source], [w.before for w in windows], [w.stride for w in windows]
        flat = self.slices and windows[0].span == stride[0] == 1
        if isinstance(edge, edges.ConvTranspose):
            return F.conv_transpose3d(x, self.kernel(name), bias, stride)
        if flat and isinstance(edge, edges.Conv | edges.MaxFilter | edges.MaxPool):
            slices = x.transpose(1, 2).flatten(0, 1)  # for a channels-last tensor, only a view
            if isinstance(edge, edges.Conv):
                y = F.conv2d(slices, self.kernel(name)[:, :, 0], bias, stride[1:], padding[1:], dilation[1:])
            else:
                y = F.max_pool2d(slices, edge.size[1:], stride[1:], 0, dilation[1:])
            return y.unflatten(0, (len(x), -1)).transpose(1, 2)
        if isinstance(edge, edges.Conv):
            return F.conv3d(x, self.kernel(name), bias, stride, padding, dilation)
        return self.apply_edge(name, x)


def bench_spec(name: str) -> Spec:
    return load_spec(SHIPPED / "bench" / f"{name}.yaml")


def random_inputs(network: Network, size: Triple, batch: int = 1) -> dict[str, Tensor]:
    random, graph = torch.Generator().manual_seed(0), network.graph
    return {
        name: torch.randn(batch, graph.nodes[name].channels, *each, generator=random).to(network.device)
        for name, each in graph.input_sizes(size).items()
    }


def seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def in_turns(calls: Mapping[str, Call], runs: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(runs):
        for name, call in calls.items():
            times[name].append(seconds(call))
    return times


def inference(module: nn.Module, inputs: dict[str, Tensor]) -> Callable[[], Tensor]:
    return torch.inference_mode()(lambda: module(inputs))


def training_step(module: nn.Module, inputs: dict[str, Tensor]) -> Call:
    """Forward, a squared loss, backward and AdamW. The rate is tiny, so every step does the same work."""
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-9, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        (module(inputs) - 0.5).square().mean().backward()
        optimizer.step()

    return step


def plain_forms(network: Network) -> list[PlainNetwork]:
    """The ways to write a net in plain PyTorch that could be the fastest."""
    flat = any(z.span == 1 and y.span > 1 for z, y, _ in network.graph.windows.values())
    return [PlainNetwork(network, slices=slices) for slices in (False, True)[: 1 + flat]]


def compare(network: Network, size: Triple, *, train: bool, runs: int, batch: int = 1) -> Result:
    """Time `network` and each plain form of it after a warm-up. The fastest form is the peer."""
    inputs, peers = random_inputs(network, size, batch), plain_forms(network.eval())
    ours, theirs = inference(network, inputs)(), inference(peers[0], inputs)()
    error = float((ours - theirs).abs().max() / theirs.abs().max())
    modules = {"volnet": network} | {f"plain {index}": peer for index, peer in enumerate(peers)}
    job = training_step if train else inference
    calls = {name: job(each.train(train), inputs) for name, each in modules.items()}
    warming = {name: seconds(call) for name, call in calls.items()}
    slow = 3 * min(took for name, took in warming.items() if name != "volnet")
    calls = {name: call for name, call in calls.items() if name == "volnet" or warming[name] <= slow}
    times = in_turns(calls, runs)
    own = times.pop("volnet")
    plain = min(times.values(), key=statistics.median)
    ratios = [a / b for a, b in zip(plain, own, strict=True)]
    shapes = network.graph.shapes({name: x.shape[1:] for name, x in inputs.items()})
    work = costs.operations(network.graph, shapes) * batch * (3 if train else 1)
    medians = statistics.median(own), statistics.median(plain), statistics.median(ratios)
    return Result(*medians, min(ratios), max(ratios), work, error)


def peak_operations_per_second(threads: int) -> float:
    """What the processor reaches with nothing but float32 multiply-adds."""
    set_threads(threads)
    rounds = 10**7
    each = spin(rounds)
    return threads * each / min(seconds(lambda: spin(rounds)) for _ in range(5))
