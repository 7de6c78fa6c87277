"""Rank 0's part of a run: it logs, validates, keeps the best weights and saves."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from volnet.network.model import Model, pack_tensors, write_model
from volnet.training.data.images import summarise_images
from volnet.training.dataset import LoadedData
from volnet.training.learner import Learner
from volnet.training.record import RECORD, STATE, Log, Record
from volnet.training.reporting.reporter import Reporter
from volnet.training.validation import METHOD, Validator, stamp_of

# A small volume's score is noisy, so later weights win unless they are worse than the best by this share.
_NOISE = 0.05

log = logging.getLogger(__name__)


class Checkpointer:
    """`model` holds the best weights: the last that validated well, or the latest while none did."""

    def __init__(
        self, folder: Path, model: Model, record: Record, learner: Learner, data: LoadedData
    ) -> None:
        self.folder, self.record, self.learner = folder, record, learner
        spec, training = model.spec, data.sampler.data
        images = summarise_images([(each.stack.images, each.stack.scalings) for each in training])
        self.model = dataclasses.replace(
            model, normalization=data.normalizations, voxel_size=data.voxel_size, images=images
        )
        self._stamps = {
            node: stamp_of(spec.graph, node, objective, training)
            for node, objective in learner.objectives.items()
            if objective.reading
        }
        self._validator = (
            Validator(data.validation, learner.objectives, spec.train, self._stamps)
            if data.validation
            else None
        )
        self._reporter = Reporter(folder, spec, learner, data.sampler, record)
        self._log: Log | None = None

    def open_log(self) -> None:
        self._log = Log(self.folder, self.record.log_bytes)

    def write_log(self, **entry: Any) -> None:
        assert self._log
        self._log.write(step=self.record.step, **entry)

    def validate(self) -> None:
        """Score the averaged weights, and keep them unless they are clearly worse than the best so far."""
        if self._validator is None:
            return
        record = self.record
        self.learner.check_weights()
        with self.learner.averaged() as network:
            result = self._validator.validate(network, self._reporter.watch)
        validation = {"loss": result.loss, "outputs": result.outputs}
        earlier = record.validation.get("outputs", {})
        if any(self._stamps[node]["background"] and "background" not in earlier[node] for node in earlier):
            record.best_score = None  # that of version 1 ignored the background, so the two do not compare
        best = record.best_score = (
            result.rank if record.best_score is None else min(result.rank, record.best_score)
        )
        if kept := result.rank <= best + _NOISE * abs(best):
            record.validation = validation
            self._take_weights()
        self.write_log(validation=validation, kept=kept)
        scores = "".join(
            f", VOI {each['voi']:.3f} at threshold {each['threshold']:g}" for each in result.outputs.values()
        )
        log.info("Step %d: validation loss %.4f%s%s", record.step, result.loss, scores, " (kept)" * kept)

    def save(self, state: Mapping[str, Tensor]) -> None:
        self.learner.check_weights()
        if self.record.best_score is None:
            self._take_weights()
        self.record.log_bytes = self._log.sync() if self._log else 0
        self.model = dataclasses.replace(self.model, engines=dict(self.learner.network.choices))
        files = {RECORD: self.record.model_dump_json(indent=2).encode(), STATE: pack_tensors(state)}
        write_model(self.folder, self.model, files)
        self._reporter.update(self.record)

    def close(self) -> None:
        if self._log:
            self._log.close()

    def _take_weights(self) -> None:
        outputs = {node: each.target.stamp(each.channels) for node, each in self.learner.objectives.items()}
        for node, stamp in self._stamps.items():
            outputs[node] |= stamp
        for node, scores in self.record.validation.get("outputs", {}).items():
            levels = {key: scores[key] for key in ("threshold", "background") if key in scores}
            outputs[node] |= {"method": METHOD, **levels}
        self.model = dataclasses.replace(self.model, weights=self.learner.averaged_weights(), outputs=outputs)
        self.record.best_step = self.record.step
