"""The edges without weights that enlarge, pool or filter."""

import math
from typing import TYPE_CHECKING, Annotated, Literal

from volnet.fields import Size, Word
from volnet.geometry import Triple
from volnet.spec.edges.base import ONE, Context, Dilated, Edge, Padding, Strided, sliding
from volnet.spec.windows import Spread, Window

if TYPE_CHECKING:
    from torch import Tensor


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
    padding: Padding = "valid"

    def windows(self, dilation: Triple) -> list[Window]:
        return sliding(self.size, dilation, ONE, self.padding)

    def apply(self, x: "Tensor", context: Context) -> "Tensor":
        import torch.nn.functional as F

        return F.max_pool3d(context.pad(x, -math.inf), self.size, stride=1, dilation=context.dilation)


class _Pool(Strided):
    def windows(self, dilation: Triple) -> list[Window]:
        return sliding(self.size, ONE, self.stride, "valid")


class MaxPool(_Pool):
    """The maximum of each window, which is never dilated."""

    type: Literal["max_pool"] = "max_pool"

    def apply(self, x: "Tensor", context: Context) -> "Tensor":
        import torch.nn.functional as F

        return F.max_pool3d(x, self.size, self.stride)


class AveragePool(_Pool):
    """The mean of each window, which is never dilated."""

    type: Literal["average_pool"] = "average_pool"

    def apply(self, x: "Tensor", context: Context) -> "Tensor":
        import torch.nn.functional as F

        exact = x if x.dtype.itemsize >= 4 else x.float()  # the CPU has no average pooling in bf16
        return F.avg_pool3d(exact, self.size, self.stride).to(x.dtype)
