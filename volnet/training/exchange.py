"""How workers that see different patches learn one net: all-reduce, averaging, or compression."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from volnet.spec import training as spec
from volnet.training import bitmap
from volnet.training.team import ALONE, Team

RESIDUAL = "residual"


class Exchange:
    """That of one worker, which has nothing to exchange."""

    private: str | None = None
    """The part of a learner's state that differs from worker to worker."""

    def __init__(self, team: Team = ALONE) -> None:
        self.team = team
        self.pool = ALONE
        """The workers whose patches are one batch to the losses."""
        self.residuals: dict[str, Tensor] = {}

    def combine(self, gradients: Mapping[str, Tensor], clip: Callable[[], None]) -> None:
        """Turn this worker's gradients into those that it steps by. `clip` checks and limits them."""
        clip()

    def due(self, step: int) -> bool:
        """Whether the workers meet once this many steps are done. They also meet to validate."""
        return True

    def align(self, weights: Sequence[Tensor]) -> None:
        """Make the workers' weights the same, when they meet."""


class AllReduce(Exchange):
    """The mean gradient, which is that of one worker with everyone's patches."""

    def __init__(self, team: Team) -> None:
        super().__init__(team)
        self.pool = team

    def combine(self, gradients: Mapping[str, Tensor], clip: Callable[[], None]) -> None:
        _take_mean(self.team, list(gradients.values()))
        clip()


class Average(Exchange):
    """Each worker steps alone, with an optimiser of its own, and now and then all take the mean weights."""

    private = "optimizer"

    def __init__(self, team: Team, every: int) -> None:
        super().__init__(team)
        self.every = every

    def due(self, step: int) -> bool:
        return step % self.every == 0

    def align(self, weights: Sequence[Tensor]) -> None:
        _take_mean(self.team, weights)


class Compress(Exchange):
    """The mean of two-bit gradients. What a worker could not send waits in its residual.

    Each tensor has a message and a threshold of its own, since gradients differ widely between layers.
    """

    private = RESIDUAL

    def combine(self, gradients: Mapping[str, Tensor], clip: Callable[[], None]) -> None:
        clip()  # first, or an outlier would seep out of the residual over many steps, each within the limit
        messages = []
        for key, gradient in gradients.items():
            if key not in self.residuals:
                self.residuals[key] = gradient.new_zeros(gradient.shape)
            residual = self.residuals[key].add_(gradient).view(-1)
            messages.append(bitmap.encode(residual, bitmap.fit_threshold(residual)))
        lengths = [len(message) for message in messages]
        by_worker = [words.split(lengths) for words in self.team.gather(torch.cat(messages))]
        for gradient, *received in zip(gradients.values(), *by_worker, strict=True):
            total = bitmap.decode(received[0], gradient.numel())
            for message in received[1:]:  # in the order of ranks, so that all workers round alike
                total += bitmap.decode(message, gradient.numel())
            torch.div(total.view(gradient.shape), self.team.size, out=gradient)


def choose_exchange(settings: spec.Exchange, team: Team) -> Exchange:
    if team.size == 1:
        return Exchange()
    if settings.type == "average":
        return Average(team, settings.every)
    return Compress(team) if settings.type == "compress" else AllReduce(team)


@torch.no_grad()
def _take_mean(team: Team, tensors: Sequence[Tensor]) -> None:
    """In one message, and in the order of indices, since each worker's engine chooses its own strides."""
    flat = team.mean(torch.cat([tensor.reshape(-1) for tensor in tensors]))
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))
