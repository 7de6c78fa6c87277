"""The state that a run starts in: as it was saved, another model's, or random."""

import dataclasses
import logging
from pathlib import Path

from torch import Tensor

from volnet.errors import InputError
from volnet.network.model import Model, read_extra, read_model, unpack_tensors
from volnet.network.module import Network, layer_of
from volnet.network.znn import MOMENTA
from volnet.spec.load import Spec
from volnet.training.optimizers import VELOCITY
from volnet.training.overrides import Origin
from volnet.training.record import STATE, Record

Start = tuple[Model, dict[str, Tensor]]
"""The model so far, and a checkpoint as `distributed.state` lays it out."""

log = logging.getLogger(__name__)


def saved_start(folder: Path, record: Record, workers: int) -> Start:
    model = read_model(folder)
    if (state := read_extra(folder, STATE)) is None:
        raise InputError(
            f"{folder} has lost its {STATE}, so it cannot resume. To go on from its weights: "
            f"volnet train {folder} --out NEW"
        )
    log.info("Resuming after step %d.", record.step)
    if workers != record.workers:
        log.info(
            "The workers go from %d to %d, and with them the patches of a step.", record.workers, workers
        )
    return model, unpack_tensors(state, folder / STATE)


def fresh_start(spec: Spec, origin: Origin) -> Start:
    """An imported ZNN checkpoint also brings its momenta."""
    model = dataclasses.replace(untrained_model(spec, origin), engines={})
    state = {f"weights/{key}": value for key, value in model.weights.items()}
    state |= {f"average/{key}": value.clone() for key, value in model.weights.items()}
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
