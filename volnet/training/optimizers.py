"""AdamW, Muon, SGD and ZNN's update rule, with rates per layer, and their state as named tensors.

They are not PyTorch's classes, since the first of those imports its compiler, which takes two seconds.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from volnet.errors import InputError
from volnet.network.module import Network, layer_of
from volnet.spec.training import LayerRates, Optimizer
from volnet.training.muon import orthogonalised

_DEFAULTS = {
    "adamw": {"rate": 3e-3, "momentum": 0.9, "weight_decay": 0.02},
    "muon": {"rate": 1.2e-2, "momentum": 0.9, "weight_decay": 0.15},
    "sgd": {"rate": 1e-2, "momentum": 0.9, "weight_decay": 0.0},
    "znn": {"rate": 1e-4, "momentum": 0.0, "weight_decay": 0.0},
}
# Below the usual 0.999, which would take most of a short run to forget the first large gradients.
_SECOND_BETA = 0.99
_FEWEST_CHANNELS = 8  # for Muon
# AdamW moves each value by about its rate, and Muon a whole filter.
_ADAMW_SHARE = 1 / 6
VELOCITY = "velocity"

Group = dict[str, Any]
"""Its "params", with their "lr", "momentum" and "weight_decay"."""


class Rule(ABC):
    """How gradients move weights. `state` has what it remembers of each weight, by kind."""

    def __init__(self, groups: list[Group]) -> None:
        self.param_groups, self.state = groups, defaultdict[Tensor, dict[str, Tensor]](dict)

    def zero_grad(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                weight.grad = None

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._move(weights, group)

    @abstractmethod
    def _move(self, weights: list[Any], group: Group) -> None: ...

    def _remembered(self, kind: str, weights: list[Tensor], *, scalar: bool = False) -> list[Tensor]:
        """Each starts at 0."""
        for weight in weights:
            if kind not in self.state[weight]:
                self.state[weight][kind] = weight.new_zeros(()) if scalar else torch.zeros_like(weight)
        return [self.state[weight][kind] for weight in weights]


class Sgd(Rule):
    """`v = momentum * v + gradient + weight_decay * w`, then `w -= rate * v`."""

    def _move(self, weights: list[Any], group: Group) -> None:
        for w, v in zip(weights, self._remembered("momentum_buffer", weights), strict=True):
            v.mul_(group["momentum"]).add_(w.grad.add(w, alpha=group["weight_decay"]))
            w.sub_(v, alpha=group["lr"])


class ZnnRule(Rule):
    """`v = momentum * v - rate * (gradient + weight_decay * w)`, then `w += v`.

    The rate is inside `v`, so a change of rate leaves the past steps alone.
    """

    def _move(self, weights: list[Any], group: Group) -> None:
        for w, v in zip(weights, self._remembered(VELOCITY, weights), strict=True):
            v.mul_(group["momentum"]).sub_(w.grad.add(w, alpha=group["weight_decay"]), alpha=group["lr"])
            w.add_(v)


class AdamW(Rule):
    def _move(self, weights: list[Any], group: Group) -> None:
        means, squares = (self._remembered(kind, weights) for kind in ("exp_avg", "exp_avg_sq"))
        steps = self._remembered("step", weights, scalar=True)
        if weights[0].is_meta:  # which has no fused kernel, and no values to move
            return
        adamw(
            *(weights, [weight.grad for weight in weights], means, squares, [], steps),
            lr=group["lr"],
            beta1=group["momentum"],
            beta2=_SECOND_BETA,
            weight_decay=group["weight_decay"],
            eps=1e-8,
            fused=True,
            amsgrad=False,
            maximize=False,
        )


class Muon(AdamW):
    """Biases, norms and kernels with few inputs or outputs are left to AdamW, at a share of the rate."""

    def _move(self, weights: list[Any], group: Group) -> None:
        if narrow := [weight for weight in weights if not _is_wide(weight)]:
            super()._move(narrow, group | {"lr": group["lr"] * _ADAMW_SHARE})
        if wide := list(filter(_is_wide, weights)):
            beta, rate, momenta = group["momentum"], group["lr"], self._remembered("momentum", wide)
            ahead = [
                w.grad.lerp(v.lerp_(w.grad, 1 - beta), beta).flatten(1)
                for w, v in zip(wide, momenta, strict=True)
            ]
            for w, direction in zip(wide, orthogonalised(ahead), strict=True):
                w.mul_(1 - rate * group["weight_decay"]).sub_(direction.reshape(w.shape), alpha=rate)


def _is_wide(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(weight.shape[:2]) >= _FEWEST_CHANNELS


def build_optimizer(network: Network, settings: Optimizer) -> Rule:
    """An optimiser for the parameters that are not frozen. Each group keeps its full rate as `base_lr`."""
    learning = [(layer_of(key), weight) for key, weight in network.named_parameters() if weight.requires_grad]
    if not learning:
        raise InputError("The net has no weights to train. Add a convolution, or unfreeze one.")
    alike: dict[tuple[float, ...], list[torch.nn.Parameter]] = {}
    for layer, weight in learning:
        values = _DEFAULTS[settings.type] | _given(settings)
        if weight.ndim == 1 and settings.type != "znn":  # only ZNN decays biases
            values["weight_decay"] = 0.0
        values |= _given(settings.layers.get(layer, LayerRates()))
        alike.setdefault((values["rate"], values["momentum"], values["weight_decay"]), []).append(weight)

    groups = [
        {"params": weights, "lr": rate, "base_lr": rate, "momentum": momentum, "weight_decay": decay}
        for (rate, momentum, decay), weights in alike.items()
    ]
    rules: dict[str, type[Rule]] = {"adamw": AdamW, "muon": Muon, "sgd": Sgd, "znn": ZnnRule}
    return rules[settings.type](groups)


def _given(rates: LayerRates) -> dict[str, float]:
    return rates.model_dump(include=set(LayerRates.model_fields), exclude_none=True)


def optimizer_state(optimizer: Rule, network: Network) -> dict[str, Tensor]:
    """What the optimiser remembers, as `kind/key`, where `key` is the parameter's in the state dict."""
    return {
        f"{kind}/{name}": value
        for name, weight in network.named_parameters()
        for kind, value in optimizer.state.get(weight, {}).items()
    }


def restore_optimizer(optimizer: Rule, network: Network, state: Mapping[str, Tensor]) -> None:
    weights = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    for key, value in state.items():
        kind, name = key.split("/", 1)
        if (weight := weights.get(name)) is None:  # frozen since its momentum was imported
            continue
        # Fused optimisers walk a weight and its state with the same strides.
        placed = torch.empty_like(weight).copy_(value) if value.ndim else value.to(weight.device, copy=True)
        optimizer.state[weight][kind] = placed
