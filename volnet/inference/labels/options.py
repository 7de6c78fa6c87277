"""What a user may choose about going from an image to labels. Reading these does not import PyTorch."""

from dataclasses import dataclass

from volnet.geometry import Triple
from volnet.inference.options import PREDICTION_DTYPE, PredictionOptions
from volnet.options import BLOCK, option, text
from volnet.segmentation.dropping import DropOptions
from volnet.segmentation.job_options import SegmentationOptions


@dataclass(frozen=True)
class LabellingOptions(PredictionOptions, SegmentationOptions):
    dropping: DropOptions = DropOptions()
    ignore_voxel_size: bool = option(False, "Do not resample to the voxel size of the training data.")
    block: Triple | None = BLOCK.field()
    node: str | None = option(
        None, "The output to segment, where the net has several.  [default: as in training]", str, "NAME"
    )
    save_affinities: str | None = option(None, "Also write the net's prediction.", text, "VOLUME")
    affinity_dtype: str = PREDICTION_DTYPE.field(
        help="The type of the prediction, saved or in scratch. uint8 takes a quarter of the disk."
    )

    @property
    def saved(self) -> list[str]:
        """The names of the outputs beside the labels."""
        return [name for name in (self.save_affinities, self.save_fragments, self.save_graph) if name]
