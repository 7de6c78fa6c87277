"""A node: a stack of volumes that combines its edges, then applies bias, norm and activation."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from volnet.fields import Axis, Count, Section, Word, inferred, plain_word
from volnet.spec.functions import Activation, Initialiser


def _norm(value: Any) -> Any:
    return None if value is False or plain_word(value) == "none" else plain_word(value)


Norm = Annotated[Literal["batch", "group", "instance", None], BeforeValidator(_norm)]


class Node(Section):
    """In a checked graph, `channels` and `bias` are filled in."""

    channels: Count = inferred(0)
    """Inferred when left out."""
    combine: Annotated[Literal["sum", "mean", "product", "max", "concat"], Word] = "sum"
    axis: Axis = 0
    """The axis that `concat` joins along."""
    bias: bool | None = None
    """By default, a node has a bias if a convolution feeds it."""
    norm: Norm = None
    groups: Count | None = None
    """The groups of channels for `norm: group`. By default, the largest divisor of `channels` up to 8."""
    epsilon: float = Field(default=1e-5, gt=0)
    """What the norm adds to the variance."""
    per_section: bool = False
    """Makes a group or instance norm treat each z section alone, as a 2D net's does."""
    activation: Activation = Activation(type="linear")
    dense: bool = False
    """Ends the dilation that `dilate_after` began: edges from this node are not dilated."""
    init: Initialiser = Initialiser(type="zero")
    """The starting bias."""
    frozen: bool = False
    """Training leaves the bias and the norm as they are."""

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.axis and self.combine != "concat":
            raise ValueError('"axis" has a meaning only with "combine: concat"')
        if self.groups and self.norm != "group":
            raise ValueError('"groups" has a meaning only with "norm: group"')
        if self.per_section and self.norm not in ("group", "instance"):
            raise ValueError('"per_section" has a meaning only with "norm: group" or "norm: instance"')
        return self

    def joins(self, axis: int) -> bool:
        """Whether edges are laid end to end along an axis of (c, z, y, x)."""
        return self.combine == "concat" and self.axis == axis

    @property
    def only_combines(self) -> bool:
        return not self.bias and not self.norm and self.activation.is_identity
