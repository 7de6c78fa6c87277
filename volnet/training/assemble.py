"""Put a run together: load and split its data, and note what the model must remember of them."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from volnet.geometry import Spacing, format_shape
from volnet.machine import usable_memory
from volnet.network.model import Model
from volnet.progress import Progress
from volnet.spec.load import Spec
from volnet.spec.normalization import Normalization
from volnet.training.census import split_data
from volnet.training.layout import lay_out
from volnet.training.learner import Learner
from volnet.training.loop import Run
from volnet.training.record import Record
from volnet.training.sampling import Sampler
from volnet.training.stacks import Stack, load_stacks
from volnet.training.validation import Validator

# The share of memory that volumes may fill. The rest of them is read from disk as patches need it.
_SHARE_FOR_VOLUMES = 0.25

log = logging.getLogger(__name__)


def assemble_run(
    kept: Model,
    spec: Spec,
    learner: Learner,
    stacks: Sequence[Stack],
    folder: Path,
    record: Record,
    progress: Progress,
) -> Run:
    """`kept` has the best weights so far."""
    objectives = learner.objectives
    layout = lay_out(spec, objectives)
    normalizations = {node: _normalization(spec, node, stacks[0]) for node in spec.graph.inputs}
    stacks = load_stacks(stacks, normalizations, int(_SHARE_FOR_VOLUMES * usable_memory()), progress)
    training, validation = split_data(spec, stacks)
    model = dataclasses.replace(kept, spec=spec, normalization=normalizations, voxel_size=_voxel_size(stacks))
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
