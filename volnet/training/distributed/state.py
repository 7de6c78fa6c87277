"""The workers' state on its way into a checkpoint and out of it.

A checkpoint has the first worker's state under the keys of a lone one. What differs for another worker, its
optimiser and its residuals, is under `workerN/`.
"""

import hashlib
import json
import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from volnet.network.model import pack_tensors, unpack_tensors
from volnet.training.learner import Learner
from volnet.training.record import Record

State = Mapping[str, Tensor]

log = logging.getLogger(__name__)


def gather_state(learner: Learner, record: Record) -> dict[str, Tensor]:
    """All workers call this. The first gets the checkpoint, and its record the others' engines."""
    team, state = learner.team, learner.state()
    record.workers = team.size
    record.engines = [json.loads(each) for each in team.collect(json.dumps(learner.network.choices).encode())]
    private = {
        key: value for key, value in state.items() if key.partition("/")[0] in learner.exchange.private
    }
    for rank, content in enumerate(team.collect(b"" if team.leads else pack_tensors(private)), 1):
        state |= {
            f"worker{rank}/{key}": value for key, value in unpack_tensors(content, team.name(rank)).items()
        }
    return state


def split_state(checkpoint: State, saved_by: int, workers: int) -> list[State]:
    """Each worker's state. If their number has changed, each takes the mean of what differed between them."""
    first = {key: value for key, value in checkpoint.items() if not key.startswith("worker")}
    others = [
        first | {key: checkpoint[own] for key in first if (own := f"worker{rank}/{key}") in checkpoint}
        for rank in range(1, saved_by)
    ]
    states: list[State] = [first, *others]
    if workers == saved_by:
        return states
    log.info("The workers go from %d to %d, and with them the patches of a step.", saved_by, workers)
    private = [key for key in first if f"worker1/{key}" in checkpoint]
    return [first | {key: torch.stack([state[key] for state in states]).mean(0) for key in private}] * workers


def give_states(learner: Learner, states: list[State]) -> None:
    """Send the others their states, unless they have them already, as they do at a random start."""
    digests = learner.team.collect(b"")
    contents = map(pack_tensors, states)
    learner.team.deal(
        [
            b"" if _digest(content) == digest else content
            for content, digest in zip(contents, digests, strict=True)
        ]
    )


def take_state(learner: Learner, record: Record) -> None:
    """The other side of `give_states`."""
    team = learner.team
    team.collect(_digest(pack_tensors(learner.state())))
    if content := team.deal():
        learner.restore(unpack_tensors(content, "The first worker's state"))
    if team.rank <= len(record.engines):
        learner.network.choices.update(record.engines[team.rank - 1])


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
