"""What each output is trained towards: its target and losses, checked against the net, and voxel weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from volnet.affinities.edges import Affinities, from_array
from volnet.affinities.layouts import OBJECTS
from volnet.errors import InputError
from volnet.geometry import Triple, triple
from volnet.spec.load import Spec
from volnet.spec.training import Zalis
from volnet.targets.base import Reading, Target
from volnet.targets.codes import grow_boundaries

# A handful of boundary voxels in a patch must not carry half of its gradient.
_MOST_WEIGHT = 20


@dataclass(frozen=True)
class Truth:
    """`(n, c, z, y, x)` arrays, and the `(n, z, y, x)` coded labels. A weight is 0 where nothing is known."""

    target: np.ndarray
    known: np.ndarray
    weights: np.ndarray
    codes: np.ndarray


@dataclass(frozen=True)
class Objective:
    """One output's target, with the spec's defaults filled in."""

    target: Target
    channels: int
    squashing: str | None
    losses: Mapping[str, float]
    balance: str

    @property
    def margin(self) -> Triple:
        """How far the labels that decide a voxel's target can lie from it."""
        return triple(np.add(self.target.context, self.target.grow))

    @property
    def reading(self) -> Reading | None:
        return self.target.reading(self.channels)

    @property
    def zalis_alone(self) -> bool:
        return list(self.losses) == ["zalis"]

    def derive(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From coded labels: the `(c, z, y, x)` target, where it is known, and the labels as grown."""
        codes = grow_boundaries(codes, self.target.grow)
        return *self.target.derive(codes, self.channels), codes

    def truth(self, patches: Sequence[Sequence[np.ndarray]], counts: np.ndarray | None = None) -> Truth:
        """Stack and weigh patches as `derive` gives them. `counts` replace each patch's own."""
        targets, masks, codes = map(np.stack, zip(*patches, strict=True))  # views are slow to compute with
        weights = np.empty(targets.shape, np.float32)
        for index, (target, known) in enumerate(zip(targets, masks, strict=True)):
            own = count_classes(target, known) if counts is None and self.balance != "none" else counts
            weights[index] = voxel_weights(target, known, own, self.squashing == "softmax")
        return Truth(targets.astype(np.float32, copy=False), masks, weights, codes)

    def affinities(self, output: np.ndarray) -> Affinities:
        """The edges in a prediction that parts objects."""
        assert self.reading
        channels, layout, offsets = self.reading
        return from_array(output[channels].clip(0, 1), layout, offsets)


def count_classes(target: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The known 0s and 1s of each channel of a `(c, z, y, x)` target, as `(c, 2)`."""
    counts = [
        (np.count_nonzero(seen), np.count_nonzero(one & seen))
        for one, seen in zip(target, known, strict=True)
    ]
    return np.array([(seen - ones, ones) for seen, ones in counts], np.int64)


def voxel_weights(
    target: np.ndarray, known: np.ndarray, counts: np.ndarray | None, exclusive: bool
) -> np.ndarray:
    """Weights that give each class in `counts` the same total, and average 1. Without counts, all are 1.

    The classes are each channel's 0s and 1s, or, if the channels are `exclusive`, the channels themselves.
    """
    weights = known.astype(np.float32)
    if counts is None:
        return weights
    if exclusive:
        return weights * (target * _evened(counts[:, 1])[:, None, None, None]).sum(axis=0)
    for channel, one, pair in zip(weights, target, counts, strict=True):
        of_zero, of_one = _evened(pair)
        channel *= one.astype(np.float32) * (of_one - of_zero) + of_zero
    return weights


def _evened(counts: np.ndarray) -> np.ndarray:
    fair = counts.sum() / max(np.count_nonzero(counts), 1)
    return np.minimum(fair / np.maximum(counts, 1), _MOST_WEIGHT).astype(np.float32)


def plan_objectives(spec: Spec) -> dict[str, Objective]:
    """The objective of each output whose weight is not 0."""
    outputs = spec.graph.outputs
    objectives = {name: _objective(spec, name) for name in outputs if spec.target.of(name).weight}
    if not objectives:
        raise InputError(f"{spec.where('target')}: Every output has the weight 0. Give one a weight.")
    return objectives


def _objective(spec: Spec, name: str) -> Objective:
    target, squashing = spec.target.of(name), spec.graph.squashing(name)
    channels = spec.graph.nodes[name].channels
    place = ("target", "outputs", name) if name in spec.target.outputs else ("target",)
    if not target.accepts(channels):
        raise InputError(
            f'{spec.where(*place)}: Output "{name}" has {channels} channels, but its target '
            f'({target.type}) has {target.channels}. Change the node\'s "channels", or the target.'
        )
    if squashing == "softmax" and (not target.exclusive or channels == 1):
        raise InputError(
            f'{spec.where(*place)}: Output "{name}" ends in a softmax, which needs two or more channels that '
            'exclude each other. Give it "activation: sigmoid", or a target of classes.'
        )
    given: Mapping[Any, float] = target.loss or spec.train.loss or {target.default_loss(squashing): 1.0}
    losses = {loss: weight for loss, weight in given.items() if weight}
    balance = (target.balance or spec.train.balance) if target.binary else "none"
    objective = Objective(target, channels, squashing, losses, balance)
    if fault := _loss_fault(name, objective, spec.train.zalis):
        raise InputError(f"{spec.where(*(place if target.loss else ['train']), 'loss')}: {fault}")
    return objective


def _loss_fault(name: str, objective: Objective, zalis: Zalis) -> str | None:
    squashing, losses = objective.squashing, objective.losses
    if not losses:
        return "Every loss has the weight 0. Give one a weight."
    for loss, needed in (("bce", "sigmoid"), ("softmax", "softmax")):
        if loss in losses and squashing != needed:
            return (
                f'The loss "{loss}" needs output "{name}" to have "activation: {needed}". '
                f'Give it that, or use the loss "{objective.target.default_loss(squashing)}".'
            )
    for loss in ("dice", "zalis"):
        if loss in losses and squashing is None:
            return f'The loss "{loss}" needs values from 0 to 1. Give output "{name}" "activation: sigmoid".'
    if "zalis" in losses and (not objective.reading or objective.reading.layout == OBJECTS):
        return (
            f'The loss "zalis" needs output "{name}" to be affinities between neighbours, or a boundary map.'
        )
    if objective.zalis_alone and zalis.start:
        return f'Nothing is learnt before "zalis" starts at step {zalis.start}. Add a loss such as "bce".'
    return None
