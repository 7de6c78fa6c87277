"""The edges that slide a window: convolutions, pooling, filters and upsampling."""

import math
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import model_validator

from volnet.fields import Size, Word, inferred
from volnet.geometry import Triple, triple
from volnet.spec.edges.base import ONE, AnyPadding, Context, Edge, Weighted, trim
from volnet.spec.windows import Spread, Window

if TYPE_CHECKING:
    from torch import Tensor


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


def sliding(
    size: Triple, dilation: Triple, stride: Triple, padding: Any, kind: type[Window] = Window
) -> list[Window]:
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    if isinstance(padding, str):
        return list(map(kind.same if padding == "same" else kind, spans, stride))
    return list(map(kind, spans, stride, *(padding if len(padding) == 2 else (padding, padding))))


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
        return F.conv3d(x, context.kernel, None, self.stride, padding, context.dilation, self.groups)


class ConvTranspose(Weighted, Strided):
    """A learnt upsampling. Its weights are `(in, out, z, y, x)`."""

    type: Literal["conv_transpose"] = "conv_transpose"

    @model_validator(mode="after")
    def _leaves_no_gaps(self) -> Self:
        if any(k < s for k, s in zip(self.size, self.stride, strict=True)):
            raise ValueError(f'"stride" {list(self.stride)} leaves gaps. Make "size" at least as large')
        if not all(0 <= n <= w.span - w.stride for w in self.windows(ONE) for n in (w.before, w.after)):
            raise ValueError('"padding" can be from 0 to "size" less "stride". Take more off with a crop')
        return self

    def weight_shape(self, inputs: int, outputs: int) -> tuple[int, ...]:
        return inputs, outputs // self.groups, *self.size

    def windows(self, dilation: Triple) -> list[Window]:
        return sliding(self.size, ONE, self.stride, self.padding, Spread)

    def apply(self, x: "Tensor", context: Context) -> "Tensor":
        import torch.nn.functional as F

        whole = F.conv_transpose3d(x, context.kernel, stride=self.stride, groups=self.groups)
        return trim(whole, [(window.before, window.after) for window in context.windows])


class Upsample(Edge):
    """Enlarges each axis `size` times."""

    type: Literal["upsample"] = "upsample"
    size: Size
    mode: Annotated[Literal["nearest", "linear"], Word] = "nearest"

    def windows(self, dilation: Triple) -> list[Window]:
        # Interpolation carries a voxel's value as far as its neighbours' centres.
        return [Spread.same(s + (s // 2 * 2 if self.mode == "linear" else 0), s) for s in self.size]

    def apply(self, x: "Tensor", context: Context) -> "Tensor":
        import torch.nn.functional as F

        mode = "trilinear" if self.mode == "linear" else "nearest-exact"
        return F.interpolate(x, [n * by for n, by in zip(x.shape[2:], self.size, strict=True)], mode=mode)


class MaxFilter(Dilated):
    """A sliding maximum, which does not subsample."""

    type: Literal["max_filter"] = "max_filter"
    size: Size
    padding: AnyPadding = "valid"

    def windows(self, dilation: Triple) -> list[Window]:
        return sliding(self.size, dilation, ONE, self.padding)

    def apply(self, x: "Tensor", context: Context) -> "Tensor":
        import torch.nn.functional as F

        return F.max_pool3d(context.pad(x, -math.inf), self.size, stride=1, dilation=context.dilation)


class _Pool(Strided):
    padding: AnyPadding = "valid"

    def windows(self, dilation: Triple) -> list[Window]:
        return sliding(self.size, ONE, self.stride, self.padding)


class MaxPool(_Pool):
    """The maximum of each window, which is never dilated."""

    type: Literal["max_pool"] = "max_pool"

    def apply(self, x: "Tensor", context: Context) -> "Tensor":
        import torch.nn.functional as F

        return F.max_pool3d(context.pad(x, -math.inf), self.size, self.stride)


class AveragePool(_Pool):
    """The mean of each window, which is never dilated."""

    type: Literal["average_pool"] = "average_pool"
    count_padding: bool = True
    """Whether the zeros of the padding count towards the mean."""

    def apply(self, x: "Tensor", context: Context) -> "Tensor":
        import torch.nn.functional as F

        exact = x if x.dtype.itemsize >= 4 else x.float()  # the CPU has no average pooling in bf16
        means = F.avg_pool3d(context.pad(exact), self.size, self.stride)
        if not self.count_padding:
            means = means / F.avg_pool3d(context.pad(exact.new_ones(1, *x.shape[2:])), self.size, self.stride)
        return means.to(x.dtype)
