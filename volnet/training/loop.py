"""The training loop: steps, validations and saves, until the budget is spent or a signal comes.

Every worker runs it. They decide only by the step and by what they agreed when they last synchronized, the
time included, so all take the same branches.
"""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from volnet.errors import Interrupted, VolnetError
from volnet.machine import usable_cores
from volnet.network.build import build_network
from volnet.network.model import Model, pack_tensors, write_model
from volnet.network.runtime import Runtime
from volnet.progress import Progress, Update
from volnet.segmentation.compiling import compiling_ahead
from volnet.segmentation.learned.model import ATTRIBUTE
from volnet.segmentation.methods.agglomerate import Agglomerate
from volnet.training.checkpoint import State, gather_state, split_state
from volnet.training.data.loading import summarise_images
from volnet.training.dataset import Dataset
from volnet.training.distributed.group import ProcessGroup
from volnet.training.distributed.rendezvous import WorkerLost
from volnet.training.learner import Diverged, Learner, clone
from volnet.training.record import RECORD, STATE, Log, Record
from volnet.training.reporting.reporter import Reporter
from volnet.training.schedule import rate_factor, share_done, step_limit, validation_due
from volnet.training.signals import signals_held
from volnet.training.validation import Validator

SECONDS_BETWEEN_SAVES = 60
_MOST_PATCH_THREADS = 8

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Trainer:
    """One worker's part in a run."""

    folder: Path
    dataset: Dataset
    record: Record
    group: ProcessGroup
    runtime: Runtime
    progress: Progress

    def __post_init__(self) -> None:
        spec, world, self.settings = self.dataset.spec, self.group.world, self.dataset.spec.train
        network = build_network(spec.graph, world.share(self.runtime), seed=self.settings.seed)
        self.learner = Learner(network, self.dataset.objectives, self.settings, self.group)
        self.data = self.dataset.load(self.progress, workers=world.local_size, repair=self.record.repairs)
        self._saved = self.record.step, time.monotonic()

    def train(self, checkpoint: State, engines: Mapping[str, str]) -> None:
        """Go on from this worker's part of the checkpoint, with its `Network.choices` so far."""
        self.learner.restore(split_state(checkpoint, self.record.workers, self.group.size)[self.group.rank])
        self.learner.network.choices.update(engines)
        try:
            if self.record.step == 0:
                self._save()
            self._take_steps()
        except Diverged as cause:
            raise VolnetError(
                f"Training diverged after step {self.record.step}: {cause}. {self.folder} keeps the model "
                f"as saved after step {self._saved[0]}. Lower train.optimizer.rate, or set train.clip, and "
                "train with another --out."
            ) from None
        except WorkerLost as cause:
            raise WorkerLost(f"{cause} Repeat the command to resume after step {self._saved[0]}.") from None
        except torch.OutOfMemoryError:
            raise VolnetError(
                f"{self.learner.device} ran out of memory after step {self.record.step}. End what else runs "
                "on it and repeat the command, or lower train.patch or train.batch and add --overwrite."
            ) from None
        except OSError as error:
            raise VolnetError(
                f"{error.filename or self.folder}: {error.strerror or error}. Once that is mended, repeat "
                f"the command to resume after step {self._saved[0]}."
            ) from None

    def _take_steps(self) -> None:
        record, settings, group = self.record, self.settings, self.group
        # On a CPU, one thread keeps ahead of the net, and more would only take its cores.
        threads = 1 if self.learner.device.type == "cpu" else min(usable_cores(), _MOST_PATCH_THREADS)
        share, began, mean = share_done(settings, record.step, record.seconds), None, None
        # The workers take the batches of a lone worker in turn, which together are those of a larger batch.
        drawing = self.data.sampler.batches(record.step * group.size + group.rank, threads, group.size)
        with drawing as batches, signals_held() as signals:
            while share < 1:
                rate = rate_factor(settings.schedule, record.step, share)
                losses = self.learner.step(next(batches), record.step, rate)
                began = began or time.monotonic() - record.seconds  # the first step also compiles and tunes
                record.step, seconds, before = record.step + 1, time.monotonic() - began, share
                if synchronizing := self._synchronization_due(before):
                    self.learner.exchange.synchronize(self.learner.trainable)
                    own = torch.tensor([seconds, *losses.values()], dtype=torch.float64)
                    record.seconds, *means = group.all_reduce(own).div_(group.size).tolist()
                    losses = dict(zip(losses, means, strict=True))
                share = share_done(settings, record.step, record.seconds)

                loss = sum(losses.values())
                mean = loss if mean is None else 0.9 * mean + 0.1 * loss
                self._write_log(seconds=round(seconds, 3), rate=rate, loss=loss, losses=losses)
                self.progress(self._update(mean))
                if synchronizing:
                    self._pause(validation_due(settings, record.step, before, share), signals)
        if record.validated_step < record.step:
            self._validate()
            self._save()

    def _synchronization_due(self, share_before: float) -> bool:
        step, every = self.record.step, self.learner.exchange.every
        share = share_done(self.settings, step, self.record.seconds)
        return step % every == 0 or validation_due(self.settings, step, share_before, share)

    def _pause(self, validating: bool, signals: list[int]) -> None:
        """Validate, save and stop, as far as any worker wants to."""
        if validating:
            self._validate()
        overdue = time.monotonic() - self._saved[1] > SECONDS_BETWEEN_SAVES
        if not any(self.group.all_gather(validating or overdue or bool(signals))):
            return
        self._save()
        if number := max(self.group.all_gather(max(signals, default=0))):  # one may have come meanwhile
            saved = f"Saved {self.folder} after step {self.record.step}."
            raise Interrupted(number, f"Interrupted. {saved} Repeat the command to resume.")

    def _update(self, loss: float) -> Update:
        """Progress in steps, of as many as the budget will allow; or in seconds, if only they are limited."""
        step, seconds = self.record.step, self.record.seconds
        if step_limit(self.settings) is not None:
            steps = round(step / share_done(self.settings, step, seconds))
            return Update("Training", step, steps, "steps", f"loss {loss:.4f}")
        total = 60 * (self.settings.minutes or 0)
        return Update("Training", seconds, total, "s", f"step {step}, loss {loss:.4f}")

    def _validate(self) -> None:
        self.record.validated_step = self.record.step

    def _save(self) -> None:
        self._write_checkpoint(gather_state(self.learner, self.record))
        self.group.barrier()  # a launcher ends all workers when one leaves, so the others wait for the save
        self._saved = self.record.step, time.monotonic()

    def _write_log(self, **entry: Any) -> None:
        """Only rank 0 writes."""

    def _write_checkpoint(self, state: State) -> None:
        """Only rank 0 writes."""


def _headline(scores: Mapping[str, float]) -> str:
    title, key = ("panoptic quality", "panoptic_quality") if "f1" in scores else ("VOI", "voi")
    return f"{title} {scores[key]:.3f} at threshold {scores['threshold']:g}"


@dataclasses.dataclass
class MainTrainer(Trainer):
    """Rank 0, which also logs, validates and saves."""

    model: Model
    """With the best weights: the last that validated well, or the latest while none did."""

    def __post_init__(self) -> None:
        super().__post_init__()
        spec, data = self.dataset.spec, self.data
        images = summarise_images([each.stack for each in data.sampler.data])
        self.model = dataclasses.replace(
            self.model, normalization=data.normalizations, voxel_size=data.voxel_size, images=images
        )
        self._validator = Validator(spec, data)
        self._reporter = Reporter(
            self.folder, spec, self.learner, data.sampler, self.record, self._validator.stamps
        )

    def _take_steps(self) -> None:
        segments = self._validator.stamps and torch.get_num_threads() > 1
        ahead = compiling_ahead() if segments else contextlib.nullcontext()
        with ahead, Log(self.folder, self.record.log_bytes) as self._log:
            super()._take_steps()

    def _write_log(self, **entry: Any) -> None:
        self._log.append(step=self.record.step, **entry)

    def _validate(self) -> None:
        """Score the averaged weights, and keep them unless they are clearly worse than the best so far."""
        super()._validate()
        if not self.data.validation:
            return
        record = self.record
        self.learner.check_weights()
        with self.learner.averaged() as network:
            result = self._validator.validate(network, self._reporter.watch)
        validation = {"loss": result.loss, "outputs": result.outputs}
        earlier, stamps = record.validation.get("outputs", {}), self._validator.stamps
        # The score of version 1 ignored the background, so the two do not compare.
        stale = any(stamps[node]["background"] and "background" not in earlier[node] for node in earlier)
        if stale or record.best_score is None or result.score < record.best_score:
            record.best_score = result.score
        losses = result.loss, record.least_loss, record.validation.get("loss")  # version 1 kept only the last
        record.least_loss = least = min(loss for loss in losses if loss is not None)
        if kept := result.is_near(record.best_score, least):
            record.validation = validation
            self._take_weights()
        self._write_log(validation=validation, kept=kept)
        scores = "".join(f", {_headline(each)}" for each in result.outputs.values())
        log.info("Step %d: validation loss %.4f%s%s", record.step, result.loss, scores, " (kept)" * kept)

    def _write_checkpoint(self, state: State) -> None:
        self.learner.check_weights()
        if self.record.best_score is None:
            self._take_weights()
        self.record.log_bytes = self._log.sync() if self.record.step else 0
        self.model = dataclasses.replace(self.model, engines=dict(self.learner.network.choices))
        files = {RECORD: self.record.model_dump_json(indent=2).encode(), STATE: pack_tensors(state)}
        write_model(self.folder, self.model, files | self.dataset.files)
        self._reporter.update(self.record)
        self._saved = self.record.step, time.monotonic()  # even if a worker has been lost meanwhile

    def _take_weights(self) -> None:
        outputs = {node: each.target.stamp(each.channels) for node, each in self.learner.objectives.items()}
        for node, stamp in self._validator.stamps.items():
            outputs[node] |= stamp
        for node, scores in self.record.validation.get("outputs", {}).items():
            keys = "threshold", "background", ATTRIBUTE
            outputs[node] |= {
                "method": Agglomerate.name,
                **{key: scores[key] for key in keys if key in scores},
            }
        self.model = dataclasses.replace(self.model, weights=clone(self.learner.average), outputs=outputs)
        self.record.best_step = self.record.step
