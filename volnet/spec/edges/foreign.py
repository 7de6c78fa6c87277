"""The edges that other programs' nets need: padding, resizing to any size, and PReLU."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, model_validator

from volnet.fields import Margin, Size, Split, Word
from volnet.geometry import Triple
from volnet.spec.edges.base import ONE, Context, Edge
from volnet.spec.edges.sliding import Conv
from volnet.spec.functions import Initialiser
from volnet.spec.windows import Spread, Window

if TYPE_CHECKING:
    from torch import Tensor

Extra = Annotated[int, Field(ge=-4096, le=4096)]


class Pad(Edge):
    """Adds voxels at both ends of each axis."""

    type: Literal["pad"] = "pad"
    offset: Margin
    """Voxels to add."""
    end: Margin | None = None
    """Voxels to add at the far ends, where that differs from `offset`."""
    mode: Annotated[Literal["constant", "reflect", "replicate", "circular"], Word] = "constant"
    value: float = 0.0

    def windows(self, dilation: Triple) -> list[Window]:
        return [Window(1, 1, a, b) for a, b in zip(self.offset, self.end or self.offset, strict=True)]

    def apply(self, x: "Tensor", context: Context) -> "Tensor":
        import torch.nn.functional as F

        return context.pad(x, self.value) if self.mode == "constant" else F.pad(x, context.widths, self.mode)


class Resize(Edge):
    """Stretches `n` voxels to `n * size / shrink + extra`. Where a voxel goes depends on `n`."""

    type: Literal["resize"] = "resize"
    size: Size = ONE
    shrink: Size = ONE
    extra: Annotated[tuple[Extra, Extra, Extra], Split] = (0, 0, 0)
    mode: Annotated[Literal["nearest", "nearest_exact", "linear", "align_corners"], Word] = "nearest"
    """As in PyTorch's `interpolate`. `align_corners` is linear too."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if max(map(min, self.size, self.shrink)) > 1:
            raise ValueError('Along each axis, give either "size" or "shrink"')
        return self

    def windows(self, dilation: Triple) -> list[Window]:
        return [
            Window(shrink, shrink, 0, extra * shrink) if shrink > 1 else Spread(size, size, 0, -extra)
            for size, shrink, extra in zip(self.size, self.shrink, self.extra, strict=True)
        ]

    def apply(self, x: "Tensor", context: Context) -> "Tensor":
        import torch.nn.functional as F

        size = [window.size(n) for window, n in zip(context.windows, x.shape[2:], strict=True)]
        if self.mode.startswith("nearest"):
            return F.interpolate(x, size, mode=self.mode.replace("_", "-"))
        return F.interpolate(x, size, mode="trilinear", align_corners=self.mode == "align_corners")


class PRelu(Conv):
    """A leaky ReLU whose weights are a slope for each channel."""

    type: Literal["prelu"] = "prelu"  # type: ignore[assignment]
    size: Size = ONE
    init: Initialiser = Initialiser(type="constant", args=(0.25,))

    def windows(self, dilation: Triple) -> list[Window]:
        return [Window()] * 3

    def weight_shape(self, inputs: int, outputs: int) -> tuple[int, ...]:
        return inputs, 1, 1, 1, 1

    def apply(self, x: "Tensor", context: Context) -> "Tensor":
        import torch.nn.functional as F

        return F.prelu(x, context.kernel.flatten().to(x.dtype))
