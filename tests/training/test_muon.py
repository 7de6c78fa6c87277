import subprocess
import sys

import pytest
import torch

from volnet.training.muon import orthogonalised
from volnet.training.optimizers import AdamW, Muon, Sgd


def by_svd(matrix):
    """The same polynomial, applied to each singular value."""
    u, values, v = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (u * values @ v).float()


@pytest.mark.parametrize("smallest", [1, 1e-2, 1e-6])
def test_orthogonalising_equals_its_twin_by_svd(smallest):
    random, matrices = torch.Generator().manual_seed(0), []
    for shape in [(9, 243), (33, 8), (16, 16), (8, 20), (9, 10)]:
        u, _, v = torch.linalg.svd(torch.randn(shape, generator=random), full_matrices=False)
        matrices.append(u * smallest ** torch.linspace(0, 1, min(shape)) @ v * 1e-5)
    for matrix, found in zip(matrices, orthogonalised(matrices), strict=True):
        assert torch.linalg.matrix_norm(found - by_svd(matrix), 2) < 0.05


def test_a_gradient_of_zeros_gives_no_step():
    assert not orthogonalised([torch.zeros(8, 27)])[0].any()


@pytest.mark.parametrize(
    ("rule", "peer", "momentum"),
    [(AdamW, torch.optim.AdamW, {"betas": (0.8, 0.99)}), (Sgd, torch.optim.SGD, {"momentum": 0.8})],
)
def test_a_rule_steps_and_remembers_as_pytorchs(rule, peer, momentum):
    random = torch.Generator().manual_seed(2)
    weight = torch.nn.Parameter(torch.randn(3, 5, generator=random))
    twin, options = torch.nn.Parameter(weight.detach().clone()), {"lr": 0.02, "weight_decay": 0.1}
    ours, theirs = (
        rule([{"params": [weight], "momentum": 0.8, **options}]),
        peer([twin], **momentum, **options),
    )
    for _ in range(3):
        weight.grad = twin.grad = torch.randn(3, 5, generator=random)
        ours.step()
        theirs.step()
    torch.testing.assert_close((weight, ours.state[weight]), (twin, theirs.state[twin]))


def test_wide_kernels_follow_muon_and_the_rest_adamw():
    random = torch.Generator().manual_seed(1)
    shapes = [(9, 8, 1, 3, 2), (9, 1, 3, 3, 3), (9,)]
    weights = [torch.nn.Parameter(torch.randn(shape, generator=random)) for shape in shapes]
    twins = [torch.nn.Parameter(weight.detach().clone()) for weight in weights]
    muon = Muon([{"params": weights, "lr": 0.02, "momentum": 0.8, "weight_decay": 0.1}])
    adamw, momentum = torch.optim.AdamW(twins[1:], 0.02 / 6, (0.8, 0.99), weight_decay=0.1), 0
    for _ in range(3):
        for weight, twin in zip(weights, twins, strict=True):
            twin.grad = torch.randn(weight.shape, generator=random)
            weight.grad = twin.grad.clone()
        muon.step()
        adamw.step()
        momentum = 0.8 * momentum + twins[0].grad
        direction = by_svd((twins[0].grad + 0.8 * momentum).flatten(1)).view(shapes[0])
        twins[0].data = twins[0].data * (1 - 0.02 * 0.1) - 0.02 * direction
    for weight, twin in zip(weights, twins, strict=True):
        torch.testing.assert_close(weight, twin)


def test_a_step_does_not_import_pytorchs_compiler():
    script = (
        "import sys, torch, volnet.training.job; from volnet.training.optimizers import Muon\n"
        "weights = [torch.ones(8, 8), torch.ones(8)]\n"
        "for weight in weights: weight.grad = weight.clone()\n"
        "Muon([{'params': weights, 'lr': 0.1, 'momentum': 0.9, 'weight_decay': 0}]).step()\n"
        "print('torch._dynamo' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
