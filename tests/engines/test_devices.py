"""GPUs, Slurm and macOS, with stand-ins for each."""

import functools
import os
import weakref
from types import SimpleNamespace

import pytest
import torch
from inference_samples import chain, conv, spec_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from volnet import InputError, machine
from volnet.geometry import Box
from volnet.inference import memory
from volnet.inference.layout import Layout
from volnet.inference.memory import footprint
from volnet.inference.plan import best_plan, given_plan
from volnet.jobs.cluster import Cluster
from volnet.network import accelerated
from volnet.network.accelerated import AcceleratedNetwork
from volnet.network.build import find_device
from volnet.training.muon import orthogonalised

GB = 1 << 30
UNET = {"unet": {"widths": [16, 32, 64], "padding": "same"}}


class Tensors(TorchDispatchMode):
    """Notes the most bytes that new tensors hold at once, and the most values in one."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak, self.largest = weakref.WeakKeyDictionary(), 0, 0

    def __torch_dispatch__(self, function, types, args, options=None):
        result = function(*args, **options or {})
        old, new = (
            [t.untyped_storage() for t in tree_leaves(x) if torch.is_tensor(t)] for x in (args, result)
        )
        self.alive.update({storage: storage.nbytes() for storage in new if storage not in old})
        self.peak = max(self.peak, sum(self.alive.values()))
        self.largest = max(self.largest, *(size // 4 for size in self.alive.values()), 0)
        return result


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=48 * GB))


@pytest.mark.parametrize("variable", ["LOCAL_RANK", "SLURM_LOCALID"])
def test_workers_take_the_gpus_in_turn_unless_one_is_named(two_gpus, monkeypatch, variable):
    assert find_device("auto") == torch.device("cuda")
    for rank, index in enumerate([0, 1, 0, 1]):
        monkeypatch.setenv(variable, str(rank))
        assert [find_device(name).index for name in ("auto", "cuda", "cuda:1")] == [index, index, 1]


@pytest.mark.parametrize(
    "who, device, gigabytes",
    [
        ({}, "auto", 24),
        ({"workers": 2}, "cuda", 24),
        ({"workers": 3}, "auto", 12),
        ({"workers": 4}, "cuda:1", 6),
        ({"scheduler": "tls://head"}, "auto", 4),
    ],
)
def test_a_worker_plans_for_half_its_share_of_a_gpu(two_gpus, monkeypatch, who, device, gigabytes):
    network = SimpleNamespace(device=torch.device("cuda"))
    monkeypatch.setattr(memory, "usable_memory", lambda: 1000 * GB)
    assert memory.default_memory(network, Cluster(**who), device) == gigabytes * GB


@pytest.mark.parametrize("fft", [False, True])
def test_a_vast_gpu_gets_no_tensor_past_32_bits(monkeypatch, fft):
    monkeypatch.setattr(accelerated, "_GROUP", 1 << 29)  # or the meta device would take long over the groups
    graph, box = spec_of(UNET).graph, Box.of((4000,) * 3)
    network, layout = AcceleratedNetwork(graph, fft=fft).to("meta").eval(), Layout(graph, {"input": box}, box)
    plan = best_plan(layout, 1 << 50, lambda plan: memory.plan_memory(network, layout, graph.outputs, plan))
    with torch.no_grad(), Tensors() as seen:
        network(torch.empty(1, 1, *graph.patches.input_sizes(plan.patch)["input"], device="meta"))
    assert 1 << 29 < seen.largest < 1 << 31
    memory.check_tensors(network, plan)
    with pytest.raises(InputError, match="smaller --block or none, or --device cpu"):
        memory.check_tensors(network, vast := given_plan(layout, (2000,) * 3))
    memory.check_tensors(AcceleratedNetwork(graph), vast)


@pytest.mark.parametrize(
    "net, size",
    [
        (UNET, (16, 20, 24)),
        (UNET, (64, 96, 128)),
        (chain(conv(7), conv([1, 5, 5]), conv(3)), (41, 150, 203)),
        (chain(conv(3), {"type": "max_filter", "size": 2}, conv(4)), (45, 100, 131)),
    ],
)
def test_the_fft_engine_stays_within_its_estimate(net, size):
    graph = spec_of(net).graph
    network, x = (
        AcceleratedNetwork(graph, fft=True).to("meta").eval(),
        torch.empty(1, 1, *size, device="meta"),
    )
    # The meta device keeps no spectra, where a GPU does.
    spectra, kept = accelerated.SpectralConvolution._spectra, []
    with pytest.MonkeyPatch.context() as patch, torch.no_grad(), Tensors() as seen:
        patch.setattr(
            accelerated.SpectralConvolution, "_spectra", lambda *args: kept.append(spectra(*args)) or kept[-1]
        )
        network(x)
    # The estimate also leaves room for cuFFT's copies, which no tensor shows.
    assert 1 / 3 < seen.peak / footprint(network, graph.shapes({"input": size})) <= 1


def test_tiles_in_groups_give_the_convolution_and_its_gradient(monkeypatch):
    monkeypatch.setattr(accelerated, "_GROUP", 3000)
    random = torch.Generator().manual_seed(0)
    x, weight = (
        torch.randn(shape, generator=random, dtype=torch.float64, requires_grad=True)
        for shape in [(2, 3, 11, 23, 17), (4, 3, 2, 3, 3)]
    )
    both = (
        accelerated.SpectralConvolution()(x, weight, (1, 2, 1)),
        torch.conv3d(x, weight, dilation=(1, 2, 1)),
    )
    torch.testing.assert_close(*((y, torch.autograd.grad(y.square().sum(), (x, weight))) for y in both))


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="needs PyTorch 2.9")
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_a_scripts_precision_is_set_aside_for_a_pass_and_comes_back(request, precision):
    backends, seen = (torch.backends.cudnn.conv, torch.backends.cuda.matmul), []
    for backend in backends:
        request.addfinalizer(functools.partial(setattr, backend, "fp32_precision", backend.fp32_precision))
        backend.fp32_precision = precision
    network = AcceleratedNetwork(spec_of(chain(conv(1))).graph)
    kernel = network.kernel
    network.kernel = lambda name: seen.extend(each.fp32_precision for each in backends) or kernel(name)
    network(torch.ones(1, 1, 2, 3, 4))
    assert seen == ["ieee"] * 2 and [each.fp32_precision for each in backends] == [precision] * 2


class TF32(TorchDispatchMode):
    """Products keep ten bits of their float32 operands."""

    def __torch_dispatch__(self, function, types, args, options=None):
        if function.__name__ in ("mm.default", "bmm.default", "baddbmm.default") and args[0].itemsize == 4:
            args = *args[:-2], *(((x.view(torch.int32) + 4096) & -8192).view(x.dtype) for x in args[-2:])
        return function(*args, **options or {})


def test_muon_keeps_its_bound_where_products_round(monkeypatch):
    random = torch.Generator().manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(32, 432, generator=random), full_matrices=False)
    (exact,) = orthogonalised([matrix := u * 1e-6 ** torch.linspace(0, 1, 32) @ v])
    with TF32():
        # The stand-in works.
        assert not torch.linalg.matrix_norm(orthogonalised([matrix])[0] - exact, 2) < 0.5
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
        (found,) = orthogonalised([matrix])
    assert found.dtype == torch.float32 and torch.linalg.matrix_norm(found - exact, 2) < 0.05


@pytest.mark.parametrize(
    "variables, cores, gigabytes",
    [
        ("", 64, 256),
        ("CPUS_PER_TASK=4 CPUS_ON_NODE=16 MEM_PER_CPU=2048", 4, 8),
        ("CPUS_ON_NODE=6 MEM_PER_NODE=10240", 6, 10),
        ("CPUS_ON_NODE=8 MEM_PER_NODE=16384 STEP_TASKS_PER_NODE=4(x12),3", 2, 4),
        ("MEM_PER_GPU=8192 GPUS_ON_NODE=2", 64, 16),
        ("CPUS_PER_TASK=500 MEM_PER_NODE=0", 64, 256),
        ("CPUS_PER_TASK= MEM_PER_CPU=lots", 64, 256),
    ],
)
def test_slurms_share_counts_without_control_groups(monkeypatch, variables, cores, gigabytes):
    monkeypatch.setattr(os, "environ", dict(f"SLURM_{each}".split("=") for each in variables.split()))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(machine, "_limits", lambda *_: [])
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: SimpleNamespace(total=256 * GB))
    assert (machine.usable_cores(), machine.usable_memory()) == (cores, gigabytes * GB)
