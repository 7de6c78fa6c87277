"""Put a run together: load and split its data, and note what the model must remember of them."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from volnet.geometry import Spacing
from volnet.machine import usable_memory
from volnet.network.build import find_device
from volnet.network.model import Model
from volnet.network.runtime import Runtime
from volnet.progress import Progress
from volnet.spec.load import Spec
from volnet.spec.normalization import Normalization
from volnet.training.checkpoint import Checkpointer
from volnet.training.data.images import settle_normalizations, summarise_images
from volnet.training.data.layout import check_memory, lay_out
from volnet.training.data.sampling import Sampler
from volnet.training.data.stacks import Stack, load_stacks
from volnet.training.data.voxel_index import VoxelIndex, split_data
from volnet.training.distributed.rank import Rank
from volnet.training.learner import Learner
from volnet.training.loop import Run
from volnet.training.objectives.objective import Objective
from volnet.training.record import Record
from volnet.training.reporting.reporter import Reporter
from volnet.training.schedule import step_limit
from volnet.training.validation import Validator

# The share of memory that volumes may fill. The rest of them is read from disk as patches need it.
_SHARE_FOR_VOLUMES = 0.25

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Material:
    """The loaded data of a run."""

    sampler: Sampler
    validation: Sequence[VoxelIndex]
    normalizations: dict[str, Normalization]
    voxel_size: Spacing | None


def check_machine(spec: Spec, seat: Rank, runtime: Runtime) -> None:
    """Refuse a run whose steps, those of all this machine's workers, do not fit into its memory."""
    if find_device(runtime.device).type == "cpu" and step_limit(spec.train) != 0:
        check_memory(spec, seat.local_size)


def load_data(
    spec: Spec,
    objectives: Mapping[str, Objective],
    stacks: Sequence[Stack],
    seat: Rank,
    progress: Progress,
    *,
    repair: bool = True,
) -> Material:
    layout = lay_out(spec, objectives)
    given = {node: spec.data.normalization(node) for node in spec.graph.inputs}
    normalizations = settle_normalizations(given, stacks[0].images, repair=repair)
    memory = int(_SHARE_FOR_VOLUMES * usable_memory()) // seat.local_size
    stacks = load_stacks(stacks, normalizations, memory, progress)
    training, validation = split_data(spec, stacks)
    sampler = Sampler(spec.train, layout, objectives, training)
    return Material(sampler, validation, normalizations, _voxel_size(stacks))


def assemble_run(
    kept: Model, spec: Spec, learner: Learner, data: Material, folder: Path, record: Record
) -> Run:
    """The first worker's run. `kept` has the best weights so far."""
    images = summarise_images([(each.stack.images, each.stack.scalings) for each in data.sampler.data])
    model = dataclasses.replace(
        kept, spec=spec, normalization=data.normalizations, voxel_size=data.voxel_size, images=images
    )
    validator = Validator(data.validation, learner.objectives, spec.train) if data.validation else None
    reporter = Reporter(folder, spec, learner, data.sampler, record)
    return Run(
        folder,
        record,
        learner,
        data.sampler,
        Checkpointer(folder, model, record, learner, validator, reporter),
    )


def _voxel_size(stacks: Sequence[Stack]) -> Spacing | None:
    sizes = [stack.voxel_size for stack in stacks if stack.voxel_size]
    if not sizes:
        log.info(
            "The image states no voxel size, so patches are not turned across sections. Give --voxel-size."
        )
        return None
    return sizes[0]
