"""A spec's volumes: opened, which is enough to tell what they are, and then loaded and split for training."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from volnet.geometry import Spacing
from volnet.machine import usable_memory
from volnet.network.build import find_device
from volnet.network.runtime import Runtime
from volnet.progress import Progress
from volnet.spec.load import Spec
from volnet.spec.normalization import Normalization
from volnet.training.data.images import resolve_normalizations
from volnet.training.data.layout import check_memory, lay_out, patch_size
from volnet.training.data.sampling import Sampler
from volnet.training.data.stacks import Stack, load_stacks, open_stacks
from volnet.training.data.voxel_index import VoxelIndex, split_data
from volnet.training.objectives.objective import Objective, plan_objectives
from volnet.training.schedule import step_limit
from volnet.volumes import Volume

# The share of memory that volumes may fill. The rest of them is read from disk as patches need it.
_SHARE_FOR_VOLUMES = 0.25
_NO_VOXEL_SIZE = (
    "The image states no voxel size, so patches are not turned across sections. Give --voxel-size."
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedData:
    sampler: Sampler
    validation: Sequence[VoxelIndex]
    normalizations: dict[str, Normalization]
    voxel_size: Spacing | None


@dataclass(frozen=True)
class Dataset:
    spec: Spec
    objectives: dict[str, Objective]
    stacks: Sequence[Stack]

    @property
    def volumes(self) -> list[Volume]:
        return [each for stack in self.stacks for each in (*stack.images.values(), *stack.codes.values())]

    def check_machine(self, runtime: Runtime, workers: int) -> None:
        """Refuse a run whose steps, those of all this machine's `workers`, do not fit into its memory."""
        if find_device(runtime.device).type == "cpu" and step_limit(self.spec.train) != 0:
            check_memory(self.spec, workers)

    def load(self, progress: Progress, *, workers: int = 1, repair: bool = True) -> LoadedData:
        """`workers` share this machine's memory."""
        spec = self.spec
        layout = lay_out(spec, self.objectives)
        given = {node: spec.data.normalization(node) for node in spec.graph.inputs}
        normalizations = resolve_normalizations(given, self.stacks[0].images, repair=repair)
        memory = int(_SHARE_FOR_VOLUMES * usable_memory()) // workers
        stacks = load_stacks(self.stacks, normalizations, memory, progress)
        training, validation = split_data(spec, stacks)
        voxel_size = next((stack.voxel_size for stack in stacks if stack.voxel_size), None)
        if voxel_size is None:
            log.info(_NO_VOXEL_SIZE)
        sampler = Sampler(spec.train, layout, self.objectives, training)
        return LoadedData(sampler, validation, normalizations, voxel_size)


@contextlib.contextmanager
def open_dataset(spec: Spec) -> Iterator[Dataset]:
    """The dataset's own spec states the patch size."""
    spec = dataclasses.replace(spec, train=spec.train.model_copy(update={"patch": patch_size(spec)}))
    objectives = plan_objectives(spec)
    with contextlib.ExitStack() as closer:
        yield Dataset(spec, objectives, open_stacks(spec, objectives, closer))


def volume_names(spec: Spec) -> list[str]:
    names: list[str] = []
    spec.data.renamed(lambda name: names.append(name) or name)  # type: ignore[func-returns-value]
    return names
