"""Muon (Jordan et al., 2024): a kernel steps along its momentum, with all singular values made about 1.

Every filter of a layer then moves, and by a bounded amount. `torch.optim.Muon` takes only matrices, and
computes in bfloat16, which most CPUs emulate slowly.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# The polynomial that, applied five times, takes any singular value from 0.003 to 1 into about 0.7 to 1.2.
_QUINTIC = (3.4445, -4.775, 2.0315)
_ROUNDS = 5


def orthogonalised(matrices: Sequence[Tensor]) -> list[Tensor]:
    """About `U @ V` of each one's singular value decomposition, by Newton-Schulz iteration."""
    # The iteration magnifies rounding, which float32 bears and TF32 does not.
    given, exact = matrices[0].dtype, _multiplies_in_full(matrices[0])
    tall = [len(each) > each.shape[1] for each in matrices]
    wide = [each.T if turned else each for each, turned in zip(matrices, tall, strict=True)]
    wide = [each / each.norm().clamp_min(1e-20) for each in (wide if exact else map(Tensor.double, wide))]
    # It needs only the small Gram matrices, so those of one size go through it together.
    for rows in set(map(len, wide)):
        alike = [index for index, each in enumerate(wide) if len(each) == rows]
        products = _iterated(torch.stack([wide[index] @ wide[index].T for index in alike]))
        for index, product in zip(alike, products, strict=True):
            wide[index] = (product @ wide[index]).to(given)
    return [each.T if turned else each for each, turned in zip(wide, tall, strict=True)]


def _iterated(grams: Tensor) -> Tensor:
    """What the matrices with these Gram matrices are to be multiplied by."""
    first, third, fifth = _QUINTIC
    identity = first * torch.eye(grams.shape[1], dtype=grams.dtype, device=grams.device)
    product = factor = torch.baddbmm(grams, grams, grams, beta=third, alpha=fifth).add_(identity)
    for _ in range(_ROUNDS - 1):
        grams = factor @ grams @ factor
        factor = torch.baddbmm(grams, grams, grams, beta=third, alpha=fifth).add_(identity)
        product = factor @ product
    return product


def _multiplies_in_full(matrix: Tensor) -> bool:
    """On a CPU, unless PyTorch was allowed to round. A GPU's driver may round whatever PyTorch says."""
    if setting := getattr(torch.backends.mkldnn, "matmul", None):
        return matrix.is_cpu and setting.fp32_precision in ("none", "ieee")
    return matrix.is_cpu and torch.get_float32_matmul_precision() == "highest"
