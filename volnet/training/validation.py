"""Score a net on labels that it never trained on: by its loss, and by segmenting its prediction."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import ndimage

from volnet.affinities.edges import Affinities
from volnet.affinities.ids import renumber
from volnet.geometry import Box, Spacing
from volnet.inference.predict import predict
from volnet.kernels.graph.running import using_threads
from volnet.metrics.scores import count_overlap, score
from volnet.network.module import Network
from volnet.segmentation.background import USUAL_BACKGROUND, has_edge
from volnet.segmentation.cuts import cuts_in_memory
from volnet.segmentation.methods.agglomerate import Agglomerate, favoured_size
from volnet.spec.graph import Graph
from volnet.spec.load import Spec
from volnet.targets.codes import OTHER
from volnet.training.data.stacks import Stack
from volnet.training.data.voxel_index import VoxelIndex
from volnet.training.dataset import LoadedData
from volnet.training.learner import Diverged
from volnet.training.objectives.losses import Losses
from volnet.training.objectives.objective import Objective

THRESHOLDS = tuple(step / 40 for step in range(1, 40))
_BACKGROUNDS = tuple(step / 20 for step in range(1, 20))
_SCORES = ("voi", "voi_split", "voi_merge", "adapted_rand_error")
# One merge can decide a small volume's score, so a threshold is scored with its neighbours within about this.
_SMOOTHING = 0.05
# A merge joins more of a large volume than of a small one, so of two close scores the higher cut is safer.
_ABOUT_EQUAL = 1.02
_MOST_RAISES = 4
_MOST_STAMPED = 8  # volumes

Stamp = dict[str, Any]
Watch = Callable[[Stack, Box, Mapping[str, np.ndarray]], None]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validation:
    """`score` is lower for a better net. `outputs` has the levels and scores of each segmented output."""

    score: float
    loss: float
    outputs: dict[str, dict[str, float]]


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
        """The score is the first segmented output's VOI, or the loss where there is none.

        `watch` is shown the prediction for the first volume.
        """
        graph, loss = network.graph, 0.0
        curves: dict[str, list[tuple[float, float, np.ndarray]]] = {}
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
                    stamp = self.stamps[node]
                    level = stamp["background"] and choose_background(objective.affinities(output), codes)
                    rows = score_cuts(output, codes, objective, size, **stamp | {"background": level})
                    curves.setdefault(node, []).append((share, level, rows))
        chosen = {}
        for node, parts in curves.items():
            shares, levels, rows = zip(*parts, strict=True)
            least_voi, scores = choose_threshold(np.average(rows, 0, shares))
            chosen[node] = least_voi, scores | {"background": round(float(np.average(levels, 0, shares)), 3)}
        overall = next((least_voi for least_voi, _ in chosen.values()), loss)
        return Validation(float(overall), float(loss), {node: scores for node, (_, scores) in chosen.items()})

    def _loss(self, output: np.ndarray, codes: np.ndarray, objective: Objective) -> float:
        values = torch.from_numpy(output)[None]
        if objective.squashing:
            values = values.logit(1e-7) if objective.squashing == "sigmoid" else values.clamp_min(1e-30).log()
        truth = objective.truth([objective.derive(codes)])
        alone = list(objective.losses) == ["zalis"]  # its weight depends on the volume's size
        return float(sum(Losses(values, truth, objective, self.settings).weighted(with_zalis=alone).values()))


def stamp_of(graph: Graph, node: str, objective: Objective, data: Sequence[VoxelIndex]) -> Stamp:
    """The settings for segmenting an output that follow from the objects which it is trained on.

    They lie on a background if 0 is more than the gaps between them: if it is common, or often wide.
    """
    sizes, counts = [], np.zeros(3)
    for voxels in data[:: len(data) // _MOST_STAMPED + 1]:
        _, codes, _ = voxels.stack.codes_on_grid(graph, node, voxels.middle_part())
        wide = ndimage.minimum_filter(codes[:: len(codes) // 8 + 1] == 0, (1, 9, 9))
        counts += np.count_nonzero(codes >= 0), np.count_nonzero(codes == 0), wide.mean() * codes.size
        if (codes > 0).any():
            objects = _objects(codes, objective.target.per_section)
            for part in objects if objective.target.per_section else [objects]:
                sizes.append(np.bincount(renumber(part)[0].ravel())[1:])
    known, zeros, wide_zeros = counts
    on_background = zeros > 0.4 * known or wide_zeros > 0.1 * known
    stamp: Stamp = {"background": USUAL_BACKGROUND if on_background else 0.0}
    return stamp | ({"favour_small": favoured_size(np.concatenate(sizes))} if sizes else {})


def choose_background(affinities: Affinities, codes: np.ndarray) -> float:
    """The level at which the voxels with an edge above it have the best IoU with the coded objects."""
    objects, known = codes > 0, codes >= 0

    def merit(level: float) -> tuple[float, float]:
        found = known if (above := has_edge(affinities, level)) is None else above & known
        return np.count_nonzero(found & objects) / np.count_nonzero(found | objects), -abs(level - 0.5)

    return max(_BACKGROUNDS, key=merit)


def score_cuts(
    output: np.ndarray, codes: np.ndarray, objective: Objective, voxel_size: Spacing | None, **stamp: Any
) -> np.ndarray:
    """A row of scores for each of the `THRESHOLDS`. A background counts as one more object."""
    method, per_section = Agglomerate(voxel_size=voxel_size, **stamp), objective.target.per_section
    truth, unpainted = _objects(codes, per_section), codes == OTHER
    if method.background:
        truth = np.where(codes == 0, truth.max() + 1, truth)
    rows, overlap = [], None
    with using_threads(torch.get_num_threads()):
        for cut in cuts_in_memory(objective.affinities(output), method, THRESHOLDS):
            if unpainted.any():
                # What a segment takes of unpainted tissue counts as an object of its own. So leaking into
                # that tissue is a merge, and cutting it up is no split.
                labels = cut.labels()
                completed = np.where(unpainted, labels.astype(np.int64) + truth.max(), truth)
                rows.append(score(count_overlap(labels, completed, per_section=per_section)))
                continue
            if overlap is None:
                overlap = count_overlap(cut.fragments.read(cut.fragments.box), truth, per_section=per_section)
            assert cut.ids is not None
            rows.append(score(overlap.merged(cut.ids)))
    return np.array([[row[name] for name in _SCORES] for row in rows])


def _objects(codes: np.ndarray, per_section: bool) -> np.ndarray:
    """The painted objects. Where all have one id, as in a membrane map, they are its connected pieces."""
    objects = np.maximum(codes, 0)
    if objects[objects > 0].min() < objects.max():
        return objects
    neighbours = ndimage.generate_binary_structure(3, 1)
    neighbours[[0, 2]] &= not per_section
    return ndimage.label(objects, neighbours)[0]


def choose_threshold(rows: np.ndarray) -> tuple[float, dict[str, float]]:
    """The least smoothed VOI, and the highest threshold near it that has about as little, with its scores."""
    smoothed = ndimage.gaussian_filter1d(rows[:, 0], _SMOOTHING / THRESHOLDS[0], mode="nearest")
    best = np.lexsort((np.abs(np.subtract(THRESHOLDS, 0.5)), smoothed.round(9)))[0]
    above = smoothed[best : best + 1 + _MOST_RAISES]
    safe = best + np.flatnonzero(above <= _ABOUT_EQUAL * smoothed[best])[-1]
    scores = dict(zip(_SCORES, rows[safe].tolist(), strict=True))
    return smoothed[best], {"threshold": THRESHOLDS[safe], **scores}
