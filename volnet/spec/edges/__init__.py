"""The edge types. Importing one here is what lets a spec name it."""
# ruff: noqa: F401, I001

from collections.abc import Mapping
from typing import Annotated, Any, Union

from pydantic import BeforeValidator, Field

from volnet.fields import plain_word
from volnet.spec.edges.base import EDGE_TYPES, ONE, Context, Edge, Padding, Strided, Weighted
from volnet.spec.edges.convolutions import Conv, ConvTranspose
from volnet.spec.edges.resampling import AveragePool, MaxFilter, MaxPool, Upsample
from volnet.spec.edges.basic import Crop, Dropout, Identity, Reduce, Softmax


def _plain_type(value: Any) -> Any:
    if isinstance(value, Mapping) and "type" in value:
        return {**value, "type": plain_word(value["type"])}
    return value


AnyEdge: Any = Annotated[
    Union[*EDGE_TYPES.values()], Field(discriminator="type"), BeforeValidator(_plain_type)
]
