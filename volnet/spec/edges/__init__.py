"""The edge types. Importing one here is what lets a spec name it."""
# ruff: noqa: F401, I001

from typing import Any

from volnet.fields import by_type
from volnet.spec.edges.base import EDGE_TYPES, ONE, Context, Edge, Padding, Strided, Weighted
from volnet.spec.edges.convolutions import Conv, ConvTranspose
from volnet.spec.edges.resampling import AveragePool, MaxFilter, MaxPool, Upsample
from volnet.spec.edges.basic import Crop, Dropout, Identity, Reduce, Softmax

AnyEdge: Any = by_type(EDGE_TYPES.values())
