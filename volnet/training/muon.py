"""Muon (Jordan et al., 2024): a kernel steps along its momentum, with all singular values made about 1.

Every filter of a layer then moves, and by a bounded amount. `torch.optim.Muon` takes only matrices, and
computes in bfloat16, which most CPUs emulate slowly.
"""

from typing import Any

import torch
from torch import Tensor

MOMENTUM = "momentum"
# The polynomial that, applied five times, takes any singular value from 0.003 to 1 into about 0.7 to 1.2.
_QUINTIC = (3.4445, -4.775, 2.0315)
_ROUNDS = 5
_FEWEST_CHANNELS = 8
# AdamW moves each value by about its rate, and Muon a whole filter.
_ADAMW_SHARE = 1 / 6


def orthogonalised(matrix: Tensor) -> Tensor:
    """About `U @ V` of the singular value decomposition, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    first, third, fifth = _QUINTIC
    # The iteration magnifies rounding, which float32 bears and TF32 does not.
    given, matrix = matrix.dtype, matrix if _multiplies_in_full(matrix) else matrix.double()
    matrix = matrix / matrix.norm().clamp_min(1e-20)
    # The iteration needs only the small Gram matrix. The wide one is multiplied once, at the end.
    gram = matrix @ matrix.T
    product = identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    for _ in range(_ROUNDS):
        factor = torch.addmm(gram, gram, gram, beta=third, alpha=fifth).add_(identity, alpha=first)
        product, gram = factor @ product, factor @ gram @ factor
    return (product @ matrix).to(given)


def _multiplies_in_full(matrix: Tensor) -> bool:
    """On a CPU, unless PyTorch was allowed to round. A GPU's driver may round whatever PyTorch says."""
    if setting := getattr(torch.backends.mkldnn, "matmul", None):
        return matrix.is_cpu and setting.fp32_precision in ("none", "ieee")
    return matrix.is_cpu and torch.get_float32_matmul_precision() == "highest"


def _is_wide(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(weight.shape[:2]) >= _FEWEST_CHANNELS


class Muon(torch.optim.AdamW):
    """Biases, norms and kernels with few inputs or outputs are left to AdamW, at a share of the rate."""

    def __init__(self, groups: list[dict[str, Any]], *, fused: bool) -> None:
        parted = []
        for group in groups:
            narrow = {name: group[name] * _ADAMW_SHARE for name in ("lr", "base_lr")}
            for wide, values in ((True, {}), (False, narrow)):
                if weights := [weight for weight in group["params"] if _is_wide(weight) == wide]:
                    parted.append(group | values | {"params": weights, "wide": wide})
        super().__init__(parted, fused=fused)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in (group for group in self.param_groups if group["wide"]):
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if MOMENTUM not in self.state[weight]:
                    self.state[weight][MOMENTUM] = torch.zeros_like(weight)
                beta = group["betas"][0]
                ahead = weight.grad.lerp(self.state[weight][MOMENTUM].lerp_(weight.grad, 1 - beta), beta)
                direction = orthogonalised(ahead.reshape(len(weight), -1)).reshape(weight.shape)
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
                weight.grad = None  # so that AdamW passes it by
        super().step()
