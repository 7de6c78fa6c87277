"""Put a run together: its data loaded and split, and its net new or as it was last saved."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Spacing, format_shape
from volnet.machine import usable_memory
from volnet.network.build import build_network
from volnet.network.model import Model, read_extra, read_model, unpack_tensors
from volnet.network.runtime import Runtime
from volnet.progress import Progress
from volnet.spec.load import Spec
from volnet.spec.normalization import Normalization
from volnet.training.census import split_data
from volnet.training.layout import lay_out
from volnet.training.learner import Learner
from volnet.training.loop import Run
from volnet.training.objectives import Objective
from volnet.training.record import STATE, Record
from volnet.training.sampling import Sampler
from volnet.training.stacks import Stack, load_stacks
from volnet.training.start import take_layers, take_momenta
from volnet.training.validation import Validator

# The share of memory that volumes may fill. The rest of them is read from disk as patches need it.
_SHARE_FOR_VOLUMES = 0.25

log = logging.getLogger(__name__)


def assemble_run(
    spec: Spec,
    objectives: Mapping[str, Objective],
    stacks: Sequence[Stack],
    folder: Path,
    record: Record,
    resume: bool,
    origin: tuple[Path, Model] | None,
    runtime: Runtime,
    progress: Progress,
) -> Run:
    """Resume what `folder` holds, or else begin with the model `origin`, or else with random weights."""
    layout = lay_out(spec, objectives)
    normalizations = {node: _normalization(spec, node, stacks[0]) for node in spec.graph.inputs}
    stacks = load_stacks(stacks, normalizations, int(_SHARE_FOR_VOLUMES * usable_memory()), progress)
    training, validation = split_data(spec, stacks)

    network = build_network(spec.graph, runtime, seed=spec.train.seed)
    saved = read_model(folder) if resume else None
    if saved:
        if (state := read_extra(folder, STATE)) is None:
            raise InputError(
                f"{folder} has lost its {STATE}, so it cannot resume. To go on from its weights: "
                f"volnet train {folder} --out NEW"
            )
        network.choices.update(saved.engines)
        learner = Learner(network, objectives, spec.train)
        learner.restore(unpack_tensors(state, folder / STATE))
        log.info("Resuming after step %d.", record.step)
    elif origin:
        network.load_state_dict(origin[1].weights)
        take_momenta(learner := Learner(network, objectives, spec.train), origin[0])
    else:
        if spec.train.start_from:
            take_layers(network, spec.train.start_from)
        learner = Learner(network, objectives, spec.train)

    weights, outputs = (saved.weights, saved.outputs) if saved else ({}, {})
    model = Model(spec, weights, normalizations, _voxel_size(stacks), outputs)
    validator = Validator(validation, objectives, spec.train) if validation else None
    return Run(folder, model, record, learner, Sampler(spec.train, layout, objectives, training), validator)


def _normalization(spec: Spec, node: str, first: Stack) -> Normalization:
    """With the first image's type, which is the unit of any fixed grey values."""
    given = spec.data.normalization(node)
    return given.model_copy(update={"dtype": given.dtype or first.images[node].info.dtype.name})


def _voxel_size(stacks: Sequence[Stack]) -> Spacing | None:
    sizes = [stack.voxel_size for stack in stacks if stack.voxel_size]
    if not sizes:
        log.info(
            "The image states no voxel size, so patches are not turned across sections. Give --voxel-size."
        )
        return None
    for size in sizes:
        if not np.allclose(size, sizes[0], rtol=0.2):
            log.warning(
                "The volumes have voxels of %s and of %s nm. They are not resampled, and the model records "
                "the first.",
                format_shape(sizes[0]),
                format_shape(size),
            )
            break
    return sizes[0]
