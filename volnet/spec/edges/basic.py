"""The edges without weights that slide no window."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, model_validator

from volnet.fields import Axis, Margin, Split, Word
from volnet.geometry import Triple
from volnet.spec.edges.base import Context, Edge, trim
from volnet.spec.windows import Collapse, Window

if TYPE_CHECKING:
    from torch import Tensor


class Crop(Edge):
    """Removes voxels from both ends of each axis. In a checked graph, `offset` and `end` are filled in."""

    type: Literal["crop"] = "crop"
    offset: Margin | None = None
    """Voxels to remove. By default, as many as make it fit the other edges into its node."""
    end: Margin | None = None
    """Voxels to remove from the far ends, where that differs from `offset`."""

    @model_validator(mode="after")
    def _default_end(self) -> Self:
        if self.end and not self.offset:
            raise ValueError('"end" needs an "offset" beside it')
        self.__dict__["end"] = self.end or self.offset
        return self

    def windows(self, dilation: Triple) -> list[Window]:
        offset = self.offset or (0, 0, 0)
        return [Window(1, 1, -a, -b) for a, b in zip(offset, self.end or offset, strict=True)]

    def apply(self, x: "Tensor", context: Context) -> "Tensor":
        return trim(x, [(-window.before, -window.after) for window in context.windows])


class Dropout(Edge):
    """Zeroes voxels at random in training, and scales up the rest. Otherwise it is the identity."""

    type: Literal["dropout"] = "dropout"
    rate: float = Field(default=0.5, ge=0, lt=1)
    """The share of voxels that is dropped."""

    def apply(self, x: "Tensor", context: Context) -> "Tensor":
        import torch.nn.functional as F

        return F.dropout(x, self.rate, context.training)


class Identity(Edge):
    type: Literal["identity"] = "identity"

    def apply(self, x: "Tensor", context: Context) -> "Tensor":
        return x


class Softmax(Edge):
    """The softmax over channels."""

    type: Literal["softmax"] = "softmax"

    def apply(self, x: "Tensor", context: Context) -> "Tensor":
        return x.softmax(1)


class Reduce(Edge):
    """Collapses axes to size 1."""

    type: Literal["reduce"] = "reduce"
    op: Annotated[Literal["sum", "mean", "max", "min"], Word] = "mean"
    axes: Annotated[frozenset[Axis], Field(min_length=1), Split] = frozenset({0})

    def windows(self, dilation: Triple) -> list[Window]:
        return [Collapse() if axis in self.axes else Window() for axis in (1, 2, 3)]

    def apply(self, x: "Tensor", context: Context) -> "Tensor":
        reduce = getattr(x, {"max": "amax", "min": "amin"}.get(self.op, self.op))
        return reduce([axis + 1 for axis in sorted(self.axes)], keepdim=True)
