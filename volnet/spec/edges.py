"""The edge types. Each has its options, and a window per axis that gives its shape and field of view."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from volnet.fields import AXES, Axis, Count, Margin, Section, Size, Word, as_list, inferred, plain_word
from volnet.geometry import Triple, triple
from volnet.spec.functions import Initialiser
from volnet.spec.windows import Collapse, Spread, Window

ONE = (1, 1, 1)

Padding = Annotated[Literal["valid", "same"], Word]


class Edge(Section):
    type: str
    source: str = Field(alias="from")
    target: str = Field(alias="to")
    dilate_after: Size = ONE
    """Dilates every later convolution and max filter, until a `dense` node."""

    def windows(self, dilation: Triple) -> list[Window]:
        """What the edge does along z, y and x, at its effective `dilation`."""
        return [Window()] * 3

    def spacing(self, inherited: Triple) -> Triple:
        """The effective dilation, given that of the node that the edge reads."""
        return ONE


class Weighted(Edge):
    size: Size
    channels: Count = inferred(0)
    """Needed only where several convolutions feed a node that concatenates channels."""
    flip: bool = False
    """Reverses the kernel on each axis, which turns a correlation into a true convolution."""
    init: Initialiser = Initialiser(type="msra")
    share: str | None = None
    """The edge whose weights this one uses."""
    frozen: bool = False
    """Training leaves the weights as they are."""
    padding: Padding = "valid"


class Strided(Edge):
    """An edge whose stride is its size, unless it says otherwise."""

    size: Size
    stride: Size = inferred(ONE)
    """The size, by default."""

    @model_validator(mode="after")
    def _default_stride(self) -> Self:
        if "stride" not in self.model_fields_set:
            self.__dict__["stride"] = self.size
        return self


class Dilated(Edge):
    """An edge whose own dilation multiplies the one that it inherits."""

    dilation: Size = ONE

    def spacing(self, inherited: Triple) -> Triple:
        return triple(a * b for a, b in zip(inherited, self.dilation, strict=True))


def _sliding(size: Triple, dilation: Triple, stride: Triple, padding: str) -> list[Window]:
    make = Window.same if padding == "same" else Window
    return [make((k - 1) * d + 1, s) for k, d, s in zip(size, dilation, stride, strict=True)]


class Conv(Dilated, Weighted):
    """An all-to-all correlation. Its weights are `(out, in, z, y, x)`."""

    type: Literal["conv"] = "conv"
    stride: Size = ONE
    """Subsamples the output."""
    repeat: Size = ONE
    """The kernel is constant over blocks of this size."""

    @model_validator(mode="after")
    def _repeat_divides(self) -> Self:
        if any(k % r for k, r in zip(self.size, self.repeat, strict=True)):
            raise ValueError(f'"repeat" {list(self.repeat)} must divide "size" {list(self.size)}')
        return self

    def windows(self, dilation: Triple) -> list[Window]:
        return _sliding(self.size, dilation, self.stride, self.padding)


class ConvTranspose(Weighted, Strided):
    """A learnt upsampling. Its weights are `(in, out, z, y, x)`."""

    type: Literal["conv_transpose"] = "conv_transpose"

    @model_validator(mode="after")
    def _leaves_no_gaps(self) -> Self:
        if any(k < s for k, s in zip(self.size, self.stride, strict=True)):
            raise ValueError(f'"stride" {list(self.stride)} leaves gaps. Make "size" at least as large')
        return self

    def windows(self, dilation: Triple) -> list[Window]:
        make = Spread.same if self.padding == "same" else Spread
        return [make(k, s) for k, s in zip(self.size, self.stride, strict=True)]


class Upsample(Edge):
    """Enlarges each axis `size` times."""

    type: Literal["upsample"] = "upsample"
    size: Size
    mode: Annotated[Literal["nearest", "linear"], Word] = "nearest"

    def windows(self, dilation: Triple) -> list[Window]:
        # Interpolation carries a voxel's value as far as its neighbours' centres.
        return [Spread.same(s + (s // 2 * 2 if self.mode == "linear" else 0), s) for s in self.size]


class MaxFilter(Dilated):
    """A sliding maximum, which does not subsample."""

    type: Literal["max_filter"] = "max_filter"
    size: Size
    padding: Padding = "valid"

    def windows(self, dilation: Triple) -> list[Window]:
        return _sliding(self.size, dilation, ONE, self.padding)


class _Pool(Strided):
    def windows(self, dilation: Triple) -> list[Window]:
        return _sliding(self.size, ONE, self.stride, "valid")


class MaxPool(_Pool):
    """The maximum of each window, which is never dilated."""

    type: Literal["max_pool"] = "max_pool"


class AveragePool(_Pool):
    """The mean of each window, which is never dilated."""

    type: Literal["average_pool"] = "average_pool"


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


class Dropout(Edge):
    """Zeroes voxels at random in training, and scales up the rest. Otherwise it is the identity."""

    type: Literal["dropout"] = "dropout"
    rate: float = Field(default=0.5, ge=0, lt=1)
    """The share of voxels that is dropped."""


class Identity(Edge):
    type: Literal["identity"] = "identity"


class Softmax(Edge):
    """The softmax over channels."""

    type: Literal["softmax"] = "softmax"


class Reduce(Edge):
    """Collapses axes to size 1."""

    type: Literal["reduce"] = "reduce"
    op: Annotated[Literal["sum", "mean", "max", "min"], Word] = "mean"
    axes: Annotated[
        frozenset[Axis],
        Field(min_length=1),
        BeforeValidator(lambda axes: list(axes) if isinstance(axes, frozenset) else as_list(axes)),
        WithJsonSchema({"type": ["array", "integer", "string"], "items": {"enum": [*AXES, *range(-4, 4)]}}),
    ] = frozenset({0})

    def windows(self, dilation: Triple) -> list[Window]:
        return [Collapse() if axis in self.axes else Window() for axis in (1, 2, 3)]


def _plain_type(value: Any) -> Any:
    if isinstance(value, Mapping) and "type" in value:
        return {**value, "type": plain_word(value["type"])}
    return value


_Types = (
    Conv
    | ConvTranspose
    | Upsample
    | MaxFilter
    | MaxPool
    | AveragePool
    | Crop
    | Dropout
    | Identity
    | Softmax
    | Reduce
)
AnyEdge = Annotated[_Types, Field(discriminator="type"), BeforeValidator(_plain_type)]
EDGE_TYPES: dict[str, type[Edge]] = {kind.model_fields["type"].default: kind for kind in get_args(_Types)}
