"""What every target says about itself. The defaults are those of a one-channel map of 0s and 1s."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import Field, model_serializer, model_validator

from volnet.affinities.layouts import DEFAULT_OFFSETS, Offsets
from volnet.affinities.symmetry import Symmetry
from volnet.fields import Amount, Balance, Ids, Loss, Margin, Section, Split
from volnet.geometry import Triple, triple

_FARTHEST = 128
Reach = Annotated[int, Field(ge=-_FARTHEST, le=_FARTHEST)]
Offset = Annotated[tuple[Reach, Reach, Reach], Split]
Shifted = tuple[int, Triple]
"""A channel of a flipped or transposed prediction, and how far from a voxel its value lies."""


class Reading(NamedTuple):
    """Which of an output's channels part objects, and the options with which `segment` reads them."""

    channels: slice | int
    layout: str = "volnet"
    offsets: Offsets | None = None


class Target(Section):
    """What one output learns. Its fields are its keys in a spec.

    A method's `channels` is the count that the output has, which the target `accepts`.
    """

    type: str
    grow: Margin = (0, 0, 0)
    """Voxels taken off each side of every object, which widens the boundaries."""
    classes: Ids = ()
    """The label of each channel, for `type: classes`."""
    weight: Amount = 1.0
    loss: Loss | None = None
    """Instead of `train.loss`."""
    balance: Balance | None = None
    """Instead of `train.balance`."""

    auxiliary: ClassVar[bool] = False  # whether it is there to help the other outputs learn
    binary: ClassVar[bool] = True  # whether its values are 0 or 1, and so can be balanced
    exclusive: ClassVar[bool] = False  # whether one channel is 1 at each voxel, as a softmax needs
    needs_ids: ClassVar[bool] = False  # whether objects that do not touch need different ids
    takes_classes: ClassVar[bool] = False  # whether the labels are classes, and not objects
    drawn: ClassVar[slice] = slice(0, 1)  # the channels in a picture: three as RGB, or else their mean

    @model_validator(mode="after")
    def _check(self) -> Self:
        if max(self.grow) > _FARTHEST:
            raise ValueError(f"grow counts voxels, and can be {_FARTHEST} at most")
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("classes lists a label twice. Give one label for each channel")
        if self.takes_classes != bool(self.classes):
            raise ValueError('"type: classes" goes with a label for each channel, as in "classes: [0, 1, 2]"')
        return self

    @model_serializer(mode="wrap")
    def _serialize(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """No dump may leave out the type, though it is a default. Stored digests need the offsets next."""
        values = dump(self)
        return {"type": self.type} | {key: values[key] for key in values.keys() & {"offsets"}} | values

    @property
    def channels(self) -> int:
        """The channels of an output that states no count of its own."""
        return 1

    def accepts(self, channels: int) -> bool:
        return channels == self.channels

    @property
    def context(self) -> Triple:
        """How far the labels that decide a voxel's value can lie from it."""
        return 0, 0, 0

    @property
    def per_section(self) -> bool:
        """Whether it parts objects within each section alone."""
        return False

    def within_sections(self) -> dict[str, Any]:
        """The keys that `--per-section` changes, so that no section is compared with another."""
        return {}

    def derive(self, codes: np.ndarray, channels: int) -> tuple[np.ndarray, np.ndarray]:
        """From `(z, y, x)` coded labels, the `(c, z, y, x)` values to learn, and where they are known."""
        raise NotImplementedError

    def default_loss(self, squashing: str | None) -> str:
        """The loss of an output that ends in a "sigmoid", a "softmax" or neither."""
        return {"sigmoid": "bce", "softmax": "softmax", None: "square"}[squashing]

    def moved(self, symmetry: Symmetry, channels: int) -> list[Shifted] | None:
        """Where each channel is found in the prediction for a moved volume. None if one is not there."""
        return [(channel, (0, 0, 0)) for channel in range(channels)]

    def no_object(self, channels: int) -> list[float]:
        """Each channel's value where nothing is predicted."""
        return [0.0] * channels

    def stamp(self, channels: int) -> dict[str, Any]:
        """What a prediction says about itself, so that `segment` can read it."""
        return {}

    @classmethod
    def from_stamp(cls, stamp: Mapping[str, Any], name: str) -> Self | None:
        """The target that the stamp of the output `name` describes, if it is of this type."""
        return None

    def reading(self, channels: int) -> Reading | None:
        """How a prediction becomes labels. None if it parts no objects."""
        return None

    def legend(self, channels: int) -> str:
        """A sentence on what the colours of its picture mean."""
        return f"White is {self.type}."


class NeighbourTarget(Target):
    """A target that compares each voxel's label with those at some offsets."""

    offsets: tuple[Offset, ...] = Field(default=DEFAULT_OFFSETS, min_length=1)
    """The edges of the affinities; for a boundary or interior map, the neighbours that count."""

    @model_validator(mode="after")
    def _check_offsets(self) -> Self:
        if (0, 0, 0) in self.offsets or len(set(self.offsets)) < len(self.offsets):
            raise ValueError("offsets must differ from each other and from [0, 0, 0]")
        return self

    @property
    def context(self) -> Triple:
        return triple(np.abs(self.offsets).max(axis=0))

    @property
    def per_section(self) -> bool:
        return not self.context[0]

    def within_sections(self) -> dict[str, Any]:
        return {} if self.per_section else {"offsets": [list(each) for each in self.offsets if not each[0]]}


Kind = TypeVar("Kind", bound=Target)
TARGET_TYPES: dict[str, type[Target]] = {}


def register(kind: type[Kind]) -> type[Kind]:
    """Let specs name a target by the default of its field `type`."""
    TARGET_TYPES[kind.model_fields["type"].default] = kind
    return kind
