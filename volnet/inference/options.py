"""What a user may choose about a prediction. Reading these does not import PyTorch."""

from dataclasses import dataclass

from volnet.errors import InputError
from volnet.geometry import Triple
from volnet.network.runtime import Runtime
from volnet.options import BLOCK, MASK, MEMORY, REGION, REGION_OF, Option, Options, option
from volnet.volumes import Name, ReadOptions, WriteOptions
from volnet.volumes.options import parse_dtype

PREDICTION_DTYPE = Option(
    "float32",
    "The output's type. uint8 stores 0 to 1 as 0 to 255.",
    parse_dtype,
    choices=("float32", "float64", "float16", "uint8"),
)


@dataclass(frozen=True)
class PredictionOptions(Options):
    region: str | None = REGION.field()
    region_of: Name | None = REGION_OF.field()
    mask: Name | None = MASK.field(help="Predict only where this is not 0. It may be coarser.")
    edge: str | None = option(
        None,
        "mirror gives the input's shape, and valid only the voxels whose whole context is in it.  "
        "[default: mirror, unless an imported model says valid]",
        choices=("mirror", "valid"),
    )
    normalize: str = option(
        "model", "Scale the input as in training, or take its values as they are.", choices=("model", "none")
    )
    defects: str = option(
        "auto",
        "Repair hot pixels, blank parts and drift, or keep them. "
        "auto repairs them if training did, and else refuses them.",
        choices=("auto", "repair", "keep"),
    )
    contrast: str = option(
        "auto",
        "The input's, compared with the training images'. auto refuses one that seems inverted.",
        choices=("auto", "same", "inverted"),
    )
    tta: bool = option(False, "Average over flips and transposes, at up to 48 times the work.")
    tta_as_images: bool = option(False, "Let --tta turn channels of unknown meaning as images.")
    ignore_voxel_size: bool = option(False, "Accept a voxel size unlike that of the training data.")
    memory: int | None = MEMORY.field()
    block: Triple | None = BLOCK.field(help="Output voxels per block.  [default: planned from --memory]")
    runtime: Runtime = Runtime()
    reading: ReadOptions = ReadOptions()
    writing: WriteOptions = WriteOptions()

    def check(self) -> None:
        if self.normalize == "none" and (self.defects == "repair" or self.contrast == "inverted"):
            raise InputError(
                "--normalize none passes the values as they are. Leave it out to have them changed."
            )
