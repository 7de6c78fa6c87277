"""AdamW, Muon, SGD and ZNN's update rule, with rates per layer, and their state as named tensors."""

from collections.abc import Mapping

import torch

from volnet.errors import InputError
from volnet.network.module import Network, layer_of
from volnet.spec.training import LayerRates, Optimizer
from volnet.training.muon import Muon

_DEFAULTS = {
    "adamw": {"rate": 3e-3, "momentum": 0.9, "weight_decay": 0.02},
    "muon": {"rate": 1.2e-2, "momentum": 0.9, "weight_decay": 0.15},
    "sgd": {"rate": 1e-2, "momentum": 0.9, "weight_decay": 0.0},
    "znn": {"rate": 1e-4, "momentum": 0.0, "weight_decay": 0.0},
}
# Below the usual 0.999, which would take most of a short run to forget the first large gradients.
_SECOND_BETA = 0.99
VELOCITY = "velocity"


class ZnnRule(torch.optim.Optimizer):
    """`v = momentum * v - rate * (gradient + weight_decay * w)`, then `w += v`.

    Unlike in `torch.optim.SGD` the rate is inside `v`, so a change of rate leaves the past steps alone.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if VELOCITY not in self.state[weight]:
                    self.state[weight][VELOCITY] = torch.zeros_like(weight)
                pull = weight.grad.add(weight, alpha=group["weight_decay"])
                weight += self.state[weight][VELOCITY].mul_(group["momentum"]).sub_(pull, alpha=group["lr"])


def build_optimizer(network: Network, settings: Optimizer) -> torch.optim.Optimizer:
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

    adaptive = settings.type in ("adamw", "muon")
    groups = [
        {"params": weights, "lr": rate, "base_lr": rate, "weight_decay": decay}
        | ({"betas": (momentum, _SECOND_BETA)} if adaptive else {"momentum": momentum})
        for (rate, momentum, decay), weights in alike.items()
    ]
    if adaptive:
        kind = Muon if settings.type == "muon" else torch.optim.AdamW
        return kind(groups, fused=not learning[0][1].is_meta)
    return torch.optim.SGD(groups, foreach=True) if settings.type == "sgd" else ZnnRule(groups, {})


def _given(rates: LayerRates) -> dict[str, float]:
    return rates.model_dump(include=set(LayerRates.model_fields), exclude_none=True)


def optimizer_state(optimizer: torch.optim.Optimizer, network: Network) -> dict[str, torch.Tensor]:
    """What the optimiser remembers, as `kind/key`, where `key` is the parameter's in the state dict."""
    return {
        f"{kind}/{name}": value
        for name, weight in network.named_parameters()
        for kind, value in optimizer.state.get(weight, {}).items()
        if value is not None
    }


def restore_optimizer(
    optimizer: torch.optim.Optimizer, network: Network, state: Mapping[str, torch.Tensor]
) -> None:
    weights = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    for key, value in state.items():
        kind, name = key.split("/", 1)
        if (weight := weights.get(name)) is None:  # frozen since its momentum was imported
            continue
        # Fused optimisers walk a weight and its state with the same strides.
        placed = torch.empty_like(weight).copy_(value) if value.ndim else value.to(weight.device, copy=True)
        optimizer.state[weight][kind] = placed
