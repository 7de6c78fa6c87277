"""The kernels on processors that are not at hand, and on more threads than there are cores."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from volnet.network.build import build_network
from volnet.network.module import Network
from volnet.network.runtime import Runtime
from volnet.spec.load import load_spec, parse_spec

SCRIPT = Path(__file__).with_name("other_machines.py")
NETS = runpy.run_path(SCRIPT)["NETS"]


def ask(*words):
    return list(map(json.loads, subprocess.check_output([sys.executable, SCRIPT, *words]).splitlines()))


@pytest.mark.parametrize("target", ["xeon", "m1", "graviton"])
def test_inner_loops_use_whole_vectors_and_stay_in_registers(target):
    loops = ask("code", target, "unet")
    assert [loop for loop in loops if loop["narrow"]] == []
    arithmetic = [loop for loop in loops if loop["fused"] + loop["plain"]]
    assert {"products", "taps", "tiles", "transforms"} <= {
        loop["routine"].split(".")[0] for loop in arithmetic
    }
    assert [loop for loop in arithmetic if loop["spilled"] > loop["all"] / 20] == []

    products = [loop for loop in arithmetic if loop["routine"].startswith(("products.", "taps."))]
    assert [loop for loop in products if loop["plain"] or loop["spilled"]] == []
    for routine in {(loop["routine"], loop["constants"]) for loop in products}:
        own = [loop for loop in products if (loop["routine"], loop["constants"]) == routine]
        widest = max(own, key=lambda loop: loop["fused"])
        assert widest["fused"] >= max(widest["all"] / 4, 4), widest


def test_every_shipped_net_divides_among_64_threads():
    rows = ask("balance")
    assert {"unet", "rsunet", "n4"} < {row["net"] for row in rows}
    least = {"inference": 56, "training": 32}
    assert [row for row in rows if not least[row["job"]] <= row["speedup"]] == []
    assert [row for row in rows if row["worst_launch"]["idle_share"] > 0.05] == []


@pytest.mark.parametrize(
    ("net", "patch"), [("unet", (12, 20, 28)), ("rsunet", (3, 16, 24)), ("n4", (2, 5, 9))]
)
def test_64_threads_give_the_results_of_one(net, patch, monkeypatch):
    graph, random = load_spec(net).graph, torch.Generator().manual_seed(0)
    (size,) = graph.patches.input_sizes(graph.patches.round_up(patch)).values()
    x, network = torch.randn(2, 1, *size, generator=random), build_network(graph, Runtime(device="cpu"))

    def run(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)  # for the kernels alone
        with torch.no_grad():
            y = network.eval()(x)
        return y, torch.autograd.grad(network(x).square().sum(), list(network.parameters()))

    (y, gradients), (again, repeated), (alone, expected) = run(64), run(64), run(1)
    assert torch.equal(y, alone) and torch.equal(y, again)  # the plans are kept
    torch.testing.assert_close(y, Network(graph).eval()(x), rtol=0, atol=1e-4 * float(y.abs().max()))
    for ours, second, theirs in zip(gradients, repeated, expected, strict=True):
        assert torch.equal(ours, second)
        assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()


def test_depthwise_layers_and_gates_on_64_threads(monkeypatch):
    graph = parse_spec("""volnet: 1
network:
  nodes: {input: {channels: 19}, a: {channels: 19}, gate: {channels: 1}, output: {combine: product}}
  edges:
    apart: {type: conv, from: input, to: a, size: [2, 3, 3], groups: 19}
    mixed: {type: conv, from: a, to: gate, size: 1}
    left: {type: identity, from: a, to: output}
    right: {type: identity, from: gate, to: output}
""").graph
    x = torch.randn(2, 19, 6, 13, 25, generator=torch.Generator().manual_seed(0))
    network = build_network(graph, Runtime(device="cpu"))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    with torch.no_grad():
        ours, exact = network.eval()(x), Network(graph).double().eval()(x.double())
    assert (ours - exact).abs().max() <= 1e-5 * exact.abs().max()
