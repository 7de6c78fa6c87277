"""The `unet` template. It only expands to nodes and edges."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from volnet.fields import Count, Section, Size, SpecError, Split, Word
from volnet.geometry import Triple, triple
from volnet.spec.edges import Padding
from volnet.spec.functions import Activation
from volnet.spec.nodes import Norm

Part = dict[str, dict[str, Any]]


class UNet(Section):
    """Levels of convolutions, pooled on the way down, and upsampled and joined to a skip on the way up."""

    widths: Annotated[tuple[Count, ...], Split, Field(min_length=1, max_length=12)] = (16, 32, 64)
    """The channels of each level, from the finest."""
    kernel: Size = (3, 3, 3)
    kernels: tuple[Size, ...] | None = None
    """A size for each level, instead of `kernel`."""
    pool: Size = (2, 2, 2)
    pools: tuple[Size, ...] | None = None
    """A size for each step down, instead of `pool`."""
    stride: Size = (1, 1, 1)
    """The working resolution: a strided convolution comes first, and the output is interpolated back."""
    convs: Annotated[Count, Field(le=16)] = 2
    """Convolutions in each level, on each way."""
    residual: bool = False
    """Adds the result of a level's first convolution to that of its last."""
    padding: Padding = "valid"
    skip: Annotated[Literal["sum", "concat"], Word] = "sum"
    norm: Norm = "batch"
    activation: Activation = Activation(type="relu")
    input_channels: Count = 1
    output_channels: Count | None = None
    """By default, what the target asks for."""
    output_activation: Activation = Activation(type="sigmoid")
    heads: dict[str, Annotated[int, Field(ge=0)]] = Field(default_factory=dict)
    """Further sigmoid outputs by name, each with its level on the way up. That of `output` is 0."""

    @model_validator(mode="after")
    def _one_for_each_level(self) -> Self:
        levels = len(self.widths)
        for key, sizes, needed in (("kernels", self.kernels, levels), ("pools", self.pools, levels - 1)):
            if sizes is not None and len(sizes) != needed:
                raise ValueError(
                    f'{levels} widths need {needed} "{key}", not {len(sizes)}. For one size at every level, '
                    f'write "{key[:-1]}"'
                )
        if self.residual and self.convs < 2:
            raise ValueError('"residual" needs "convs" of 2 or more')
        if any(level >= levels for level in self.heads.values()):
            raise ValueError(f'"heads" can be at the levels 0 to {levels - 1}')
        return self

    def expand(self) -> tuple[Part, Part]:
        """The nodes and edges, as they would be typed."""
        nodes: Part = {"input": {"channels": self.input_channels}}
        edges: Part = {}
        kernels = self.kernels or (self.kernel,) * len(self.widths)
        pools = self.pools or (self.pool,) * (len(self.widths) - 1)

        def link(name: str, kind: str, source: str, target: str, **options: Any) -> None:
            edges[name] = {"type": kind, "from": source, "to": target, **options}

        def block(prefix: str, source: str, width: int, size: Triple) -> str:
            for index in range(1, self.convs + 1):
                node = f"{prefix}_{index}"
                # Batch norm subtracts any bias again.
                nodes[node] = {"channels": width, "bias": self.norm != "batch", "activation": self.activation}
                nodes[node] |= {"norm": self.norm} if self.norm else {}
                link(f"conv_{node}", "conv", source, node, size=size, padding=self.padding)
                source = node
            if self.residual:
                link(f"residual_{prefix}", "crop", f"{prefix}_1", source)
            return source

        ends, top, coarse = [], "input", max(self.stride) > 1
        if coarse:
            nodes[top := "strided"] = {"channels": self.widths[0], "activation": self.activation}
            size = triple(2 * step if step > 1 else 1 for step in self.stride)
            link("conv_strided", "conv", "input", top, size=size, stride=self.stride, padding=self.padding)
        for level, (width, size) in enumerate(zip(self.widths, kernels, strict=True)):
            if level:
                nodes[f"down{level}"] = {}
                link(f"pool{level}", "max_pool", top, f"down{level}", size=pools[level - 1])
            top = block(f"down{level}", f"down{level}" if level else top, width, size)
            ends.append(top)
        for level in reversed(range(len(pools))):
            joined, width = f"up{level}", self.widths[level]
            nodes[joined] = {"combine": self.skip, "bias": False}
            upsampling = {"size": pools[level], "channels": width, "init": "xavier"}
            link(f"upsample{level}", "conv_transpose", top, joined, **upsampling)
            link(f"skip{level}", "crop", ends[level], joined)
            top = ends[level] = block(joined, joined, width, kernels[level])
        nodes["output"] = {"activation": self.output_activation}
        nodes["output"] |= {"channels": self.output_channels} if self.output_channels else {}
        link("head", "conv", top, "logits" if coarse else "output", size=1, init="xavier")
        if coarse:
            nodes["logits"] = {}
            link("interpolate", "upsample", "logits", "output", size=self.stride, mode="linear")
        for name, level in self.heads.items():
            if name in nodes:
                raise SpecError(
                    ("unet", "heads", name), f'The U-Net has a node "{name}". Give the head another name.'
                )
            nodes[name] = {"activation": Activation(type="sigmoid")}
            link(f"head_{name}", "conv", ends[level], name, size=1, init="xavier")
        return nodes, edges
