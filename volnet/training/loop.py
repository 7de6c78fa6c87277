"""The training loop: steps, validations and saves, until the budget is spent or a signal comes.

Every worker runs it. They decide only by the step and by what they agreed when they last synchronized, the
time included, so all take the same branches.
"""

import time
from dataclasses import dataclass
from pathlib import Path

import torch

from volnet.errors import Interrupted, VolnetError
from volnet.machine import usable_cores
from volnet.progress import Progress, Update
from volnet.training.checkpoint import Checkpointer
from volnet.training.data.sampling import Sampler
from volnet.training.distributed.rendezvous import WorkerLost
from volnet.training.distributed.state import gather_state
from volnet.training.learner import Diverged, Learner
from volnet.training.record import Record
from volnet.training.schedule import rate_factor, share_done, step_limit, validation_due
from volnet.training.signals import signals_held

SECONDS_BETWEEN_SAVES = 60
_MOST_PATCH_THREADS = 8


@dataclass
class Trainer:
    """One worker's part in a run. Rank 0 has the `checkpointer`."""

    folder: Path
    record: Record
    learner: Learner
    sampler: Sampler
    checkpointer: Checkpointer | None = None

    def __post_init__(self) -> None:
        self.settings, self.group = self.learner.settings, self.learner.group
        self._saved = self.record.step, time.monotonic()

    def train(self, progress: Progress) -> None:
        try:
            if self.record.step == 0:
                self._save()
            if self.checkpointer:
                self.checkpointer.open_log()
            self._take_steps(progress)
            if self.record.validated_step < self.record.step:
                self._validate()
                self._save()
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
        finally:
            if self.checkpointer:
                self.checkpointer.close()

    def _take_steps(self, progress: Progress) -> None:
        record, settings, group = self.record, self.settings, self.group
        # On a CPU, one thread keeps ahead of the net, and more would only take its cores.
        threads = 1 if self.learner.device.type == "cpu" else min(usable_cores(), _MOST_PATCH_THREADS)
        share, began, mean = share_done(settings, record.step, record.seconds), None, None
        # The workers take the batches of a lone worker in turn, which together are those of a larger batch.
        drawing = self.sampler.batches(record.step * group.size + group.rank, threads, group.size)
        with drawing as batches, signals_held() as signals:
            while share < 1:
                rate = rate_factor(settings.schedule, record.step, share)
                losses = self.learner.step(next(batches), record.step, rate)
                began = began or time.monotonic() - record.seconds  # the first step also compiles and tunes
                record.step, seconds, before = record.step + 1, time.monotonic() - began, share
                if synchronizing := self._synchronization_due(before):
                    self.learner.synchronize()
                    own = torch.tensor([seconds, *losses.values()], dtype=torch.float64)
                    record.seconds, *means = group.all_reduce(own).div_(group.size).tolist()
                    losses = dict(zip(losses, means, strict=True))
                share = share_done(settings, record.step, record.seconds)

                loss = sum(losses.values())
                mean = loss if mean is None else 0.9 * mean + 0.1 * loss
                if self.checkpointer:
                    self.checkpointer.write_log(
                        seconds=round(seconds, 3), rate=rate, loss=loss, losses=losses
                    )
                progress(self._update(mean))
                if synchronizing:
                    self._pause(validation_due(settings, record.step, before, share), signals)

    def _synchronization_due(self, share_before: float) -> bool:
        step = self.record.step
        share = share_done(self.settings, step, self.record.seconds)
        return self.learner.exchange.due(step) or validation_due(self.settings, step, share_before, share)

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
        if self.checkpointer:
            self.checkpointer.validate()

    def _save(self) -> None:
        state = gather_state(self.learner, self.record)
        if self.checkpointer:
            self.checkpointer.save(state)
            self._saved = self.record.step, time.monotonic()  # even if a worker has been lost meanwhile
        self.group.barrier()  # a launcher ends all workers when one leaves, so the others wait for the save
        self._saved = self.record.step, time.monotonic()
