"""The state that a run starts in: as it was saved, another model's, or random."""

import dataclasses
import logging
from pathlib import Path

from volnet.errors import InputError
from volnet.network.model import Model, read_extra, read_model, unpack_tensors
from volnet.network.module import Network, layer_of
from volnet.network.znn import MOMENTA
from volnet.spec.load import Spec
from volnet.training.distributed.state import give_states, split_state
from volnet.training.learner import Learner
from volnet.training.objectives.objective import output_attrs
from volnet.training.optimizers import VELOCITY, ZnnRule, restore_optimizer
from volnet.training.record import STATE, Record
from volnet.training.request import Origin

log = logging.getLogger(__name__)


def resume(learner: Learner, folder: Path, record: Record) -> Model:
    """Put every worker into the state that was saved, and return the model that was kept."""
    model = read_model(folder)
    if (state := read_extra(folder, STATE)) is None:
        raise InputError(
            f"{folder} has lost its {STATE}, so it cannot resume. To go on from its weights: "
            f"volnet train {folder} --out NEW"
        )
    learner.network.choices.update(model.engines)
    log.info("Resuming after step %d.", record.step)
    own, *others = split_state(unpack_tensors(state, folder / STATE), record.workers, learner.team.size)
    learner.restore(own)
    give_states(learner, others)
    return model


def begin(learner: Learner, spec: Spec, origin: Origin | None) -> Model:
    """Give every worker the first weights, and return them as a model."""
    model = untrained_model(spec, origin)
    learner.restore(
        {f"{part}/{key}": value for part in ("weights", "average") for key, value in model.weights.items()}
    )
    if origin:
        _take_momenta(learner, origin.folder)
    give_states(learner, [learner.state()] * (learner.team.size - 1))
    return model


def untrained_model(spec: Spec, origin: Origin | None) -> Model:
    """The model before the first step, which needs no data."""
    if origin:
        return dataclasses.replace(origin.model, spec=spec)
    network = Network(spec.graph, spec.train.seed)
    if spec.train.start_from:
        _take_layers(network, spec.train.start_from)
    outputs = {
        node: output_attrs(spec.target.of(node), channels)
        for node in spec.graph.outputs
        if spec.target.of(node).accepts(channels := spec.graph.nodes[node].channels)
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


def _take_momenta(learner: Learner, folder: Path) -> None:
    """Carry on with the momenta of an imported ZNN checkpoint, if the model has them."""
    if (content := read_extra(folder, MOMENTA)) is None:
        return
    if not isinstance(learner.optimizer, ZnnRule):
        log.info('The momenta in %s are left unused. They need "optimizer: znn".', folder)
        return
    learning = {key for key, weight in learner.network.named_parameters() if weight.requires_grad}
    momenta = unpack_tensors(content, folder / MOMENTA)
    state = {f"{VELOCITY}/{key}": value for key, value in momenta.items() if key in learning}
    restore_optimizer(learner.optimizer, learner.network, state)
