"""The training loop: steps, validations and saves, until the budget is spent or a signal comes."""

import contextlib
import dataclasses
import logging
import time
from dataclasses import dataclass
from pathlib import Path

from volnet.errors import Interrupted, VolnetError
from volnet.machine import usable_cores
from volnet.network.model import Model, pack_tensors, write_model
from volnet.progress import Progress, Update
from volnet.training.learner import Diverged, Learner
from volnet.training.objectives import output_attrs
from volnet.training.record import RECORD, STATE, Log, Record
from volnet.training.sampling import Sampler
from volnet.training.schedule import rate_factor, share_done, step_limit, validation_due
from volnet.training.signals import signals_held
from volnet.training.validation import METHOD, Validator

SECONDS_BETWEEN_SAVES = 60
_MOST_PATCH_THREADS = 8

log = logging.getLogger(__name__)


@dataclass
class Run:
    """`model` holds the kept weights: the best so far, or the latest while none was validated."""

    folder: Path
    model: Model
    record: Record
    learner: Learner
    sampler: Sampler
    validator: Validator | None

    def __post_init__(self) -> None:
        self.settings = self.model.spec.train
        self._saved = self.record.step, time.monotonic()

    def train(self, progress: Progress) -> None:
        try:
            if self.record.step == 0:
                self.save()
            with contextlib.closing(Log(self.folder, self.record.log_bytes)) as lines:
                self._take_steps(lines, progress)
                if self.record.judged < self.record.step:
                    self._judge(lines)
                    self.save(lines)
        except Diverged as cause:
            raise VolnetError(
                f"Training diverged after step {self.record.step}: {cause}. {self.folder} keeps the model "
                f"as saved after step {self._saved[0]}. Lower train.optimizer.rate, or set train.clip, and "
                "train with another --out."
            ) from None
        except OSError as error:
            raise VolnetError(
                f"{error.filename or self.folder}: {error.strerror or error}. Once that is mended, repeat "
                f"the command to resume after step {self._saved[0]}."
            ) from None

    def _take_steps(self, lines: Log, progress: Progress) -> None:
        record, settings = self.record, self.settings
        # On a CPU, one thread keeps ahead of the net, and more would only take its cores.
        threads = 1 if self.learner.device.type == "cpu" else min(usable_cores(), _MOST_PATCH_THREADS)
        share, began, mean = share_done(settings, record.step, record.seconds), None, None
        with self.sampler.batches(record.step, threads) as batches, signals_held() as signals:
            while share < 1:
                rate = rate_factor(settings.schedule, record.step, share)
                losses = self.learner.step(next(batches), record.step, rate)
                began = began or time.monotonic() - record.seconds  # the first step also compiles and tunes
                record.step, record.seconds = record.step + 1, time.monotonic() - began
                before, share = share, share_done(settings, record.step, record.seconds)

                loss = sum(losses.values())
                mean = loss if mean is None else 0.9 * mean + 0.1 * loss
                lines.write(
                    step=record.step, seconds=round(record.seconds, 3), rate=rate, loss=loss, losses=losses
                )
                progress(self._update(mean))

                if judging := validation_due(settings, record.step, before, share):
                    self._judge(lines)
                if judging or signals or time.monotonic() - self._saved[1] > SECONDS_BETWEEN_SAVES:
                    self.save(lines)
                if signals:
                    saved = f"Saved {self.folder} after step {record.step}."
                    raise Interrupted(signals[0], f"Interrupted. {saved} Repeat the command to resume.")

    def _update(self, loss: float) -> Update:
        """Progress in steps, of as many as the budget will allow; or in seconds, if only they are limited."""
        step, seconds = self.record.step, self.record.seconds
        if step_limit(self.settings) is not None:
            steps = round(step / share_done(self.settings, step, seconds))
            return Update("Training", step, steps, "steps", f"loss {loss:.4f}")
        total = 60 * (self.settings.minutes or 0)
        return Update("Training", seconds, total, "s", f"step {step}, loss {loss:.4f}")

    def _judge(self, lines: Log) -> None:
        """Validate the averaged weights, and keep them if they are the best so far."""
        record = self.record
        record.judged = record.step
        if self.validator is None:
            return
        self.learner.check_weights()
        with self.learner.averaged() as network:
            verdict = self.validator.judge(network)
        validation = {"loss": verdict.loss, "outputs": verdict.outputs}
        if best := record.rank is None or verdict.rank <= record.rank:
            record.rank, record.validation = verdict.rank, validation
            self._keep()
        lines.write(step=record.step, validation=validation, best=best)
        scores = "".join(
            f", VOI {each['voi']:.3f} at threshold {each['threshold']:g}" for each in verdict.outputs.values()
        )
        log.info("Step %d: validation loss %.4f%s%s", record.step, verdict.loss, scores, " (best)" * best)

    def _keep(self) -> None:
        objectives = self.learner.objectives
        outputs = {node: output_attrs(each.target, each.channels) for node, each in objectives.items()}
        for node, scores in self.record.validation.get("outputs", {}).items():
            outputs[node] |= {"method": METHOD, "threshold": scores["threshold"]}
        self.model = dataclasses.replace(self.model, weights=self.learner.averaged_weights(), outputs=outputs)
        self.record.kept = self.record.step

    def save(self, lines: Log | None = None) -> None:
        self.learner.check_weights()
        if self.record.rank is None:
            self._keep()
        self.record.log_bytes = lines.sync() if lines else 0
        self.model = dataclasses.replace(self.model, engines=dict(self.learner.network.choices))
        files = {
            RECORD: self.record.model_dump_json(indent=2).encode(),
            STATE: pack_tensors(self.learner.state()),
        }
        write_model(self.folder, self.model, files)
        self._saved = self.record.step, time.monotonic()
