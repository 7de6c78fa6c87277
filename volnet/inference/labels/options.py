"""What a user may choose about going from an image to labels. Reading these does not import PyTorch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from volnet.affinities.layouts import LAYOUT, OFFSETS, Offsets
from volnet.geometry import Triple
from volnet.inference.options import PREDICTION_DTYPE, PredictionOptions
from volnet.options import BLOCK, option, text
from volnet.segmentation.options import THRESHOLDS, SegmentingOptions
from volnet.volumes import Volume
from volnet.volumes.options import parse_dtype

if TYPE_CHECKING:
    from volnet.segmentation.methods.base import Method


@dataclass(frozen=True)
class LabellingOptions(PredictionOptions):
    ignore_voxel_size: bool = option(False, "Do not resample to the voxel size of the training data.")
    block: Triple | None = BLOCK.field()
    node: str | None = option(
        None, "The output to segment, where the net has several.  [default: as in training]", str, "NAME"
    )
    threshold: tuple[float, ...] = THRESHOLDS.field()
    segmenting: SegmentingOptions = SegmentingOptions()
    layout: str | None = LAYOUT.field()
    offsets: Offsets | None = OFFSETS.field()
    dtype: np.dtype | None = option(
        None, "The type of the labels.  [default: uint32, or uint64 if need be]", parse_dtype, "TYPE"
    )
    save_affinities: str | None = option(None, "Also write the net's prediction.", text, "VOLUME")
    affinity_dtype: str = PREDICTION_DTYPE.field(
        help="The type of the prediction, saved or in scratch. uint8 takes a quarter of the disk."
    )

    def choose(self, predicted: Volume) -> "tuple[Method, list[float]]":
        """The method and the thresholds, as `segment` would choose them."""
        raise NotImplementedError
