"""What each output of a net is trained towards: its target and losses, checked against the net."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from volnet.affinities.targets import affinity_target, boundary_target, class_target, grow_boundaries
from volnet.errors import InputError
from volnet.geometry import Triple, triple
from volnet.spec.load import Spec
from volnet.spec.training import OutputTarget, Zalis

_NATURAL_LOSS = {"sigmoid": "bce", "softmax": "softmax", None: "square"}


@dataclass(frozen=True)
class Objective:
    """One output's target, with the spec's defaults filled in."""

    target: OutputTarget
    channels: int
    squashing: str | None
    losses: Mapping[str, float]
    balance: str

    @property
    def margin(self) -> Triple:
        """How far the labels that decide a voxel's target can lie from it."""
        reach = np.abs(self.target.offsets).max(axis=0) * (self.target.type != "classes")
        return triple(reach + self.target.grow)

    @property
    def per_section(self) -> bool:
        """Whether the target never compares one section's labels with another's."""
        return self.target.type != "classes" and not any(z for z, _, _ in self.target.offsets)

    @property
    def segmentable(self) -> tuple[slice | int, dict[str, Any]] | None:
        """Which of the output's channels part objects, and the options with which `segment` reads them."""
        kind, offsets = self.target.type, self.target.offsets
        if kind == "affinities" and any(sum(map(abs, offset)) == 1 for offset in offsets):
            return slice(None), {"offsets": offsets}
        if kind in ("boundary", "interior"):
            return 0, {"layout": "interior" if self.channels == 2 else kind}
        return None

    def derive(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From coded labels: the `(c, z, y, x)` target, where it is known, and the labels as grown."""
        kind, codes = self.target.type, grow_boundaries(codes, self.target.grow)
        if kind == "affinities":
            return *affinity_target(codes, self.target.offsets), codes
        if kind == "classes":
            return *class_target(codes, self.channels), codes
        boundary, known = boundary_target(codes, self.target.offsets)
        channels = [~boundary] if kind == "interior" else [~boundary, boundary][-self.channels :]
        return np.concatenate(channels), np.repeat(known, self.channels, axis=0), codes


def output_attrs(target: OutputTarget, channels: int) -> dict[str, Any]:
    """What a prediction says about itself, so that `segment` can read it."""
    if target.type == "affinities":
        return {"offsets": [list(offset) for offset in target.offsets]}
    return {"layout": target.type} if target.type != "classes" and channels == 1 else {}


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
    if squashing == "softmax" and (target.type == "affinities" or channels == 1):
        raise InputError(
            f'{spec.where(*place)}: Output "{name}" ends in a softmax, which needs two or more channels that '
            'exclude each other. Give it "activation: sigmoid", or a target of classes.'
        )
    given = target.loss or spec.train.loss
    losses = (
        {str(loss): weight for loss, weight in given.items() if weight}
        if given
        else {_NATURAL_LOSS[squashing]: 1.0}
    )
    objective = Objective(target, channels, squashing, losses, target.balance or spec.train.balance)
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
                f'Give it that, or use the loss "{_NATURAL_LOSS[squashing]}".'
            )
    for loss in ("dice", "zalis"):
        if loss in losses and squashing is None:
            return f'The loss "{loss}" needs values from 0 to 1. Give output "{name}" "activation: sigmoid".'
    if "zalis" in losses and not objective.segmentable:
        return (
            f'The loss "zalis" needs output "{name}" to be affinities between neighbours, or a boundary map.'
        )
    if list(losses) == ["zalis"] and zalis.start:
        return f'Nothing is learnt before "zalis" starts at step {zalis.start}. Add a loss such as "bce".'
    return None
