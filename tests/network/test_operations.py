"""Each edge, combination, activation and norm against a slow twin in NumPy."""

import itertools

import numpy as np
import pytest
import torch
from network.random_nets import net
from scipy import ndimage, special

from volnet import InputError
from volnet.network.module import Network

X = np.random.default_rng(0).normal(size=(2, 6, 7, 9))


def one_edge(edge, node=None):
    nodes = {"a": {"channels": 2}, "b": node or {}}
    return Network(net(nodes, {"e": {"from": "a", "to": "b", **edge}})).double().eval()


def run(network, x=X, **options):
    return network(torch.from_numpy(x)[None], **options)[0].detach().numpy()


def windows(x, size, stride=(1, 1, 1), dilation=(1, 1, 1)):
    """`(c, z, y, x)` of windows, each `(z, y, x)`."""
    span = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    every = np.lib.stride_tricks.sliding_window_view(x, span, axis=(1, 2, 3))
    return every[:, *(slice(None, None, step) for step in (*stride, *dilation))]


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(
    ("options", "padding"),
    [
        ({"size": (1, 1, 1)}, 0),
        ({"size": (2, 3, 4), "stride": (2, 1, 3), "dilation": (1, 2, 1)}, 0),
        ({"size": (1, 3, 2), "dilation": (1, 2, 1)}, [(0, 0), (0, 0), (2, 2), (0, 1)]),
        ({"size": (3, 1, 5), "stride": (2, 1, 3)}, [(0, 0), (0, 1), (0, 0), (1, 1)]),
    ],
)
def test_conv(options, padding, flip):
    network = one_edge({"type": "conv", "flip": flip, "padding": "same" if padding else "valid", **options})
    weight = network.weight("e").detach().numpy()
    kernel = weight[..., ::-1, ::-1, ::-1] if flip else weight
    expected = np.einsum("izyxabc,oiabc->ozyx", windows(np.pad(X, padding), **options), kernel)
    np.testing.assert_allclose(run(network), expected, atol=1e-12)


@pytest.mark.parametrize("padding", ["valid", "same"])
def test_conv_transpose(padding):
    network = one_edge({"type": "conv_transpose", "size": [1, 3, 4], "stride": [1, 2, 2], "padding": padding})
    weight, expected = network.weight("e").detach().numpy(), np.zeros((3, 6, 15, 20))
    for z, y, x in itertools.product(*map(range, X.shape[1:])):
        expected[:, z, 2 * y : 2 * y + 3, 2 * x : 2 * x + 4] += np.tensordot(
            X[:, z, y, x], weight[:, :, 0], 1
        )
    np.testing.assert_allclose(run(network), expected[..., :14, 1:19] if padding == "same" else expected)


ENDLESS = np.pad(X, [(0, 0), (0, 1), (1, 1), (0, 0)], constant_values=-np.inf)
WITHIN = (4, 5, 6)
FIXED = [
    ({"type": "identity"}, X),
    ({"type": "dropout"}, X),
    ({"type": "crop", "offset": [1, 0, 2]}, X[:, 1:-1, :, 2:-2]),
    ({"type": "crop", "offset": [1, 0, 2], "end": [0, 3, 1]}, X[:, 1:, :-3, 2:-1]),
    ({"type": "softmax"}, special.softmax(X, 0)),
    ({"type": "max_pool", "size": [1, 2, 3]}, windows(X, (1, 2, 3), (1, 2, 3)).max(WITHIN)),
    ({"type": "max_pool", "size": 2, "stride": 1}, windows(X, (2, 2, 2)).max(WITHIN)),
    ({"type": "average_pool", "size": 3, "stride": [1, 2, 3]}, windows(X, (3, 3, 3), (1, 2, 3)).mean(WITHIN)),
    (
        {"type": "max_filter", "size": 2, "dilation": [1, 2, 3]},
        windows(X, (2, 2, 2), dilation=(1, 2, 3)).max(WITHIN),
    ),
    ({"type": "max_filter", "size": [2, 3, 1], "padding": "same"}, windows(ENDLESS, (2, 3, 1)).max(WITHIN)),
    ({"type": "upsample", "size": [1, 2, 3]}, X.repeat(2, 2).repeat(3, 3)),
    (
        {"type": "upsample", "size": [1, 2, 3], "mode": "linear"},
        ndimage.zoom(X, (1, 1, 2, 3), order=1, mode="nearest", grid_mode=True),
    ),
    ({"type": "reduce"}, X.mean(0, keepdims=True)),
    ({"type": "reduce", "op": "sum", "axes": "z"}, X.sum(1, keepdims=True)),
    ({"type": "reduce", "op": "max", "axes": [0, -1]}, X.max((0, 3), keepdims=True)),
    ({"type": "reduce", "op": "min", "axes": "y,x"}, X.min((2, 3), keepdims=True)),
]


@pytest.mark.parametrize(("edge", "expected"), FIXED, ids=[edge["type"] for edge, _ in FIXED])
def test_edges_without_weights_and_their_gradients(edge, expected):
    network = one_edge(edge)
    np.testing.assert_allclose(run(network), expected, atol=1e-12)
    assert network.graph.shapes({"a": X.shape})["b"] == expected.shape
    assert torch.autograd.gradcheck(network, torch.tensor(X[None], requires_grad=True), fast_mode=True)


def test_dropout_in_training():
    torch.manual_seed(0)
    kept = run(one_edge({"type": "dropout", "rate": 0.2}).train()) / X
    assert set(kept.round(9).ravel()) == {0, 1.25}
    assert (kept == 0).mean() == pytest.approx(0.2, abs=0.05)


ROW = X.mean((0, 2), keepdims=True)


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ({"combine": "sum"}, X + ROW),
        ({"combine": "mean"}, (X + ROW) / 2),
        ({"combine": "product"}, X * ROW),
        ({"combine": "max"}, np.maximum(X, ROW)),
        ({"combine": "concat"}, np.concatenate([X, ROW.repeat(7, 2)])),
        ({"combine": "concat", "axis": -2}, np.concatenate([X, ROW.repeat(2, 0)], -2)),
        ({"combine": "concat", "axis": "x"}, np.concatenate([X, np.broadcast_to(ROW, X.shape)], 3)),
    ],
)
def test_combinations_broadcast(node, expected):
    edges = {"whole": {"type": "identity"}, "row": {"type": "reduce", "axes": ["c", "y"]}}
    graph = net(
        {"a": {"channels": 2}, "b": node}, {name: {"from": "a", "to": "b", **e} for name, e in edges.items()}
    )
    np.testing.assert_allclose(run(Network(graph)), expected, atol=1e-12)
    assert graph.shapes({"a": X.shape})["b"] == expected.shape


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        ("relu", np.maximum(X, 0)),
        ("leaky_relu", np.maximum(X, X / 100)),
        ({"type": "leaky_relu", "args": 0.3}, np.maximum(X, 0.3 * X)),
        ({"type": "elu", "args": 2}, np.where(X > 0, X, 2 * np.expm1(X))),
        ("gelu", X * special.ndtr(X)),
        ({"type": "tanh", "args": [2, 3]}, 2 * np.tanh(3 * X)),
        ({"type": "linear", "args": 2}, 2 * X),
        ("soft_sign", X / (1 + abs(X))),
        ("sigmoid", special.expit(X)),
        ("forward_sigmoid", special.expit(X)),
        ("softmax", special.softmax(X, 0)),
    ],
)
def test_activations_leave_their_input_alone(activation, expected):
    given = X.copy()
    np.testing.assert_allclose(
        run(one_edge({"type": "identity"}, {"activation": activation}), given), expected
    )
    np.testing.assert_array_equal(given, X)


@pytest.mark.parametrize(
    ("edge", "node", "squashing"),
    [("identity", "sigmoid", "sigmoid"), ("identity", "softmax", "softmax"), ("softmax", "none", "softmax")],
)
def test_logits_leave_out_the_last_squashing(edge, node, squashing):
    network = one_edge({"type": edge}, {"activation": node})
    assert network.graph.squashing("b") == squashing
    np.testing.assert_array_equal(run(network, logits=True), X)


@pytest.mark.parametrize(
    ("node", "over"),
    [
        ({"norm": "batch"}, (0, 2, 3, 4)),
        ({"norm": "instance"}, (2, 3, 4)),
        ({"norm": "group", "groups": 1}, (1, 2, 3, 4)),
    ],
)
def test_norms(node, over):
    network, batch = one_edge({"type": "identity"}, node).train(), np.stack([X, 3 * X + 1])
    expected = (batch - batch.mean(over, keepdims=True)) / np.sqrt(batch.var(over, keepdims=True) + 1e-5)
    np.testing.assert_allclose(network(torch.from_numpy(batch)).detach(), expected, atol=1e-10)


def test_a_norm_over_one_value_is_refused():
    with pytest.raises(InputError, match="Use a larger patch or batch"):
        run(one_edge({"type": "identity"}, {"norm": "batch"}).train(), X[:, :1, :1, :1])


@pytest.mark.parametrize(
    ("init", "mean", "deviation"),
    [
        ("zero", 0, 0),
        ({"type": "constant", "args": 3}, 3, 0),
        ({"type": "uniform", "args": 3}, 0, 3**0.5),
        ({"type": "uniform", "args": [1, 2]}, 1.5, 12**-0.5),
        ({"type": "gaussian", "args": [1, 2]}, 1, 2),
        ({"type": "bernoulli", "args": 0.2}, 0.2, 0.4),
        ("xavier", 0, (1 / 54) ** 0.5),
        ("msra", 0, (2 / 54) ** 0.5),
    ],
)
def test_initialisers(init, mean, deviation):
    weight = one_edge({"type": "conv", "size": 3, "init": init}, {"channels": 400}).weight("e").detach()
    assert weight.mean() == pytest.approx(mean, abs=0.03 * deviation)
    assert weight.std() == pytest.approx(deviation, rel=0.03)


def test_the_seed_alone_decides_the_weights():
    graph, before = one_edge({"type": "conv", "size": 3}).graph, torch.get_rng_state()
    first, again, other = (Network(graph, seed).weight("e") for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


def test_shared_repeated_and_frozen_weights_under_training():
    conv = {"type": "conv", "size": [1, 2, 4], "padding": "same"}
    graph = net(
        {
            "a": {"channels": 2},
            "b": {"channels": 2},
            "c.1": {},
            "training": {"norm": "batch", "frozen": True},
        },
        {
            "first": {**conv, "from": "a", "to": "b", "repeat": [1, 1, 2]},
            "second": {**conv, "from": "b", "to": "c.1", "share": "first"},
            "fixed": {**conv, "from": "c.1", "to": "training", "frozen": True},
        },
    )
    network = Network(graph).double()
    before = {key: value.clone() for key, value in network.state_dict().items()}
    network(torch.from_numpy(X)[None]).square().sum().backward()
    torch.optim.AdamW(network.parameters()).step()
    changed = {key for key, value in network.state_dict().items() if not torch.equal(value, before[key])}
    assert changed == {"first/weight", "b/bias", "c%2E1/bias"}
    weight = network.weight("second")
    assert weight is network.weight("first")
    assert torch.equal(weight[..., ::2], weight[..., 1::2])


def test_inputs_are_checked():
    network = one_edge({"type": "identity"})
    for given, message in [
        (torch.zeros(2, 3, 4, 5), r"shape \(n, c, z, y, x\), not 2 x 3 x 4 x 5"),
        (X[None], "not ndarray"),
        ({"A": torch.zeros(1, 2, 3, 4, 5)}, 'Did you mean "a"'),
        ({}, 'input "a" is missing'),
    ]:
        with pytest.raises(InputError, match=message):
            network(given)
