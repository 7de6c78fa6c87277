"""The losses. Each takes an output before its final sigmoid or softmax, so large logits stay finite."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from volnet.affinities.zalis import zalis
from volnet.kernels.graph.running import run, using_threads
from volnet.spec.training import Train
from volnet.targets.codes import UNKNOWN
from volnet.training.distributed.group import ALONE, ProcessGroup
from volnet.training.objectives.objective import Objective, Truth


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class _CrossEntropy(torch.autograd.Function):
    """The sum of `binary_cross_entropy_with_logits`, in half its time: the gradient reuses the sigmoid."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, weights: Tensor) -> Tensor:
        output = logits.sigmoid()
        # softplus(x) is max(x, 0) less the logarithm of the likelier class's chance, which is never near 0.
        likelier = (output - 0.5).abs_().add_(0.5).log_()
        errors = logits.relu().addcmul_(logits, target, value=-1).sub_(likelier)
        ctx.save_for_backward(output.sub_(target).mul_(weights))
        return errors.mul_(weights).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * gradient, None, None


class Losses:
    """An output's `(n, c, z, y, x)` logits beside its truth. Each loss is the method of its name.

    The mean of a loss over the `group`, and of its gradient, is that of all their patches in one batch.
    """

    def __init__(
        self, logits: Tensor, truth: Truth, objective: Objective, settings: Train, group: ProcessGroup = ALONE
    ) -> None:
        self.logits, self.truth, self.objective, self.settings = logits.float(), truth, objective, settings
        self.group = group
        self.target = to_device(truth.target, logits.device)
        self.weights = to_device(truth.weights, logits.device)
        if settings.optimizer.type == "znn":  # its rates assume a sum over channels, per voxel of the patch
            self.count: float = truth.codes.size
        else:
            exclusive = objective.squashing == "softmax"
            known = int(np.count_nonzero(truth.known[:, 0] if exclusive else truth.known))
            self.count = (int(group.all_reduce(torch.tensor([known]))) or 1) / group.size

    @functools.cached_property
    def output(self) -> Tensor:
        if self.objective.squashing == "softmax":
            return self.logits.softmax(1)
        return self.logits.sigmoid() if self.objective.squashing else self.logits

    def weighted(self, *, with_zalis: bool) -> dict[str, Tensor]:
        """Each of the output's losses, times its weight and the output's."""
        return {
            name: getattr(self, name)() * (weight * self.objective.target.weight)
            for name, weight in self.objective.losses.items()
            if with_zalis or name != "zalis"
        }

    def bce(self) -> Tensor:
        return _CrossEntropy.apply(self.logits, self.target, self.weights) / self.count

    def softmax(self) -> Tensor:
        return -(self.logits.log_softmax(1) * (self.target * self.weights)).sum() / self.count

    def square(self) -> Tensor:
        return (self._squares(self.output, self.target, forgiving=False) * self.weights).sum() / self.count

    def square_square(self) -> Tensor:
        return (self._squares(self.output, self.target, forgiving=True) * self.weights).sum() / self.count

    def dice(self) -> Tensor:
        """One minus the soft Dice score (Milletari et al., 2016), averaged over channels."""
        known, over = to_device(self.truth.known, self.logits.device), (0, 2, 3, 4)
        output, target = self.output * known, self.target * known
        shared, both = (self._pooled(each.sum(over)) for each in (output * target, output * output + target))
        return 1 - ((2 * shared + 1) / (both + 1)).mean()

    def _pooled(self, tensor: Tensor) -> Tensor:
        """The sum over the workers, such that the mean of their gradients is the sum's gradient."""
        if self.group.size == 1:
            return tensor
        own = tensor.detach()
        return self.group.all_reduce(own.clone()) + self.group.size * (tensor - own)

    def zalis(self) -> Tensor:
        """Each edge's loss towards parting or joining, once for every pair whose bottleneck it is."""
        values = self.output.detach().cpu().numpy()
        if not np.isfinite(values).all():
            return self.output.sum()
        with using_threads(torch.get_num_threads()):
            patches = run(self._bottlenecks, list(enumerate(values)))
        columns = (np.concatenate(column) for column in zip(*patches, strict=True))
        places, joined, pairs = (to_device(column, self.logits.device) for column in columns)
        if self.objective.reading and self.objective.reading.layout == "boundary":
            joined = 1 - joined
        logits = self.logits
        if self.objective.squashing == "softmax":  # of two channels, whose difference is each one's logit
            logits = logits - logits.flip(1)
        chosen, loss = logits.take(places), self.settings.zalis.loss
        if loss == "bce":
            errors = functional.binary_cross_entropy_with_logits(chosen, joined, reduction="none")
        else:
            errors = self._squares(chosen.sigmoid(), joined, forgiving=loss == "square_square")
        return (errors * pairs).sum() / (len(values) if self.settings.zalis.norm == "mean" else self.count)

    def _bottlenecks(self, patch: int, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The edges that count: their flat places in the batch, whether to join (1) or part (0), and weights.

        They lie on a spanning tree at most, so they are kept as a list.
        """
        codes, settings, reading = self.truth.codes[patch], self.settings.zalis, self.objective.reading
        assert reading
        offsets, depth, parts = None, len(codes), []
        if reading.offsets:  # paths use only the edges between neighbours
            channels = np.flatnonzero(np.abs(reading.offsets).sum(axis=1) == 1)
            offsets = [reading.offsets[channel] for channel in channels]
        else:
            channels = np.array([reading.channels])
            depth = 1 if self.objective.target.per_section else depth  # a map's edges along z must not count
        for first in range(0, len(codes), depth):
            part = codes[first : first + depth]
            found = zalis(
                values[channels if offsets else reading.channels, first : first + depth],
                np.maximum(part, 0),
                settings.constrained,
                mask=part != UNKNOWN,
                normalization="none" if settings.norm == "mean" else settings.norm,
                layout=reading.layout,
                offsets=offsets,
            )
            for joined, counts in enumerate((found.merger.ravel(), found.splitter.ravel())):
                counted = np.flatnonzero(counts != 0)
                channel, voxel = np.divmod(counted, part.size)
                places = channels[channel] * codes.size + first * codes[0].size + voxel
                parts.append((places, np.full(len(places), joined, np.float32), counts[counted]))
        places, joins, pairs = map(np.concatenate, zip(*parts, strict=True))
        total = max(pairs.sum(), 1) if settings.norm == "mean" else 1
        return places + patch * values.size, joins, (pairs / total).astype(np.float32)

    def _squares(self, values: Tensor, target: Tensor, *, forgiving: bool) -> Tensor:
        if not forgiving:
            return (values - target) ** 2
        # How far a value falls short of the margin on its target's side (Turaga et al., 2009).
        return functional.relu((target - values) * (2 * target - 1) - self.settings.margin) ** 2
