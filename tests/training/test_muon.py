import pytest
import torch

from volnet.training.muon import Muon, orthogonalised


def by_svd(matrix):
    """The same polynomial, applied to each singular value."""
    u, values, v = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (u * values @ v).float()


@pytest.mark.parametrize("shape", [(9, 243), (33, 8), (16, 16)])
@pytest.mark.parametrize("smallest", [1, 1e-2, 1e-6])
def test_orthogonalising_equals_its_twin_by_svd(shape, smallest):
    random = torch.Generator().manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(shape, generator=random), full_matrices=False)
    matrix = u * smallest ** torch.linspace(0, 1, min(shape)) @ v * 1e-5
    assert torch.linalg.matrix_norm(orthogonalised(matrix) - by_svd(matrix), 2) < 0.05


def test_a_gradient_of_zeros_gives_no_step():
    assert not orthogonalised(torch.zeros(8, 27)).any()


def test_wide_kernels_follow_muon_and_the_rest_adamw():
    random = torch.Generator().manual_seed(1)
    shapes = [(9, 8, 1, 3, 2), (9, 1, 3, 3, 3), (9,)]
    weights = [torch.nn.Parameter(torch.randn(shape, generator=random)) for shape in shapes]
    twins = [torch.nn.Parameter(weight.detach().clone()) for weight in weights]
    options = {"betas": (0.8, 0.99), "weight_decay": 0.1}
    muon = Muon([{"params": weights, "lr": 0.02, "base_lr": 0.02, **options}], fused=True)
    adamw, momentum = torch.optim.AdamW(twins[1:], lr=0.02 / 6, **options), 0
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
