"""What each output of a net is trained towards: its target and losses, checked against the net."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Triple, triple
from volnet.spec.load import Spec
from volnet.spec.training import Zalis
from volnet.targets.base import Reading, Target
from volnet.targets.codes import grow_boundaries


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

    def derive(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From coded labels: the `(c, z, y, x)` target, where it is known, and the labels as grown."""
        codes = grow_boundaries(codes, self.target.grow)
        return *self.target.derive(codes, self.channels), codes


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
    if "zalis" in losses and not objective.reading:
        return (
            f'The loss "zalis" needs output "{name}" to be affinities between neighbours, or a boundary map.'
        )
    if list(losses) == ["zalis"] and zalis.start:
        return f'Nothing is learnt before "zalis" starts at step {zalis.start}. Add a loss such as "bce".'
    return None
