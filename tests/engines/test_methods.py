"""Every plan of the tuned engine against PyTorch in float64, one layer at a time."""

import functools
import math

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from volnet.geometry import Box
from volnet.kernels.net.activations import FUNCTIONS
from volnet.kernels.net.algorithms import fourier_algorithms, real_algorithms
from volnet.kernels.net.threads import set_threads
from volnet.kernels.net.transforms import multiply_by
from volnet.network.accelerated import SpectralConvolution
from volnet.network.module import apply_activation
from volnet.network.tuned.layer import Ending, Function, Layer
from volnet.network.tuned.memory import Arena
from volnet.network.tuned.tiled import Tiled
from volnet.network.tuned.tuning import methods, plans
from volnet.network.tuned.voxelwise import scale
from volnet.spec.functions import Activation


def error(ours, exact, terms):
    """Relative to the largest value. Where there are only a few, it is the largest that such sums reach."""
    assert ours.shape == exact.shape
    return float((ours - exact).abs().max() / max(exact.abs().max(), 3 * math.sqrt(terms)))


def dirty_arena():
    """Any value that a kernel reads without having written it shows as NaN."""
    arena = Arena()
    arena.floats(2**21).fill_(math.nan)
    return arena


def check_layer(plan, layer, tolerance=1e-5):
    random, arena = torch.Generator().manual_seed(1), dirty_arena()
    method = methods(layer.kernel, layer.stride)[plan]
    size = [max(extent - 2 * pad, 1) for extent, pad in zip(layer.extent, layer.pad, strict=True)]
    x = torch.randn(layer.batch, layer.inputs, *size, generator=random)
    weight = torch.randn(layer.outputs, layer.inputs, *layer.kernel, generator=random)
    bias = torch.randn(layer.outputs, generator=random)
    addend, gradient = torch.randn(2, *layer.shape, generator=random)
    exact_weight = weight.double().requires_grad_()
    whole = torch.nn.functional.pad(x.double(), layer.margins(x))[..., *Box.of(layer.extent).slices]
    sums = torch.conv3d(whole, exact_weight, bias.double(), layer.stride, 0, layer.dilation) + addend
    sums.backward(gradient.double())

    ending = Ending(bias, addend, Function("leaky_relu", 0.5))
    y = method.convolve(layer, x, method.filters(weight, arena), ending, arena)
    assert error(y, torch.nn.functional.leaky_relu(sums.detach(), 0.5), weight[0].numel()) < tolerance
    assert (
        error(method.weight_gradient(layer, x, gradient, arena), exact_weight.grad, y[:, 0].numel())
        < 10 * tolerance
    )
    if isinstance(method, Tiled):
        check_both_gradients(method, layer, x, weight, gradient, 10 * tolerance)


def check_both_gradients(method, layer, x, weight, gradient, tolerance):
    """`x` is itself the result of an activation and a bias, and a later layer has a gradient for it too."""
    before, exact_weight = x.double().requires_grad_(), weight.double().requires_grad_()
    after, later = torch.nn.functional.leaky_relu(before, 0.5), x.flip(1).sin()
    whole = torch.nn.functional.pad(after, layer.margins(x))[..., *Box.of(layer.extent).slices]
    sums = torch.conv3d(whole, exact_weight, dilation=layer.dilation)
    torch.autograd.backward([sums, after], [gradient.double(), later.double()])

    result, for_bias, back = after.detach().float(), torch.empty(layer.inputs), layer.reversed(x.shape[2:])
    ending = Ending(for_bias, later, Function("leaky_relu", 0.5), result)
    for_x, for_weight = method.gradients(back, gradient, weight, ending, result, dirty_arena())
    terms, voxels = weight[:, 0].numel(), x[:, 0].numel()
    assert error(for_x, before.grad, terms) < tolerance
    assert error(for_weight, exact_weight.grad, voxels) < tolerance
    assert error(for_bias, before.grad.sum((0, 2, 3, 4)), terms * voxels) < tolerance


@pytest.mark.parametrize("taps", [1, 2, 3, 4, 5, 7, 20])
def test_each_algorithm_correlates_and_factors_rightly(taps):
    random = np.random.default_rng(0)
    fourier = [algorithm for axis in "zyx" for algorithm in fourier_algorithms(taps, axis)]
    for algorithm in real_algorithms(taps) + fourier:

        def apply(role, values, algorithm=algorithm):
            values = (
                [*values.real, *values.imag] if algorithm.parts == 2 and role != "output" else values.real
            )
            for stage in algorithm.stages(role):
                values = [value or 0.0 for value in multiply_by(stage, list(values))]
            return np.array(values)

        x, w = (
            [1, 1j][: algorithm.parts] @ random.normal(size=(algorithm.parts, n))
            for n in (algorithm.inputs, taps)
        )
        points = apply("input", x), apply("filter", w)
        if algorithm.axis in ("y", "x"):  # their points are still complex
            products = (points[0].view(complex) * points[1].view(complex).conj()).view(float)
        else:
            products = points[0] * points[1]
        results = [1, 1j][: algorithm.parts] @ apply("output", products).reshape(algorithm.parts, -1)
        assert results == pytest.approx(np.correlate(x, w)), algorithm


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


@pytest.mark.parametrize(
    ("plan", "kernel"),
    [
        ("winograd 6,6,6", (3, 3, 3)),
        ("winograd 4,7,8", (3, 3, 3)),
        ("winograd 1,8,8", (1, 4, 5)),
        ("winograd 3,1,6", (3, 1, 3)),
        ("fft 8,12,16", (3, 7, 7)),
        ("fft 12,2,1", (7, 1, 1)),
        ("taps", (2, 1, 3)),
        ("direct", (3, 2, 1)),
    ],
)
@given(st.data())
def test_any_channels_size_dilation_and_padding(plan, kernel, data):
    set_threads(data.draw(st.integers(1, 2)))
    dilation = data.draw(triples(1, 3))
    pad = tuple(data.draw(st.integers(0, k // 2)) * d for k, d in zip(kernel, dilation, strict=True))
    stride = data.draw(triples(1, 3)) if plan in ("taps", "direct") else (1, 1, 1)
    channels = data.draw(st.integers(1, 19)), data.draw(st.sampled_from([1, 3, 8, 17, 24, 37, 70]))
    check_layer(
        plan,
        Layer(
            data.draw(st.integers(1, 2)), *channels, data.draw(triples(1, 13)), kernel, dilation, stride, pad
        ),
    )


@pytest.mark.parametrize("plan", ["winograd 6,6,6", "winograd 4,8,8", "taps"])
@pytest.mark.parametrize("size", [(3, 43, 101), (41, 5, 6)])
def test_several_groups_of_tiles_and_runs_of_slices(plan, size):
    set_threads(2)
    check_layer(plan, Layer(1, 5, 9, size, (3, 3, 3), pad=(1, 0, 1)))


def test_a_kernel_of_twenty():
    check_layer("fft 1,32,32", Layer(1, 3, 5, (2, 15, 29), (1, 20, 20)))


def test_inaccurate_tiles_are_never_offered():
    assert "winograd 8,8,8" not in plans(Layer(1, 8, 8, (9, 9, 9), (3, 3, 3)))
    assert "winograd 8,8,8" not in plans(Layer(1, 8, 8, (9, 9, 9), (7, 7, 7)))
    assert "winograd 1,8,8" in plans(Layer(1, 8, 8, (9, 9, 9), (1, 7, 7)))


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - {"identity"}))
def test_activations_at_every_scale(name):
    activation = Activation(type=name, args=(1.7, 0.6)[: len(Activation.DEFAULTS[name])])
    values = torch.cat([torch.logspace(-8, 8, 500), -torch.logspace(-8, 8, 500), torch.tensor([0, math.nan])])
    x = values.view(1, 3, 1, 1, -1)
    y = scale(x, None, torch.ones(3), None, Function(name, *activation.args), Arena())
    floors = {
        "gelu": 5e-7,
        "linear": 1e-7,
        "hard_swish": 5e-7,
        "gelu_tanh": 1e-12,
        "silu": 1e-25,
        "mish": 1e-25,
    }
    floor = floors.get(name, 1e-30)
    torch.testing.assert_close(
        y.double(), apply_activation(activation, x.double()), rtol=1e-5, atol=floor, equal_nan=True
    )


@given(triples(1, 5), triples(1, 3), triples(1, 17))
def test_the_portable_fft_and_its_gradients(kernel, dilation, size):
    layer, random = Layer(2, 3, 4, size, kernel, dilation), torch.Generator().manual_seed(0)
    draw = functools.partial(torch.randn, generator=random, dtype=torch.float64)
    x, weight = draw(2, 3, *layer.extent, requires_grad=True), draw(4, 3, *kernel, requires_grad=True)
    ours, exact = SpectralConvolution()(x, weight, dilation), torch.conv3d(x, weight, dilation=dilation)
    gradient = draw(exact.shape)
    torch.testing.assert_close(ours, exact)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, weight), gradient) for y in (ours, exact)))


def test_the_arena_reuses_memory_but_never_while_a_view_lives():
    arena, random, held = Arena(), np.random.default_rng(0), {}
    first = arena.floats(1).data_ptr()
    for mark in range(300):
        held[mark] = arena.floats(int(random.integers(2, 999))).fill_(mark)[1:]
        if random.random() < 0.6:
            del held[random.choice(list(held))]
    assert all((part == mark).all() for mark, part in held.items())
    held.clear()
    assert arena.floats(10**6).data_ptr() == first


def test_the_arena_gives_back_only_what_is_not_in_use():
    arena = Arena()
    held = arena.floats(2**24).fill_(1)
    arena.release()
    assert arena.floats(9).data_ptr() > held.data_ptr() and held.all()
    del held
    before = psutil.Process().memory_info().rss
    arena.release()
    assert before - psutil.Process().memory_info().rss > 2**25
    assert arena.floats(9).fill_(1).all()
