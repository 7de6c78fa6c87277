"""The edges that have weights."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import model_validator

from volnet.fields import Size
from volnet.geometry import Triple
from volnet.spec.edges.base import ONE, Context, Dilated, Strided, Weighted, sliding, trim
from volnet.spec.windows import Spread, Window

if TYPE_CHECKING:
    from torch import Tensor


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
        return sliding(self.size, dilation, self.stride, self.padding)

    def apply(self, x: "Tensor", context: Context) -> "Tensor":
        import torch.nn.functional as F

        padding = [window.before for window in context.windows]
        if padding != [window.after for window in context.windows]:
            x, padding = context.pad(x), [0, 0, 0]
        return F.conv3d(x, context.kernel, stride=self.stride, padding=padding, dilation=context.dilation)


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

    def apply(self, x: "Tensor", context: Context) -> "Tensor":
        import torch.nn.functional as F

        whole = F.conv_transpose3d(x, context.kernel, stride=self.stride)
        return trim(whole, [(window.before, window.after) for window in context.windows])
