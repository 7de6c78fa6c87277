"""The weights that a run starts from, where they are not random: another model's, layer by layer."""

import logging
from pathlib import Path

from volnet.errors import InputError
from volnet.network.model import read_extra, read_model, unpack_tensors
from volnet.network.module import Network, layer_of
from volnet.training.learner import Learner
from volnet.training.optimizers import VELOCITY, ZnnRule, restore_optimizer
from volnet.training.record import MOMENTA

log = logging.getLogger(__name__)


def take_layers(network: Network, folder: str) -> None:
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


def take_momenta(learner: Learner, folder: Path) -> None:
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
