"""Score a net on labels that it never trained on: by its loss, and by segmenting its prediction."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from volnet.affinities.layouts import OBJECTS
from volnet.geometry import Box, Spacing
from volnet.inference.predict import predict
from volnet.metrics.background import lie_on_background
from volnet.network.module import Network
from volnet.segmentation.background import USUAL_BACKGROUND
from volnet.segmentation.learned.model import ATTRIBUTE
from volnet.segmentation.methods.agglomerate import Agglomerate, favoured_size
from volnet.spec.graph import Graph
from volnet.spec.load import Spec
from volnet.training.data.objects import least_size, object_sizes
from volnet.training.data.stacks import Stack
from volnet.training.data.voxel_index import VoxelIndex
from volnet.training.dataset import LoadedData
from volnet.training.learner import Diverged
from volnet.training.merging import LabelledGraph, learn_merging
from volnet.training.objectives.losses import Losses
from volnet.training.objectives.objective import Objective
from volnet.training.thresholds import (
    SADDLE,
    Curves,
    choose_background,
    choose_threshold,
    chosen_method,
    depth_threshold,
    score_cuts,
    tissue_threshold,
)

_MOST_STAMPED = 8  # volumes
_NOISE = 0.05  # of a score. Panoptic quality also moves by one object's share

Stamp = dict[str, Any]
Watch = Callable[[Stack, Box, Mapping[str, np.ndarray]], None]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validation:
    """`score` is lower for a better net. `outputs` has the levels and scores of each segmented output."""

    score: float
    loss: float
    outputs: dict[str, dict[str, Any]]
    one_object: float = 0

    def is_near(self, best_score: float, least_loss: float) -> bool:
        """Whether these weights are no worse than the best so far, as far as a small volume can tell.

        One merge moves its VOI more than most of a run's training does, so the loss must confirm a rise.
        """
        if not self.one_object and self.loss <= (1 + _NOISE) * least_loss:
            return True
        return self.score <= best_score + max(_NOISE * abs(best_score), self.one_object)


class _Scored(NamedTuple):
    """One output on one volume, which has this `share` of the validation data and so many `objects`."""

    share: float
    objects: float
    background: float
    curves: Curves
    graph: LabelledGraph | None


class Validator:
    """`stamps` has the `stamp_of` each segmented output."""

    def __init__(self, spec: Spec, data: LoadedData) -> None:
        self.objectives, self.settings = data.sampler.objectives, spec.train
        self.stamps = {
            node: stamp_of(spec.graph, node, objective, data.sampler.data)
            for node, objective in self.objectives.items()
            if objective.reading
        }
        total = sum(voxels.total for voxels in data.validation)
        self.parts = [(each.stack, each.middle_part(), each.total / total) for each in data.validation]
        for stack, part, _ in self.parts:
            if part != stack.box:
                log.info("Validation uses the part %s of %s.", part, stack.name)

    def validate(self, network: Network, watch: Watch) -> Validation:
        """The score is the first segmented output's error, or the loss where there is none.

        `watch` is shown the prediction for the first volume.
        """
        graph, loss = network.graph, 0.0
        scored: dict[str, list[_Scored]] = {}
        for stack, region, share in self.parts:
            predicted = predict(network, stack.images, stack.scalings, region=region)
            if stack is self.parts[0][0]:
                watch(stack, region, predicted)
            for node, objective in self.objectives.items():
                if not np.isfinite(output := predicted[node]).all():
                    raise Diverged(f'output "{node}" is not finite on the validation data')
                _, codes, size = stack.codes_on_grid(graph, node, region)
                loss += share * self._loss(output, codes, objective)
                if objective.reading and (codes > 0).any():
                    scored.setdefault(node, []).append(self._score(node, output, codes, size, share))
        results = {node: self._choose(node, parts) for node, parts in scored.items()}
        error, one_object, _ = next(iter(results.values()), (loss, 0, {}))
        return Validation(
            float(error), float(loss), {node: each[2] for node, each in results.items()}, one_object
        )

    def _score(
        self, node: str, output: np.ndarray, codes: np.ndarray, size: Spacing | None, share: float
    ) -> _Scored:
        objective, stamp = self.objectives[node], self.stamps[node]
        affinities, per_section = objective.affinities(output), objective.target.per_section
        count, level = 1.0, 0.0
        if stamp["background"]:
            count = _whole_objects(object_sizes(codes, per_section)[0])
            level = choose_background(affinities, codes, count)
        method = chosen_method(size, stamp | {"background": level})
        return _Scored(share, count, level, *score_cuts(affinities, codes, method, per_section))

    def _choose(self, node: str, parts: Sequence[_Scored]) -> tuple[float, float, dict[str, Any]]:
        """Over all volumes: the error, one object's share of that, and the chosen levels and scores."""
        stamp, (shares, counts, levels, curves, _) = self.stamps[node], zip(*parts, strict=True)
        mean = {name: np.average([each[name] for each in curves], 0, shares) for name in curves[0]}
        error, chosen = choose_threshold(mean, sum(counts), stamp.get("threshold", Agglomerate.threshold))
        chosen["background"] = round(float(np.average(levels, 0, shares)), 3)
        if not stamp["background"]:
            return error, 0, chosen | _merging_model(parts, stamp.get("favour_small"))
        return error, 1 / sum(counts), chosen | {"min_size": stamp.get("min_size", 0)}

    def _loss(self, output: np.ndarray, codes: np.ndarray, objective: Objective) -> float:
        values = torch.from_numpy(output)[None]
        if objective.squashing:
            values = values.logit(1e-7) if objective.squashing == "sigmoid" else values.clamp_min(1e-30).log()
        truth = objective.truth([objective.derive(codes)])
        alone = objective.zalis_alone  # its weight depends on the volume's size
        return float(sum(Losses(values, truth, objective, self.settings).weighted(with_zalis=alone).values()))


def _merging_model(parts: Sequence[_Scored], favour: int | None) -> dict[str, Any]:
    graphs = [each.graph for each in parts if each.graph]
    if favour is None or len(graphs) < len(parts) or not (model := learn_merging(graphs, float(favour))):
        return {}
    return {ATTRIBUTE: model.record()}


def _whole_objects(sizes: np.ndarray) -> float:
    """Their number, in which the slivers that a held-out slab cuts off count little."""
    return float(sizes.sum() ** 2 / np.square(sizes, dtype=float).sum())


def stamp_of(graph: Graph, node: str, objective: Objective, data: Sequence[VoxelIndex]) -> Stamp:
    """The settings for segmenting an output that follow from the objects which it is trained on."""
    stamped, per_section = data[:: len(data) // _MOST_STAMPED + 1], objective.target.per_section
    blocks = [each.stack.codes_on_grid(graph, node, each.middle_part())[1:] for each in stamped]
    has_depth = objective.reading and objective.reading.layout == OBJECTS
    on_background = has_depth or lie_on_background(codes for codes, _ in blocks)
    stamp: Stamp = {"background": USUAL_BACKGROUND if on_background else 0.0}
    if not (blocks := [(codes, size) for codes, size in blocks if (codes > 0).any()]):
        return stamp
    found = (object_sizes(codes, per_section) for codes, _ in blocks)
    sizes, whole = map(np.concatenate, zip(*found, strict=True))
    stamp["favour_small"] = favoured_size(sizes)
    if on_background:
        stamp["min_size"] = least_size(sizes, whole)
    else:
        stamp |= {"method": Agglomerate.name, "threshold": tissue_threshold(objective)}
    if has_depth:
        stamp |= {"method": Agglomerate.name, "quantile": SADDLE}
        stamp["threshold"] = depth_threshold(
            score_cuts(
                objective.affinities(objective.derive(codes)[0]),
                codes,
                chosen_method(size, stamp),
                per_section,
            )[0]
            for codes, size in blocks
        )
    return stamp
