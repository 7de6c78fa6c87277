import numpy as np
import pytest
import torch
from torch.nn import functional

import volnet
from volnet.network.module import Network
from volnet.spec.load import parse_spec
from volnet.spec.targets import parse_targets
from volnet.spec.training import Optimizer, Schedule, Train
from volnet.targets.codes import UNKNOWN
from volnet.training.objectives.losses import Losses
from volnet.training.objectives.objective import Objective
from volnet.training.optimizers import build_optimizer
from volnet.training.schedule import rate_factor, share_done

SHAPE = (4, 5, 6)


def evaluate(name, logits, codes, *, squashing="sigmoid", target=None, balance="none", **settings):
    """A loss, its gradient, and the truth."""
    objective = Objective(parse_targets(target or {}), len(logits), squashing, {name: 1.0}, balance)
    truth = objective.truth([objective.derive(np.asarray(codes, np.int32))])
    logits = torch.tensor(np.asarray(logits)[None], dtype=torch.float32, requires_grad=True)
    loss = Losses(logits, truth, objective, Train(**settings)).weighted(with_zalis=True)[name]
    return loss.item(), torch.autograd.grad(loss, logits)[0][0].numpy(), truth


@pytest.fixture
def case():
    rng = np.random.default_rng(0)
    return rng.normal(0, 2, (3, *SHAPE)), rng.integers(UNKNOWN, 3, SHAPE)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(
    "name, formula",
    [
        ("bce", lambda p, t: -(t * np.log(p) + (1 - t) * np.log(1 - p))),
        ("square", lambda p, t: (p - t) ** 2),
        (
            "square_square",
            lambda p, t: t * np.maximum(0.8 - p, 0) ** 2 + (1 - t) * np.maximum(p - 0.2, 0) ** 2,
        ),
    ],
)
@pytest.mark.parametrize("balance", ["none", "patch"])
def test_losses_are_their_formulas_over_the_known_edges(case, name, formula, balance):
    loss, gradient, truth = evaluate(name, *case, balance=balance)
    known = truth.known[0]

    def expected(logits):
        return (formula(sigmoid(logits), truth.target[0]) * truth.weights[0])[known].mean()

    assert loss == pytest.approx(expected(case[0]), rel=1e-5)
    nudge = 1e-5 * np.random.default_rng(1).normal(size=gradient.shape)
    assert (gradient * nudge).sum() == pytest.approx(expected(case[0] + nudge) - expected(case[0]), rel=1e-2)
    assert gradient[known].any() and not gradient[~known].any()


def test_softmax_equals_pytorchs_cross_entropy(case):
    logits, codes = case[0], np.where(case[1] == 0, 3, case[1])
    loss = evaluate(
        "softmax", logits, codes, squashing="softmax", target={"type": "classes", "classes": [5, 6, 7]}
    )[0]
    expected = functional.cross_entropy(
        torch.tensor(logits[None]), torch.tensor(codes[None] - 1), ignore_index=-2
    )
    assert loss == pytest.approx(expected.item(), rel=1e-5)


def test_dice_goes_from_0_when_right_to_1_when_wrong(case):
    codes = np.ones((8, 9, 10))
    codes[:, :, 5:], codes[0] = 2, UNKNOWN
    right = 200 * volnet.affinities_from_labels(codes) - 100
    assert evaluate("dice", right, codes)[0] == pytest.approx(0, abs=1e-6)
    assert evaluate("dice", -right, codes)[0] == pytest.approx(1, abs=0.01)


def test_znns_rule_gets_the_gradient_of_a_sum_over_channels_per_voxel(case):
    _, gradient, truth = evaluate("bce", *case, optimizer="znn")
    expected = (sigmoid(case[0]) - truth.target[0]) * truth.known[0] / np.prod(SHAPE)
    np.testing.assert_allclose(gradient, expected, atol=1e-7)


@pytest.mark.parametrize("name", ["bce", "square", "square_square", "dice", "zalis", "softmax"])
@pytest.mark.parametrize("label", [0, 1, UNKNOWN])
@pytest.mark.parametrize("logit", [-100, 100])
def test_degenerate_patches_and_huge_logits_stay_finite(name, label, logit):
    kinds = [{"squashing": "softmax", "target": {"type": "boundary"}}] * (name != "bce") + [{}] * (
        name != "softmax"
    )
    for kind in kinds:
        logits = np.full((2 if kind else 3, *SHAPE), logit)
        logits[0] *= -1
        loss, gradient, _ = evaluate(name, logits, np.full(SHAPE, label), balance="patch", **kind)
        assert np.isfinite(loss) and np.isfinite(gradient).all()


@pytest.mark.parametrize("constrained", [False, True])
def test_zalis_weighs_each_edge_by_its_pairs(case, constrained):
    logits, codes = case
    p = sigmoid(logits)
    counts = volnet.zalis(p, np.maximum(codes, 0), constrained, mask=codes != UNKNOWN)
    loss, gradient, _ = evaluate("zalis", logits, codes, zalis={"constrained": constrained})
    pairs = counts.weights.sum()
    assert loss == pytest.approx(
        -(counts.splitter * np.log(p) + counts.merger * np.log(1 - p)).sum() / pairs, rel=1e-4
    )
    np.testing.assert_allclose(gradient, (counts.merger * p - counts.splitter * (1 - p)) / pairs, atol=1e-6)


def test_zalis_finds_its_edges_in_each_patch_and_among_long_range_channels(case):
    logits, codes = case
    alone = evaluate("zalis", logits, codes)[1]
    offsets = [[0, 0, -3], [0, 0, -1], [-1, 0, 0], [0, -1, 0]]
    objective = Objective(parse_targets({"offsets": offsets}), 4, "sigmoid", {"zalis": 1.0}, "none")
    truth = objective.truth([objective.derive(each.astype(np.int32)) for each in (0 * codes, codes)])
    batch = torch.tensor(np.stack([logits[[0, 2, 0, 1]]] * 2), dtype=torch.float32, requires_grad=True)
    Losses(batch, truth, objective, Train()).weighted(with_zalis=True)["zalis"].backward()
    assert not batch.grad[0].any() and not batch.grad[1, 0].any()
    np.testing.assert_allclose(2 * batch.grad[1, [2, 3, 1]], alone, atol=1e-7)


def test_the_arms_of_a_u_shaped_neuron_are_not_pulled_together():
    """The bend lies outside the patch, so only background connects the arms."""
    codes = np.zeros((1, 4, 5))
    codes[..., 0] = codes[..., 4] = 1
    logits = np.random.default_rng(0).normal(size=(3, *codes.shape))
    across = volnet.affinities_from_labels(codes) == 0
    assert evaluate("zalis", logits, codes, zalis={"constrained": False})[1][across].any()
    gradient = evaluate("zalis", logits, codes)[1]
    assert gradient[~across].all() and not gradient[across].any()


@pytest.mark.parametrize(
    "kind, channels, squashing, sign",
    [("boundary", 1, "sigmoid", 1), ("interior", 1, "sigmoid", -1), ("boundary", 2, "softmax", -1)],
)
def test_zalis_closes_the_gap_in_a_boundary_map(kind, channels, squashing, sign):
    codes = np.array([[[1, 1, 0, 2, 2]] * 3] * 2)
    logits = np.zeros((channels, *codes.shape))
    logits[0] = sign * np.where(codes == 0, 4.0, -4.0)
    logits[0, :, 1, 2] = -sign  # the gap
    target = {"type": kind, "offsets": [[0, -1, 0], [0, 0, -1]]}
    gradient = sign * evaluate("zalis", logits, codes, squashing=squashing, target=target)[1][0]
    np.testing.assert_array_equal(np.argwhere(gradient < -0.05), [[0, 1, 2], [1, 1, 2]])


def tiny_network():
    return Network(parse_spec("network: {unet: {widths: [2], convs: 1}}").graph)


@pytest.mark.parametrize("kind", ["adamw", "sgd", "znn"])
def test_a_layer_can_have_its_own_rate(kind):
    network = tiny_network()
    before = {key: value.clone() for key, value in network.named_parameters()}
    optimizer = build_optimizer(network, Optimizer(type=kind, rate=0.1, layers={"head": {"rate": 0}}))
    network(torch.randn(1, 1, 5, 5, 5, generator=torch.Generator().manual_seed(0))).square().sum().backward()
    optimizer.step()
    still = [key for key, value in network.named_parameters() if torch.equal(value, before[key])]
    assert still == ["head/weight"]


def test_znns_rule_keeps_the_rate_inside_the_momentum():
    network = tiny_network()
    optimizer = build_optimizer(network, Optimizer(type="znn", momentum=0.5, weight_decay=0.1))
    bias, expected, velocity = network.bias("output"), 0.0, 0.0
    for rate in (1.0, 0.25, 0.5):
        optimizer.param_groups[0]["lr"], bias.grad = rate, torch.full_like(bias, 2)
        optimizer.step()
        velocity = 0.5 * velocity - rate * (2 + 0.1 * expected)
        expected += velocity
    assert bias.tolist() == pytest.approx([expected] * 3)


def test_the_schedule_warms_up_and_fits_the_steps_or_the_minutes():
    assert [rate_factor(Schedule(warmup=3, decay="none"), step, 0.9) for step in (0, 1, 3, 9)] == [
        0.25,
        0.5,
        1,
        1,
    ]
    assert rate_factor(Schedule(), 100, share_done(Train(minutes=2), 100, 90)) == 0.25
    assert rate_factor(
        Schedule(decay="cosine"), 100, share_done(Train(steps=200), 100, 1e9)
    ) == pytest.approx(0.5)
    assert rate_factor(Schedule(decay="exponential", factor=0.5, every=100), 299, 0) == 0.25
    assert share_done(Train(steps=1000, minutes=1), 10, 61) == share_done(Train(steps=0), 0, 0) == 1
