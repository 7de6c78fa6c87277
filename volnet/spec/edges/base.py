"""What every edge type has: options, a window per axis for its geometry, and its computation in PyTorch.

Specs are read without PyTorch, so only `apply` may import it.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import Field

from volnet.fields import Count, Section, Size, Word, inferred
from volnet.geometry import Triple
from volnet.spec.functions import Initialiser
from volnet.spec.windows import Window

if TYPE_CHECKING:
    from torch import Tensor

ONE = (1, 1, 1)
EDGE_TYPES: dict[str, type["Edge"]] = {}
"""Each class that gives `type` a value of its own, by that value."""

Padding = Annotated[Literal["valid", "same"], Word]


class Context(NamedTuple):
    """What the net tells an edge. `kernel` is for one that has weights."""

    windows: list[Window]
    dilation: Triple
    training: bool = False
    kernel: Any = None

    def pad(self, x: "Tensor", value: float = 0.0) -> "Tensor":
        """Pad as the windows ask."""
        import torch.nn.functional as F

        widths = [width for window in reversed(self.windows) for width in (window.before, window.after)]
        return F.pad(x, widths, value=value) if any(widths) else x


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
    padding: Padding = "valid"


def trim(x: "Tensor", margins: list[tuple[int, int]]) -> "Tensor":
    """A view without some voxels at each end of z, y and x."""
    return x[..., *(slice(before, -after or None) for before, after in margins)]
