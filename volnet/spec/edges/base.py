"""What every edge type has: options, a window per axis for its geometry, and its computation in PyTorch.

Specs are read without PyTorch, so only `apply` may import it.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import Field, PlainValidator, TypeAdapter, ValidationError

from volnet.errors import did_you_mean
from volnet.fields import LARGEST, Count, Margin, Section, Size, Word, inferred, plain_word
from volnet.geometry import Triple
from volnet.spec.functions import Initialiser
from volnet.spec.windows import Window

if TYPE_CHECKING:
    from torch import Tensor

ONE = (1, 1, 1)
EDGE_TYPES: dict[str, type["Edge"]] = {}
"""Each class that gives `type` a value of its own, by that value."""

Padding = Annotated[Literal["valid", "same"], Word]
_Ends = Annotated[int, Field(ge=-LARGEST, le=LARGEST)]
_PADDINGS: TypeAdapter[Any] = TypeAdapter(tuple[Margin, tuple[_Ends, _Ends, _Ends]] | Margin)


def _any_padding(value: Any) -> Any:
    if (word := plain_word(value)) in ("valid", "same"):
        return word
    try:
        return _PADDINGS.validate_python(value)
    except ValidationError:
        hint = did_you_mean(str(word), ["valid", "same"])
        raise ValueError(f"{hint} Or give voxels as z,y,x, or as [[z,y,x], [z,y,x]] for each end") from None


AnyPadding = Annotated[Any, PlainValidator(_any_padding)]
"""A `Padding`, or the voxels at both ends, or those before and those after."""


class Context(NamedTuple):
    """What the net tells an edge. `kernel` is for one that has weights."""

    windows: list[Window]
    dilation: Triple
    training: bool = False
    kernel: Any = None

    @property
    def widths(self) -> list[int]:
        """The windows' padding, as PyTorch's `pad` takes it."""
        return [width for window in reversed(self.windows) for width in (window.before, window.after)]

    def pad(self, x: "Tensor", value: float = 0.0) -> "Tensor":
        """Pad as the windows ask."""
        import torch.nn.functional as F

        return F.pad(x, self.widths, value=value) if any(self.widths) else x


class Edge(Section):
    type: str
    source: str = Field(alias="from")
    target: str = Field(alias="to")
    dilate_after: Size = ONE
    """Dilates every later convolution and max filter, until a `dense` node."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if not cls.model_fields["type"].is_required():
            EDGE_TYPES.setdefault(cls.model_fields["type"].default, cls)

    def apply(self, x: "Tensor", context: Context) -> "Tensor":
        """The result for an `(n, c, z, y, x)` tensor, which is left as it is. It may be `x`, or a view of it.

        Every engine and the export use this, unless they have a faster way for exactly this class.
        """
        raise NotImplementedError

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
    padding: AnyPadding = "valid"
    groups: Count = 1
    """Splits the channels into so many groups, each of which is convolved alone."""

    def weight_shape(self, inputs: int, outputs: int) -> tuple[int, ...]:
        """As PyTorch lays the weights out, for these counts of channels."""
        return outputs, inputs // self.groups, *self.size


def trim(x: "Tensor", margins: list[tuple[int, int]]) -> "Tensor":
    """A view without some voxels at each end of z, y and x."""
    for axis, (before, after) in enumerate(margins, -3):
        if (
            before or after
        ):  # the exporter of some PyTorch versions loses the size of a slice, but not of this
            x = x.narrow(axis, before, x.shape[axis] - before - after)
    return x
