"""The first worker's part of a run: it logs, validates, keeps the best weights and saves."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from volnet.network.model import Model, pack_tensors, write_model
from volnet.training.learner import Learner
from volnet.training.objectives.objective import output_attrs
from volnet.training.record import RECORD, STATE, Log, Record
from volnet.training.reporting.reporter import Reporter
from volnet.training.validation import METHOD, Validator, stamp_of

# A small volume's score is noisy, so later weights win unless they are worse than the best by this share.
_NOISE = 0.05

log = logging.getLogger(__name__)


@dataclass
class Checkpointer:
    """`model` holds the kept weights: the last that validated well, or the latest while none did."""

    folder: Path
    model: Model
    record: Record
    learner: Learner
    validator: Validator | None
    reporter: Reporter

    def __post_init__(self) -> None:
        self._log: Log | None = None
        graph, data = self.model.spec.graph, self.reporter.sampler.data
        self._stamps = {
            node: stamp_of(graph, node, objective, data)
            for node, objective in self.learner.objectives.items()
            if objective.segmentable
        }
        if self.validator:
            self.validator.stamps = self._stamps

    def open_log(self) -> None:
        self._log = Log(self.folder, self.record.log_bytes)

    def note(self, **entry: Any) -> None:
        assert self._log
        self._log.write(step=self.record.step, **entry)

    def judge(self) -> None:
        """Validate the averaged weights, and keep them unless they are clearly worse than the best so far."""
        if self.validator is None:
            return
        record = self.record
        self.learner.check_weights()
        with self.learner.averaged() as network:
            verdict = self.validator.judge(network, self.reporter.watch)
        validation = {"loss": verdict.loss, "outputs": verdict.outputs}
        earlier = record.validation.get("outputs", {})
        if any(
            self._stamps[node]["background"] and "background" not in each for node, each in earlier.items()
        ):
            record.rank = None  # that of version 1 ignored the background, so the two do not compare
        record.rank = verdict.rank if record.rank is None else min(verdict.rank, record.rank)
        if kept := verdict.rank <= record.rank + _NOISE * abs(record.rank):
            record.validation = validation
            self._keep()
        self.note(validation=validation, kept=kept)
        scores = "".join(
            f", VOI {each['voi']:.3f} at threshold {each['threshold']:g}" for each in verdict.outputs.values()
        )
        log.info("Step %d: validation loss %.4f%s%s", record.step, verdict.loss, scores, " (kept)" * kept)

    def save(self, state: Mapping[str, Tensor]) -> None:
        self.learner.check_weights()
        if self.record.rank is None:
            self._keep()
        self.record.log_bytes = self._log.sync() if self._log else 0
        self.model = dataclasses.replace(self.model, engines=dict(self.learner.network.choices))
        files = {RECORD: self.record.model_dump_json(indent=2).encode(), STATE: pack_tensors(state)}
        write_model(self.folder, self.model, files)
        self.reporter.update(self.record)

    def close(self) -> None:
        if self._log:
            self._log.close()

    def _keep(self) -> None:
        objectives = self.learner.objectives
        outputs = {node: output_attrs(each.target, each.channels) for node, each in objectives.items()}
        for node, stamp in self._stamps.items():
            outputs[node] |= stamp
        for node, scores in self.record.validation.get("outputs", {}).items():
            outputs[node] |= {"method": METHOD} | {
                key: scores[key] for key in ("threshold", "background") if key in scores
            }
        self.model = dataclasses.replace(self.model, weights=self.learner.averaged_weights(), outputs=outputs)
        self.record.kept = self.record.step
