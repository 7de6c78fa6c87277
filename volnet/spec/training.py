"""The sections of a spec that say how its net is trained: `data` and `train`."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from volnet.fields import Amount, Balance, Ids, Loss, Section, Size, Word, plain_word, written_if_set
from volnet.geometry import parse_voxel_size
from volnet.spec.normalization import Normalization

Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
VoxelSize = Annotated[tuple[Positive, Positive, Positive], BeforeValidator(parse_voxel_size)]
Factor = Annotated[float, Field(ge=1, le=8)]
Steps = Annotated[int, Field(ge=0)]


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _word_for(key: str) -> Callable[[Any], Any]:
    """Let one word stand for a section that sets only `key`, as in `optimizer: sgd`."""
    return lambda value: {key: value} if isinstance(value, str) else value


Unhyphenated = BeforeValidator(lambda value: "allreduce" if plain_word(value) == "all_reduce" else value)
Names = str | dict[str, str]
"""A volume's name, or one for each node."""


class Source(Section):
    """An image with its labels."""

    raw: Names
    labels: Names
    mask: Names | None = None
    region: str | None = None
    weight: Positive | None = None
    """How often it is drawn. By default, in proportion to its labelled voxels."""
    zero: Annotated[Literal["background", "unlabelled", "other"], Word] | None = None
    """What label 0 means. It must be given where most voxels are 0."""
    ignore_ids: Ids = ()
    """Labels that mark where nothing is known."""
    foreground: Ids = written_if_set(())
    """For a mask or a class map, the values whose connected pieces are the objects."""
    trust_labels: bool = written_if_set(False)
    """Take the labels as they are, and refuse none."""
    sparse: bool = written_if_set(False)
    """Only some sections are painted, with ids that hold within each."""
    voxel_size: VoxelSize | None = None
    axes: str | None = None
    input_dtype: str | None = None

    def renamed(self, rename: Callable[[str], str]) -> Self:
        """A copy with `rename` applied to every volume's name."""
        named = {"raw": self.raw, "labels": self.labels, "mask": self.mask}
        return self.model_copy(
            update={
                key: rename(names) if isinstance(names, str) else {n: rename(v) for n, v in names.items()}
                for key, names in named.items()
                if names is not None
            }
        )


Sources = Annotated[tuple[Source, ...], BeforeValidator(_listed)]


class Data(Section):
    train: Sources = ()
    validation: Sources = ()
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.15
    """The share of each training volume that is kept for validation, where `validation` is empty."""
    normalize: Normalization = Normalization()
    normalize_inputs: dict[str, Normalization] = Field(default_factory=dict)
    """Exceptions to `normalize`, by input node."""
    mixed_voxel_sizes: bool = written_if_set(False)
    """Train on volumes whose voxel sizes differ, as they are."""

    def normalization(self, node: str) -> Normalization:
        return self.normalize_inputs.get(node, self.normalize)

    def renamed(self, rename: Callable[[str], str]) -> Self:
        """A copy with `rename` applied to every volume's name."""
        train = tuple(source.renamed(rename) for source in self.train)
        validation = tuple(source.renamed(rename) for source in self.validation)
        return self.model_copy(update={"train": train, "validation": validation})


class LayerRates(Section):
    """What one edge's weights, or one node's bias and norm, use instead of the optimiser's values."""

    rate: Amount | None = None
    momentum: Annotated[float, Field(ge=0, lt=1)] | None = None
    weight_decay: Amount | None = None


class Optimizer(LayerRates):
    """Values left out take the type's defaults. For AdamW, `momentum` is the first beta."""

    type: Annotated[Literal["adamw", "muon", "sgd", "znn"], Word] = "adamw"
    layers: dict[str, LayerRates] = Field(default_factory=dict)


class Schedule(Section):
    """How the learning rate changes. `linear` and `cosine` reach 0 as the steps or minutes run out."""

    decay: Annotated[Literal["linear", "cosine", "exponential", "none"], Word] = "linear"
    warmup: Steps = 30
    """Steps over which the rate rises."""
    factor: Annotated[float, Field(gt=0, le=1)] = 0.997
    every: Annotated[int, Field(ge=1)] = 100
    """`exponential` multiplies the rate by `factor` after every so many steps."""


class Zalis(Section):
    """The options of the `zalis` loss."""

    start: Steps = 0
    """Steps before it counts."""
    constrained: bool = True
    norm: Annotated[Literal["mean", "none", "frac", "num", "pair"], Word] = "mean"
    """`mean` makes the weights sum to 1. The others are ZNN's."""
    loss: Annotated[Literal["bce", "square", "square_square"], Word] = "bce"
    """The loss per edge that the pair counts weigh."""


class Exchange(Section):
    """How several workers learn one net. With one worker it changes nothing."""

    type: Annotated[Literal["allreduce", "average", "compress"], Word, Unhyphenated] = "allreduce"
    """The exact mean of the gradients; the mean of the weights now and then; or steps in two bits."""
    every: Annotated[int, Field(ge=1)] = 8
    """For `average`, the steps between two means."""


class Augment(Section):
    """Random changes to each patch. `augment: false` turns them all off."""

    flip: bool = True
    transpose: bool = True
    rotate: Share = 0.0
    """The chance of a turn about z, by any angle."""
    elastic: Share = 0.0
    """The chance of a smooth warp."""
    mirror: Share = written_if_set(0.0)
    """The chance that a patch is mirrored at a plane within it, as the image is at a volume's faces."""
    zoom: Factor = written_if_set(1.0)
    """The largest factor by which a turned patch is also enlarged or shrunk."""
    gain: Factor = written_if_set(1.0)
    """The largest factor by which the signal above a dark ground changes, smoothly across a patch."""
    intensity: Share = 0.1
    """The largest change of contrast and brightness, in standard deviations of the image."""
    noise: Amount = 0.0
    """The largest Gaussian noise, in standard deviations of the image."""
    misalign: Share = 0.0
    """The chance that one section, or all from one on, is shifted sideways."""
    missing: Share = 0.0
    """The chance that a section is blank."""
    blur: Share = 0.0
    """The chance that a section is out of focus."""


def _switch(value: Any) -> Any:
    if isinstance(value, bool):
        return {} if value else {"flip": False, "transpose": False, "intensity": 0}
    return value


class Train(Section):
    steps: Steps | None = None
    minutes: Amount | None = None
    """Training ends when either runs out. With neither, it takes 2000 steps."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    patch: Size | None = None
    """The size of the output. By default about 40 voxels a side, or 200 for a 2D net."""
    batch: Annotated[int, Field(ge=1, le=4096)] = 1
    """The patches of one step, on each worker."""
    on_objects: Share = written_if_set(0.0)
    """The share of patches that are placed on an object. The others lie anywhere in the labels."""
    loss: Loss | None = None
    """Losses and their weights. By default cross-entropy after a sigmoid or softmax, and else `square`."""
    balance: Balance = "patch"
    margin: Annotated[float, Field(ge=0, lt=0.5)] = 0.2
    """The error that `square_square` forgives."""
    zalis: Zalis = Zalis()
    optimizer: Annotated[Optimizer, BeforeValidator(_word_for("type"))] = Optimizer()
    schedule: Annotated[Schedule, BeforeValidator(_word_for("decay"))] = Schedule()
    clip: Amount = 1.0
    """The largest norm of the gradient; 0 for no limit."""
    average: Annotated[float, Field(ge=0, lt=1)] = 0.99
    """The decay of the running average of the weights, which is what the model keeps; 0 for none."""
    augment: Annotated[Augment, BeforeValidator(_switch)] = Augment()
    exchange: Annotated[Exchange, BeforeValidator(_word_for("type"))] = Exchange()
    validate_every: Annotated[int, Field(ge=1)] | None = None
    """Steps between validations. By default, after each quarter of the run and every 2000 steps."""
    start_from: str | None = None
    """A model whose layers replace those of the same name before the first step."""
