"""Judge a net on labels that it never trained on: by its loss, and by segmenting its prediction."""

import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from volnet.affinities.edges import from_array
from volnet.affinities.targets import OTHER
from volnet.geometry import Box, Spacing
from volnet.inference.layout import regrid
from volnet.inference.predict import predict
from volnet.kernels.graph.running import using_threads
from volnet.metrics.overlap import count_overlap
from volnet.metrics.scores import score
from volnet.metrics.sweep import sweep_cuts
from volnet.network.module import Network
from volnet.segmentation.cuts import cuts
from volnet.segmentation.settings import Settings
from volnet.spec.training import Train
from volnet.training.census import Census
from volnet.training.layout import Grid
from volnet.training.learner import Diverged
from volnet.training.losses import weighted_losses
from volnet.training.objectives import Objective
from volnet.training.sampling import gather_truth
from volnet.training.stacks import Stack

METHOD = "agglomerate"
THRESHOLDS = tuple(step / 40 for step in range(1, 40))
_SCORES = ("voi", "voi_split", "voi_merge", "adapted_rand_error")
# One merge can decide a small volume's score, so a threshold is judged with its neighbours within about this.
_SMOOTHING = 0.05
# A merge joins more of a large volume than of a small one, so of two close scores the higher cut is safer.
_ABOUT_EQUAL = 1.02
_MOST_RAISES = 4
_MOST_VOXELS = 1 << 24

Watch = Callable[[Stack, Box, Mapping[str, np.ndarray]], None]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    """`rank` is lower for a better net. `outputs` has the threshold and scores of each segmented output."""

    rank: float
    loss: float
    outputs: dict[str, dict[str, float]]


class Validator:
    def __init__(self, data: Sequence[Census], objectives: Mapping[str, Objective], settings: Train) -> None:
        self.objectives, self.settings = objectives, settings
        self.parts = [(census.stack, _middle_part(census)) for census in data]
        self.shares = np.array([census.total for census in data]) / sum(census.total for census in data)

    def judge(self, network: Network, watch: Watch | None = None) -> Verdict:
        """The rank is the first segmented output's VOI, or the loss where there is none.

        `watch` is shown the prediction for the first volume.
        """
        graph, loss = network.graph, 0.0
        curves: dict[str, list[tuple[float, np.ndarray]]] = {}
        for (stack, region), share in zip(self.parts, self.shares, strict=True):
            predicted = predict(network, stack.images, stack.scalings, region=region)
            if watch and stack is self.parts[0][0]:
                watch(stack, region, predicted)
            patch = regrid(graph, region, graph.inputs[0], graph.outputs[0])
            for node, objective in self.objectives.items():
                if not np.isfinite(output := predicted[node]).all():
                    raise Diverged(f'output "{node}" is not finite on the validation data')
                grid = Grid(graph.patches.on_grid(patch, node), graph.patches.scale(node))
                codes = grid.pick(stack.read_codes(node, grid.extent))
                loss += share * self._loss(output, codes, objective)
                if objective.segmentable and (codes > 0).any():
                    size = stack.voxel_size and tuple(map(operator.mul, stack.voxel_size, grid.scale))
                    curves.setdefault(node, []).append((share, score_cuts(output, codes, objective, size)))
        chosen = {
            node: choose_threshold(
                np.average([curve for _, curve in parts], 0, [share for share, _ in parts])
            )
            for node, parts in curves.items()
        }
        rank = next((rank for rank, _ in chosen.values()), loss)
        return Verdict(float(rank), float(loss), {node: scores for node, (_, scores) in chosen.items()})

    def _loss(self, output: np.ndarray, codes: np.ndarray, objective: Objective) -> float:
        values = torch.from_numpy(output)[None]
        if objective.squashing:
            values = values.logit(1e-7) if objective.squashing == "sigmoid" else values.clamp_min(1e-30).log()
        truth = gather_truth(objective, [objective.derive(codes)])
        alone = list(objective.losses) == ["zalis"]  # its weight depends on the volume's size
        return float(sum(weighted_losses(values, truth, objective, self.settings, with_zalis=alone).values()))


def _middle_part(census: Census) -> Box:
    """The stack's box, or as much around the middle of its labels as validation has time and memory for."""
    box = census.stack.box
    if box.size <= _MOST_VOXELS:
        return box
    size = np.array(box.shape)
    while size.prod() > _MOST_VOXELS:
        size[size.argmax()] = size.max() * 7 // 8
    middle = np.array([census.quantile(axis, 0.5) for axis in range(3)])
    part = Box.of(size, np.clip(middle - size // 2, box.start, box.stop - size))
    if not any((census.stack.read_codes(node, part) >= 0).any() for node in census.stack.codes):
        middle = np.array(census.draw(np.random.default_rng(0)))  # the labels lie in islands
        part = Box.of(size, np.clip(middle - size // 2, box.start, box.stop - size))
    log.info("Validation uses the part %s of %s.", part, census.stack.name)
    return part


def score_cuts(
    output: np.ndarray, codes: np.ndarray, objective: Objective, voxel_size: Spacing | None
) -> np.ndarray:
    """A row of scores for each of the `THRESHOLDS`."""
    assert objective.segmentable
    channels, reading = objective.segmentable
    affinities = from_array(output[channels].clip(0, 1), reading.get("layout"), reading.get("offsets"))
    settings, per_section = Settings(METHOD, voxel_size), objective.per_section
    truth, unpainted = _objects(codes, per_section), codes == OTHER
    with using_threads(torch.get_num_threads()):
        if not unpainted.any():
            rows = sweep_cuts(affinities, truth, THRESHOLDS, settings, per_section=per_section)[0]
        else:
            # What a segment takes of unpainted tissue counts as an object of its own. So leaking into
            # that tissue is a merge, and cutting it up is no split.
            rows = []
            for labels in (cut.labels() for cut in cuts(affinities, THRESHOLDS, settings)):
                completed = np.where(unpainted, labels.astype(np.int64) + truth.max(), truth)
                rows.append(score(count_overlap(labels, completed, per_section=per_section)))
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
