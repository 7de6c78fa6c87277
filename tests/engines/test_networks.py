"""Whole nets on each engine against the plain module in float64."""

import copy
import json
import math
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from volnet.errors import InputError
from volnet.kernels.net.vectors import LANES, vector_unit
from volnet.network import benchmark
from volnet.network.accelerated import AcceleratedNetwork
from volnet.network.build import build_network
from volnet.network.module import Network
from volnet.network.runtime import Runtime
from volnet.network.tuned import tuning
from volnet.spec import costs
from volnet.spec.load import load_spec, parse_spec

NETS = {
    "valid unet": ("unet: {widths: [5, 17], norm: none}", (18, 22, 26)),
    "same unet": ("unet: {widths: [8, 12], padding: same, residual: true, activation: elu}", (6, 10, 14)),
    "concat unet": (
        "unet: {widths: [6, 9], padding: same, skip: concat, norm: group, activation: gelu}",
        (6, 8, 10),
    ),
    "coarse unet": ("unet: {widths: [7, 16], padding: same, stride: [1, 2, 2], norm: none}", (4, 12, 20)),
    "three readers": (
        """nodes: {input: {channels: 2}, a: {channels: 17, activation: elu}, b: {}, c: {channels: 17}, d: {},
          output: {activation: tanh}}
  edges:
    one: {type: conv, from: input, to: a, size: 3, padding: same}
    near: {type: upsample, from: a, to: b, size: [1, 3, 2]}
    two: {type: conv, from: a, to: c, size: 3, padding: same}
    skip: {type: crop, from: a, to: c}
    smooth: {type: upsample, from: c, to: d, size: [1, 3, 2], mode: linear}
    left: {type: max_pool, from: b, to: output, size: [2, 3, 1]}
    right: {type: max_pool, from: d, to: output, size: [2, 3, 1]}""",
        (4, 5, 7),
    ),
    "dilated": (
        """nodes: {input: {channels: 2}, a: {channels: 9, activation: {type: tanh, args: [1.7, 0.6]}}, b: {},
          c: {channels: 11, activation: soft_sign}, d: {}, output: {channels: 3, activation: softmax}}
  edges:
    one: {type: conv, from: input, to: a, size: [1, 4, 5], flip: true}
    pool: {type: max_filter, from: a, to: b, size: 2, dilate_after: [1, 2, 3]}
    two: {type: conv, from: b, to: c, size: 3}
    wide: {type: max_filter, from: c, to: d, size: [1, 4, 3], padding: same}
    three: {type: conv, from: d, to: output, size: 1}""",
        (7, 31, 25),
    ),
    "strided": (
        """nodes: {input: {channels: 3}, a: {channels: 10, activation: leaky_relu}, mean: {},
          b: {channels: 4}, cut: {}, output: {activation: {type: linear, args: [-2, 1]}}}
  edges:
    down: {type: conv, from: input, to: a, size: 3, stride: [1, 2, 2], padding: same}
    level: {type: reduce, from: a, to: mean, axes: [c]}
    up: {type: conv_transpose, from: a, to: b, size: [1, 2, 2]}
    blur: {type: conv_transpose, from: mean, to: b, size: [1, 4, 4], stride: [1, 2, 2], padding: same}
    trim: {type: crop, from: b, to: cut, offset: [0, 1, 2], end: [0, 2, 2]}
    pool: {type: max_pool, from: cut, to: output, size: [2, 3, 2], stride: [1, 2, 2]}""",
        (4, 14, 18),
    ),
}


def graph_and_input(name):
    text, size = NETS[name]
    graph = parse_spec(f"volnet: 1\nnetwork:\n  {text}\n").graph
    return graph, torch.randn(
        2, graph.nodes["input"].channels, *size, generator=torch.Generator().manual_seed(0)
    )


def twins(graph, network):
    """`network` with nothing left at a neutral value, and the plain module in float64 with its weights."""
    random = torch.Generator().manual_seed(1)
    for value in network.state_dict().values():
        if value.ndim == 1:
            value += torch.rand(value.shape, generator=random) / 2
    exact = Network(graph).double()
    exact.load_state_dict(network.state_dict())
    return network, exact


def assert_near(ours, exact, tolerance, name=""):
    assert ours.shape == exact.shape
    assert (ours - exact).abs().max() <= tolerance * exact.abs().max() + 1e-6, name


def check_network(name, build):
    graph, x = graph_and_input(name)
    network, exact = twins(graph, build(graph))
    with torch.inference_mode():
        assert_near(network.eval()(x), exact.eval()(x.double()), 1e-4)
    for training in (True, False):
        inputs = x.clone().requires_grad_(), x.double().requires_grad_()
        for module, given in zip((network, exact), inputs, strict=True):
            module.train(training).zero_grad()
            y = module(given)
            (y * torch.arange(y.numel()).view(y.shape).sin()).mean().mul(100).backward()
        assert_near(inputs[0].grad, inputs[1].grad, 1e-3)
        for (key, ours), theirs in zip(network.named_parameters(), exact.parameters(), strict=True):
            assert_near(ours.grad, theirs.grad, 1e-3, key)
        for ours, theirs in zip(network.buffers(), exact.buffers(), strict=True):
            assert_near(ours, theirs, 1e-5)
    return network


@pytest.mark.parametrize("engine", ["auto", "winograd", "fft"])
@pytest.mark.parametrize("name", NETS)
def test_outputs_gradients_and_statistics(name, engine):
    network = check_network(name, lambda graph: build_network(graph, Runtime(engine, "cpu")))
    used = {plan.split()[0] for plan in network.choices.values()}
    assert engine == "auto" or used <= {engine, "taps"}
    assert engine != "fft" or name == "strided" or "fft" in used


@pytest.mark.parametrize("fft", [False, True])
@pytest.mark.parametrize("name", ["same unet", "dilated"])
def test_the_gpu_module_computes_the_same_on_a_cpu(name, fft):
    check_network(name, lambda graph: AcceleratedNetwork(graph, fft=fft))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("engine", ["auto", "fft"])
def test_cuda_agrees_with_the_cpu(engine):
    graph, x = graph_and_input("same unet")
    assert_near(build_network(graph, Runtime(engine, "cuda"))(x.cuda()).cpu(), Network(graph)(x), 1e-4)


@pytest.mark.parametrize("engine", ["auto", "fft"])
@pytest.mark.parametrize("name", ["same unet", "dilated"])
def test_everything_stays_on_the_chosen_device(name, engine):
    graph, x = graph_and_input(name)
    network = build_network(graph, Runtime(engine, "meta"))
    y = network(x.to("meta"))
    y.sum().backward()
    assert y.is_meta and y.shape == Network(graph)(x).shape
    assert all(parameter.grad.is_meta for parameter in network.parameters())


def test_bf16_is_close_but_not_float32():
    graph, x = graph_and_input("valid unet")
    lowered, exact = AcceleratedNetwork(graph, bf16=True)(x), Network(graph)(x)
    assert lowered.dtype == torch.float32
    assert 1e-4 < (lowered - exact).abs().max() < 5e-2


def test_what_a_machine_cannot_do_is_named():
    graph, _ = graph_and_input("valid unet")
    with pytest.raises(InputError, match="--device cpu"):
        build_network(graph, Runtime(device="cuda:99"))
    with pytest.raises(InputError, match="winograd engine runs on a CPU"):
        build_network(graph, Runtime("winograd", "meta"))


@pytest.mark.parametrize("portable", [False, True])
def test_kept_filters_follow_the_weights_however_they_change(portable):
    graph, x = graph_and_input("valid unet")
    network = AcceleratedNetwork(graph, fft=True) if portable else build_network(graph, Runtime("fft", "cpu"))
    with torch.no_grad():
        first = network(x)
        kept = first.clone()
        for parameter in network.parameters():
            parameter.data.numpy()[...] *= 0.9  # unseen by PyTorch's version counter
        exact = Network(graph)
        exact.load_state_dict(network.state_dict())
        assert_near(network(x), exact(x), 1e-4)
    assert torch.equal(first, kept)


def test_it_behaves_as_any_module_does():
    graph, x = graph_and_input("same unet")
    network = build_network(graph, Runtime(device="cpu")).eval()
    with torch.no_grad():
        y = network(x)
        assert y.is_contiguous()
        assert torch.equal(copy.deepcopy(network)(x), y)
        assert_near(y, network.double()(x.double()), 1e-4)


def test_stored_choices_repeat_bit_for_bit_on_any_thread_count():
    graph, x = graph_and_input("valid unet")
    with torch.no_grad():
        first = build_network(graph, Runtime("fft", "cpu", threads=1))
        expected = first(x)
        second = build_network(graph, Runtime("auto", "cpu", threads=2))
        second.choices.update(json.loads(json.dumps(first.choices)))
        assert torch.equal(second(x), expected)


@pytest.mark.parametrize("trained", ["bias", "weight"])
def test_frozen_parameters_and_an_unused_output_get_no_gradient(trained):
    text = """nodes: {input: {channels: 1}, a: {channels: 9, activation: elu},
    b: {channels: 2}, c: {channels: 3}}
  edges:
    one: {type: conv, from: input, to: a, size: 1}
    unused: {type: conv, from: a, to: b, size: 1}
    two: {type: conv, from: a, to: c, size: 1}"""
    graph, x = parse_spec(f"volnet: 1\nnetwork:\n  {text}\n").graph, torch.rand(1, 1, 3, 4, 5)
    found = []
    for module in (build_network(graph, Runtime(device="cpu")), Network(graph)):
        for key, parameter in module.named_parameters():
            parameter.requires_grad_(key.endswith(trained))
        module(x)["c"].square().mean().backward()
        found.append({key: each.grad for key, each in module.named_parameters() if each.grad is not None})
    assert len(found[1]) == 2
    torch.testing.assert_close(*found)


def test_ties_and_nan_in_a_maximum_go_as_in_pytorch():
    text = "nodes: {a: {channels: 3}, b: {}}\n  edges: {m: {type: max_filter, from: a, to: b, size: 2}}"
    graph = parse_spec(f"volnet: 1\nnetwork:\n  {text}\n").graph
    x = (
        torch.randint(2, (1, 3, 4, 23, 5), generator=torch.Generator().manual_seed(0))
        .float()
        .requires_grad_()
    )
    network, plain = build_network(graph, Runtime(device="cpu")), Network(graph)
    assert torch.equal(*(torch.autograd.grad(module(x).sum(), x)[0] for module in (network, plain)))
    x.data[0, 1, 2, 3, 1] = math.nan
    torch.testing.assert_close(network(x), plain(x), equal_nan=True)


def test_auto_takes_the_plan_that_timed_best_and_remembers_it(tmp_path, monkeypatch):
    layer, timed = tuning.Layer(1, 64, 64, (1, 65, 65), (1, 4, 4)), []

    def time(contenders, part, trial):
        timed.append(contenders)
        return {plan: 0.1 if plan == contenders[-1] else 1.0 for plan in contenders}

    monkeypatch.setattr(tuning, "_timings_file", lambda: tmp_path / "timings")
    monkeypatch.setattr(tuning, "_time", time)
    monkeypatch.setattr(tuning, "_WORTH_TIMING", 0)  # the estimates depend on the vector width
    monkeypatch.setattr(tuning, "_MARGIN", 100)
    (tmp_path / "timings").write_text('["cut short\n')
    for _ in range(2):
        tuning._timings.cache_clear()  # as in a new process
        assert tuning.choose("auto", layer, "infer", None) == timed[0][-1]
    tuning._timings.cache_clear()
    assert len(timed) == 1
    assert {plan.split()[0] for plan in timed[0]} >= {"winograd", "fft"}


def test_vector_units():
    assert vector_unit("aarch64", frozenset()) == (4, 32)
    assert vector_unit("x86_64", frozenset({"avx", "avx2", "avx512f"})) == (16, 32)
    assert vector_unit("AMD64", frozenset({"avx", "avx2"})) == (8, 16)


_FORCED = """
import sys, platform
sys.path.insert(0, {folder!r})
from volnet.kernels import processor
{setup}
from volnet.kernels.net.vectors import LANES, REGISTERS
import test_methods as t
for plan, kernel in [("winograd 6,6,6", (3, 3, 3)), ("taps", (3, 3, 3))]:
    t.check_layer(plan, t.Layer(2, 7, 5 * LANES - 1, (5, 14, 19), kernel, (1, 2, 1), pad=(1, 0, 1)))
print(LANES, REGISTERS)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="forces x86 instruction sets")
@pytest.mark.parametrize("lanes", [lanes for lanes in (4, 8, 16) if lanes != LANES])
def test_other_vector_widths(lanes, tmp_path):
    """Narrower instructions are forced. The register blocks of NEON and AVX-512 run on this machine's own."""
    setup, environment = {
        4: (
            "platform.machine = lambda: 'aarch64'",
            {"NUMBA_CPU_NAME": "nehalem", "NUMBA_CPU_FEATURES": "+sse4.2"},
        ),
        8: ("", {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}),
        16: ("import volnet.kernels.net.native; processor.cpu_features = lambda: frozenset({'avx512f'})", {}),
    }[lanes]
    if lanes == 8 and LANES < 8:
        pytest.skip("this processor has no AVX2")
    script = _FORCED.format(folder=str(Path(__file__).parent), setup=setup)
    environment = os.environ | environment | {"VOLNET_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == [str(lanes), "16" if lanes == 8 else "32"], done.stderr


def test_the_bench_unet_does_the_work_of_the_reference_one(shared):
    graphs = benchmark.bench_spec("unet").graph, load_spec(shared / "bench/unet.yaml").graph
    assert (
        len({costs.operations(graph, graph.shapes({"input": (1, 132, 132, 132)})) for graph in graphs}) == 1
    )


@pytest.mark.parametrize(("net", "size"), [("unet", (44, 44, 44)), ("n4", (1, 96, 97))])
def test_bench_compares_equal_work(cli, monkeypatch, net, size):
    monkeypatch.setitem(benchmark.NETS, net, (size, size))
    rows = json.loads(cli("bench", "--net", net, "--runs", 1, "--engine", "winograd", "--json").stdout)[
        "results"
    ]
    assert [row["job"] for row in rows] == ["inference", "training"]
    assert all(0 < row["error"] < 1e-4 and row["share_of_peak"] > 0 for row in rows)
    assert rows[0]["speedup"] == pytest.approx(rows[0]["plain_seconds"] / rows[0]["seconds"])
