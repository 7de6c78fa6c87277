"""The losses. Each takes an output before its final sigmoid or softmax, so large logits stay finite."""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from volnet.affinities.targets import UNKNOWN
from volnet.affinities.zalis import zalis
from volnet.spec.training import Train
from volnet.training.objectives import Objective
from volnet.training.sampling import Truth


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Comparison:
    """An output's `(n, c, z, y, x)` logits beside its truth. Each loss is the method of its name."""

    def __init__(self, logits: Tensor, truth: Truth, objective: Objective, settings: Train) -> None:
        self.logits, self.truth, self.objective, self.settings = logits.float(), truth, objective, settings
        self.target = to_device(truth.target, logits.device)
        self.weights = to_device(truth.weights, logits.device)
        if settings.optimizer.type == "znn":  # its rates assume a sum over channels, per voxel of the patch
            self.count = truth.codes.size
        else:
            exclusive = objective.squashing == "softmax"
            self.count = max(np.count_nonzero(truth.known[:, 0] if exclusive else truth.known), 1)

    @functools.cached_property
    def output(self) -> Tensor:
        if self.objective.squashing == "softmax":
            return self.logits.softmax(1)
        return self.logits.sigmoid() if self.objective.squashing else self.logits

    def bce(self) -> Tensor:
        entropy = functional.binary_cross_entropy_with_logits
        return entropy(self.logits, self.target, self.weights, reduction="sum") / self.count

    def softmax(self) -> Tensor:
        return -(self.logits.log_softmax(1) * (self.target * self.weights)).sum() / self.count

    def square(self) -> Tensor:
        return (self._errors("square", self.target) * self.weights).sum() / self.count

    def square_square(self) -> Tensor:
        return (self._errors("square_square", self.target) * self.weights).sum() / self.count

    def dice(self) -> Tensor:
        """One minus the soft Dice score (Milletari et al., 2016), averaged over channels."""
        known, over = to_device(self.truth.known, self.logits.device), (0, 2, 3, 4)
        output, target = self.output * known, self.target * known
        return 1 - ((2 * (output * target).sum(over) + 1) / ((output * output + target).sum(over) + 1)).mean()

    def zalis(self) -> Tensor:
        """Each edge's loss towards parting or joining, once for every pair whose bottleneck it is."""
        values = self.output.detach().cpu().numpy()
        if not np.isfinite(values).all():
            return self.output.sum()
        counts = np.stack([self._pairs(*patch) for patch in zip(values, self.truth.codes, strict=True)], 1)
        places = np.flatnonzero(counts.any(axis=0))  # a spanning tree at most, and mostly far fewer
        joins, total = counts.reshape(2, -1)[:, places], self.logits.new_zeros(())
        chosen = to_device(places, self.logits.device)
        for joined, pairs in enumerate(joins):
            wanted = self.logits.new_full((len(places),), joined ^ self._is_boundary_map)
            errors = self._errors(self.settings.zalis.loss, wanted, chosen)
            total = total + (errors * to_device(pairs, self.logits.device)).sum()
        return total / (len(values) if self.settings.zalis.norm == "mean" else self.count)

    @property
    def _is_boundary_map(self) -> bool:
        return self.objective.target.type == "boundary" and self.objective.channels == 1

    def _pairs(self, values: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """One patch's merger and splitter weights, as `(2, c, z, y, x)`."""
        settings, weights = self.settings.zalis, np.zeros((2, *values.shape), np.float32)
        assert self.objective.segmentable
        channels, reading = self.objective.segmentable
        # A map has edges along z as well, which must not count where ids are per section.
        apart = self.objective.per_section and "layout" in reading
        for z in (slice(z, z + 1) for z in range(len(codes))) if apart else [slice(None)]:
            found = zalis(
                values[channels, z],
                np.maximum(codes[z], 0),
                settings.constrained,
                mask=codes[z] != UNKNOWN,
                normalization="none" if settings.norm == "mean" else settings.norm,
                threads=torch.get_num_threads(),
                **reading,
            )
            weights[:, channels, z] = found.merger, found.splitter
        if settings.norm == "mean":
            weights /= max(weights.sum(), 1)
        return weights

    def _errors(self, loss: str, target: Tensor, places: Tensor | None = None) -> Tensor:
        """A loss for each value, or for those at flat `places`."""
        if loss != "bce":
            values = self.output
        elif self.objective.squashing == "softmax":  # of two channels, whose difference is each one's logit
            values = self.logits - self.logits.flip(1)
        else:
            values = self.logits
        values = values if places is None else values.take(places)
        if loss == "bce":
            return functional.binary_cross_entropy_with_logits(values, target, reduction="none")
        if loss == "square":
            return (values - target) ** 2
        # How far a value falls short of the margin on its target's side (Turaga et al., 2009).
        return functional.relu((target - values) * (2 * target - 1) - self.settings.margin) ** 2


def weighted_losses(
    logits: Tensor, truth: Truth, objective: Objective, settings: Train, *, with_zalis: bool
) -> dict[str, Tensor]:
    """Each of an output's losses, times its weight and the output's."""
    comparison = Comparison(logits, truth, objective, settings)
    return {
        name: getattr(comparison, name)() * (weight * objective.target.weight)
        for name, weight in objective.losses.items()
        if with_zalis or name != "zalis"
    }
