"""A spec's volumes: opened, which is enough to tell what they are, and then loaded and split for training."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from volnet.errors import InputError
from volnet.geometry import Spacing, format_shape
from volnet.machine import format_bytes, usable_memory
from volnet.network.build import find_device
from volnet.network.runtime import Runtime
from volnet.progress import Progress
from volnet.spec.costs import training_memory
from volnet.spec.load import Spec
from volnet.spec.normalization import Normalization
from volnet.training.data.loading import load_stacks, resolve_normalizations
from volnet.training.data.model_labels import MODEL_LABELS, with_model_labels
from volnet.training.data.sampling import Sampler, patch_size
from volnet.training.data.stacks import Stack, open_stacks
from volnet.training.data.voxel_index import VoxelIndex, split_data
from volnet.training.objectives.objective import Objective, plan_objectives
from volnet.training.schedule import step_limit
from volnet.training.sparse.teacher import linked_outputs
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
    stacks: Sequence[Stack]
    """All of the spec's, before anything was held out."""


@dataclass(frozen=True)
class Dataset:
    spec: Spec
    objectives: dict[str, Objective]
    stacks: Sequence[Stack]
    model_labels: bytes | None = None
    """Those that are learnt in place of sparse labels."""
    _loaded: list[LoadedData] = dataclasses.field(default_factory=list, init=False)

    @property
    def files(self) -> dict[str, bytes]:
        """What is saved with each checkpoint."""
        return {MODEL_LABELS: self.model_labels} if self.model_labels else {}

    @property
    def volumes(self) -> list[Volume]:
        return [each for stack in self.stacks for each in (*stack.images.values(), *stack.codes.values())]

    def check_machine(self, runtime: Runtime, workers: int) -> None:
        """Refuse a run whose steps, those of all this machine's `workers`, do not fit into its memory."""
        spec, graph = self.spec, self.spec.graph
        if find_device(runtime.device).type != "cpu" or step_limit(spec.train) == 0:
            return
        batch, size = spec.train.batch * workers, patch_size(spec)
        needed = training_memory(graph, graph.shapes(graph.patches.input_sizes(size)), batch)
        if needed > usable_memory():
            raise InputError(
                f"{spec.where('train', 'patch')}: A step on {batch} patches of {format_shape(size)} needs "
                f"about {format_bytes(needed)}, and this machine has {format_bytes(usable_memory())}. Use a "
                f"smaller patch or batch{', or fewer workers' * (workers > 1)}."
            )

    def load(self, progress: Progress, *, workers: int = 1, repair: bool = True) -> LoadedData:
        """`workers` share this machine's memory. It is loaded once."""
        if not self._loaded:
            self._loaded.append(self._load(progress, workers, repair))
        return self._loaded[0]

    def _load(self, progress: Progress, workers: int, repair: bool) -> LoadedData:
        spec, stacks = self.spec, self.stacks
        if self.model_labels:
            stacks = with_model_labels(stacks, self.model_labels, linked_outputs(spec))
        given = {node: spec.data.normalization(node) for node in spec.graph.inputs}
        normalizations = resolve_normalizations(given, self.stacks[0].images, repair=repair)
        memory = int(_SHARE_FOR_VOLUMES * usable_memory()) // workers
        stacks = load_stacks(stacks, normalizations, memory, progress)
        training, validation = split_data(spec, stacks)
        voxel_size = next((stack.voxel_size for stack in stacks if stack.voxel_size), None)
        if voxel_size is None:
            log.info(_NO_VOXEL_SIZE)
        sampler = Sampler(spec, self.objectives, training)
        return LoadedData(sampler, validation, normalizations, voxel_size, stacks)


@contextlib.contextmanager
def open_dataset(spec: Spec) -> Iterator[Dataset]:
    """The dataset's own spec states the patch size."""
    spec = dataclasses.replace(spec, train=spec.train.model_copy(update={"patch": patch_size(spec)}))
    objectives = plan_objectives(spec)
    for node in spec.graph.inputs:
        if set(spec.graph.patches.scale(node)) != {1}:
            raise InputError(
                f'{spec.where("network")}: Input "{node}" has another voxel size than '
                f'"{spec.graph.inputs[0]}", and training takes inputs of one size. Give it the same grid, '
                "and pool it in the net."
            )
    with contextlib.ExitStack() as closer:
        yield Dataset(spec, objectives, open_stacks(spec, objectives, closer))


def volume_names(spec: Spec) -> list[str]:
    names: list[str] = []
    spec.data.renamed(lambda name: names.append(name) or name)  # type: ignore[func-returns-value]
    return names
