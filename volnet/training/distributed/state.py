"""The workers' state on its way into a checkpoint and out of it.

A checkpoint has rank 0's state under the keys of a lone worker. What differs for another rank, its optimiser
and its residuals, is under `workerN/`.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from volnet.network.model import pack_tensors, unpack_tensors
from volnet.training.learner import Learner
from volnet.training.record import Record

State = Mapping[str, Tensor]


def gather_state(learner: Learner, record: Record) -> dict[str, Tensor]:
    """All workers call this. Rank 0 gets the checkpoint, and its record the others' engines."""
    group, state = learner.group, learner.state()
    private = {
        f"worker{group.rank}/{key}": value
        for key, value in state.items()
        if group.rank and key.partition("/")[0] in learner.exchange.private
    }
    record.workers, record.engines = group.size, group.gather(learner.network.choices)
    for content in group.gather(pack_tensors(private)):
        state |= unpack_tensors(content, "A worker's state")
    return state


def split_state(checkpoint: State, saved_by: int, workers: int) -> list[State]:
    """Each worker's state. If their number has changed, each takes the mean of what differed between them."""
    first = {key: value for key, value in checkpoint.items() if not key.startswith("worker")}
    states: list[State] = [
        {key: checkpoint.get(f"worker{rank}/{key}", value) for key, value in first.items()}
        for rank in range(saved_by)
    ]
    if workers == saved_by:
        return states
    private = [key for key in first if f"worker1/{key}" in checkpoint]
    return [first | {key: torch.stack([state[key] for state in states]).mean(0) for key in private}] * workers
