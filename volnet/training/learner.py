"""A net with its optimiser and the running average of its weights: all that one step changes."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from volnet.errors import VolnetError
from volnet.network.module import Network, layer_of
from volnet.spec.training import Train
from volnet.training.data.sampling import Batch
from volnet.training.distributed.exchange import RESIDUAL, choose_exchange
from volnet.training.distributed.group import ALONE, ProcessGroup
from volnet.training.objectives.losses import Losses, to_device
from volnet.training.objectives.objective import Objective
from volnet.training.optimizers import build_optimizer, optimizer_state, restore_optimizer

_SMALL_LAYER = 1 << 19  # weights


class Diverged(VolnetError):
    """Something stopped being finite. The message says what."""


class Learner:
    def __init__(
        self,
        network: Network,
        objectives: Mapping[str, Objective],
        settings: Train,
        group: ProcessGroup = ALONE,
    ) -> None:
        self.network, self.objectives, self.settings = network.train(), objectives, settings
        self.group, self.exchange = group, choose_exchange(settings.exchange, group)
        self.optimizer = build_optimizer(network, settings.optimizer)
        self.device = next(network.parameters()).device
        keys = {weight: key for key, weight in network.named_parameters()}
        weights = (weight for each in self.optimizer.param_groups for weight in each["params"])
        self.trainable = {keys[weight]: weight for weight in weights}
        self._is_small = self.device.type == "cpu" and max(map(Tensor.numel, keys)) <= _SMALL_LAYER
        self._current = network.state_dict()
        self.average = clone(self._current) if settings.average else self._current

    def step(self, batch: Batch, step: int, rate: float) -> dict[str, float]:
        """Learn from the batch that follows `step` finished steps, at a share of the full rate.

        Returns each loss, as `name`, or as `output/name` where there are several outputs.
        """
        self.optimizer.zero_grad()
        with self._seeded(step * self.group.size + self.group.rank):
            losses = self.losses(batch, step)
        values = torch.stack(list(losses.values()))
        found = dict(zip(losses, values.tolist(), strict=True))
        for name, value in found.items():
            if not math.isfinite(value):
                self.check_weights()
                raise Diverged(f'the loss "{name}" is {value}')
        values.sum().backward()
        gradients = {key: weight.grad for key, weight in self.trainable.items() if weight.grad is not None}
        self.exchange.combine(list(gradients.values()))
        with _on_one_thread() if self._is_small else contextlib.nullcontext():
            self._clip(gradients)
            self._update(step, rate)
        return found

    def losses(self, batch: Batch, step: int) -> dict[str, Tensor]:
        inputs = {node: to_device(image, self.device) for node, image in batch.inputs.items()}
        logits = self.network(inputs, logits=True)
        logits = logits if isinstance(logits, dict) else {self.network.graph.outputs[0]: logits}
        pool = self.group if self.exchange.pools_losses else ALONE
        losses, zalis = dict[str, Tensor](), step >= self.settings.zalis.start
        for node, objective in self.objectives.items():
            prefix, truth = f"{node}/" if len(self.objectives) > 1 else "", batch.truths[node]
            own = Losses(logits[node], truth, objective, self.settings, pool).weighted(with_zalis=zalis)
            losses |= {prefix + name: loss for name, loss in own.items()}
        return losses

    @contextlib.contextmanager
    def _seeded(self, draw: int) -> Iterator[None]:
        """Dropout draws from PyTorch's global generator. It gets its own state back afterwards."""
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            seed = int(np.random.SeedSequence([self.settings.seed, draw]).generate_state(1)[0])
            if self.device.type == "cuda":
                torch.cuda.default_generators[self.device.index].manual_seed(seed)
            torch.default_generator.manual_seed(seed)
            yield

    def _clip(self, gradients: Mapping[str, Tensor]) -> None:
        norm = torch.nn.utils.get_total_norm(list(gradients.values()), foreach=True)
        if not norm.isfinite():
            raise Diverged(f"the gradient is not finite in {_not_finite(gradients) or 'its norm'}")
        if (limit := self.settings.clip) and norm > limit:
            torch.nn.utils.clip_grads_with_norm_(self.trainable.values(), limit, norm, foreach=True)

    def _update(self, step: int, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = group["base_lr"] * rate
        moving = {key: weight for key, weight in self.trainable.items() if weight.grad is not None}
        self.exchange.update(moving, self.optimizer.step)
        if self.settings.average:
            # Early on the average spans only the last tenth of the steps, to forget the random start.
            decay = min(self.settings.average, step / (step + 10))
            keys = [key for key, value in self._current.items() if value.is_floating_point()]
            averages, values = [self.average[key] for key in keys], [self._current[key] for key in keys]
            get_ema_multi_avg_fn(decay)(averages, values, step)

    def check_weights(self) -> None:
        if layers := _not_finite(self._current):
            raise Diverged(f"the weights are not finite in {layers}")

    @contextlib.contextmanager
    def averaged(self) -> Iterator[Network]:
        """The net, with the averaged weights for the time being."""
        current = clone(self._current)
        self.network.load_state_dict(self.average)
        try:
            yield self.network
        finally:
            self.network.load_state_dict(current)

    def state(self) -> dict[str, Tensor]:
        """All that the next step depends on, by `part/key`."""
        parts = {"weights": self._current, "optimizer": optimizer_state(self.optimizer, self.network)}
        parts |= {"average": self.average} if self.settings.average else {}
        parts[RESIDUAL] = self.exchange.residuals
        return {f"{part}/{key}": value for part, tensors in parts.items() for key, value in tensors.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        parts: dict[str, dict[str, Tensor]] = {"weights": {}, "optimizer": {}, "average": {}, RESIDUAL: {}}
        for name, value in state.items():
            part, key = name.split("/", 1)
            parts[part][key] = value
        self.network.load_state_dict(parts["weights"])
        restore_optimizer(self.optimizer, self.network, parts["optimizer"])
        for key, value in (parts["average"] or parts["weights"]).items():  # it starts as the weights
            self.average[key].copy_(value)
        if RESIDUAL in self.exchange.private:
            self.exchange.residuals = {
                key: value.to(self.device, copy=True) for key, value in parts[RESIDUAL].items()
            }


@contextlib.contextmanager
def _on_one_thread() -> Iterator[None]:
    """For many short operations. Each would wait for every thread, which beside a busy process is long."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def clone(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: value.clone() for key, value in tensors.items()}


def _not_finite(tensors: Mapping[str, Tensor]) -> str:
    """The first few layers that hold NaN or infinity."""
    faulty = (key for key, value in tensors.items() if not value.isfinite().all())
    layers = list(dict.fromkeys(map(layer_of, faulty)))
    return ", ".join(layers[:4]) + (f" and {len(layers) - 4} more layers" if layers[4:] else "")
