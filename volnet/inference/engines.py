"""Keep every process of a job to the engines of its first block, so that the job repeats bit for bit."""

from collections.abc import Callable, Mapping

import numpy as np

from volnet.geometry import Box
from volnet.inference.predictor import Context, Predictor
from volnet.jobs.job import Job


class AgreedEngines:
    """A net chooses each layer's engine by timing, during its first pass. The ledger keeps one choice."""

    def __init__(self, predictor: Predictor, engine: str, job: Job) -> None:
        self.predictor, self.engine, self.job = predictor, engine, job
        self.agreed = False

    def compute(self, box: Box, context: Context) -> Mapping[str, Callable[[], np.ndarray]]:
        if self.agreed:
            return self.predictor.compute(box, context)
        choices = self.predictor.network.choices
        choices.update(known := self.job.notes().get(self.engine, {}))
        computed = self.predictor.compute(box, context)
        self.agreed = True
        theirs = self.job.notes({self.engine: choices}).get(self.engine, choices)
        # Where the choice was known and still not followed, this machine lacks one of its engines.
        if known or theirs.items() <= choices.items():
            return computed
        del computed  # another process was quicker, and timed the layers differently
        choices.update(theirs)
        return self.predictor.compute(box, context)
