"""The edge types. Importing one here is what lets a spec name it."""
# ruff: noqa: F401, I001

from typing import Any

from volnet.fields import by_type
from volnet.spec.edges.base import EDGE_TYPES, ONE, Context, Edge, Padding, Weighted
from volnet.spec.edges.sliding import AveragePool, Conv, ConvTranspose, MaxFilter, MaxPool, Strided, Upsample
from volnet.spec.edges.foreign import Pad, PRelu, Resize
from volnet.spec.edges.basic import Crop, Dropout, Identity, Reduce, Softmax

AnyEdge: Any = by_type(EDGE_TYPES.values())
