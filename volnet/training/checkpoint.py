"""The tensors that a run goes on from: made for its first step, or gathered from the workers and saved.

A checkpoint has rank 0's state under the keys of a lone worker. What differs for another rank, its optimiser
and its residuals, is under `workerN/`.
"""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from volnet.errors import InputError
from volnet.network.model import Model, pack_tensors, read_extra, read_model, unpack_tensors
from volnet.network.module import Network, layer_of
from volnet.network.znn import MOMENTA
from volnet.spec.load import Spec
from volnet.training.learner import Learner
from volnet.training.optimizers import VELOCITY
from volnet.training.overrides import Origin
from volnet.training.record import STATE, Record

State = Mapping[str, Tensor]

log = logging.getLogger(__name__)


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


def load_checkpoint(spec: Spec, folder: Path, record: Record, workers: int) -> tuple[Model, State]:
    model = dataclasses.replace(read_model(folder), spec=spec)
    if (state := read_extra(folder, STATE)) is None:
        raise InputError(
            f"{folder} has lost its {STATE}, so it cannot resume. To go on from its weights: "
            f"volnet train {folder} --out NEW"
        )
    log.info("Resuming after step %d.", record.step)
    if workers != record.workers:
        log.info(f"The workers go from {record.workers} to {workers}, and with them the patches of a step.")
    return model, unpack_tensors(state, folder / STATE)


def first_checkpoint(spec: Spec, origin: Origin) -> tuple[Model, State]:
    """An imported ZNN checkpoint also brings its momenta."""
    model = dataclasses.replace(untrained_model(spec, origin), engines={})
    state = {f"weights/{key}": value for key, value in model.weights.items()}
    if origin.model and (content := read_extra(origin.path, MOMENTA)):
        if spec.train.optimizer.type == "znn":
            momenta = unpack_tensors(content, origin.path / MOMENTA)
            state |= {f"optimizer/{VELOCITY}/{key}": value for key, value in momenta.items()}
        else:
            log.info('The momenta in %s are left unused. They need "optimizer: znn".', origin.path)
    return model, state


def untrained_model(spec: Spec, origin: Origin) -> Model:
    """The model before the first step, which needs no data."""
    if origin.model:
        return dataclasses.replace(origin.model, spec=spec)
    network = Network(spec.graph, spec.train.seed)
    if spec.train.start_from:
        _take_layers(network, spec.train.start_from)
    outputs = {
        node: target.stamp(channels)
        for node in spec.graph.outputs
        if (target := spec.target.of(node)).accepts(channels := spec.graph.nodes[node].channels)
    }
    return Model(spec, network.state_dict(), outputs=outputs)


def _take_layers(network: Network, folder: str) -> None:
    """Copy each layer that the model in `folder` has under the same name and with the same shapes."""
    own, other = network.state_dict(), read_model(folder).weights
    unlike = [key for key, value in own.items() if key not in other or other[key].shape != value.shape]
    fresh = dict.fromkeys(map(layer_of, unlike))
    taken = {key: other[key] for key in own if layer_of(key) not in fresh}
    if not taken:
        raise InputError(
            f"train.start_from: {folder} has no layer with the name and shape of one in this net. "
            "Compare them with volnet describe."
        )
    network.load_state_dict(taken, strict=False)
    rest = f" These start afresh: {', '.join(fresh)}." if fresh else ""
    log.info("Took %d layers from %s.%s", len(set(map(layer_of, taken))), folder, rest)
