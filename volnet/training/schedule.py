"""How far a run is, and the learning rate and validations that follow from that."""

import math

from volnet.spec.training import Schedule, Train

DEFAULT_STEPS = 2000
_VALIDATIONS = 4
_MOST_STEPS_BETWEEN_VALIDATIONS = 2000


def step_limit(settings: Train) -> int | None:
    return DEFAULT_STEPS if settings.steps is None and settings.minutes is None else settings.steps


def share_done(settings: Train, step: int, seconds: float) -> float:
    """The larger of the shares of the steps and of the minutes that are spent. The run ends at 1."""
    limits = ((step, step_limit(settings)), (seconds / 60, settings.minutes))
    return max(min(spent / limit, 1) if limit else 1 for spent, limit in limits if limit is not None)


def rate_factor(schedule: Schedule, step: int, share: float) -> float:
    """The share of the full learning rate, for the step that follows `step` finished ones."""
    decay = {
        "none": 1,
        "linear": 1 - share,
        "cosine": (1 + math.cos(math.pi * share)) / 2,
        "exponential": schedule.factor ** (step // schedule.every),
    }
    return min((step + 1) / (schedule.warmup + 1), 1) * decay[schedule.decay]


def validation_due(settings: Train, step: int, share_before: float, share: float) -> bool:
    """Whether to validate after `step` steps, the last of which took the run from one share to the other."""
    if settings.validate_every:
        return share == 1 or step % settings.validate_every == 0
    passed_mark = int(share * _VALIDATIONS) > int(share_before * _VALIDATIONS)
    return passed_mark or step % _MOST_STEPS_BETWEEN_VALIDATIONS == 0
