"""What a user may choose about a prediction, checked."""

from dataclasses import dataclass

from volnet.errors import InputError, did_you_mean
from volnet.geometry import Triple
from volnet.volumes import Name

CHOICES = {
    "edge": ("mirror", "valid"),
    "normalize": ("model", "none"),
    "defects": ("auto", "repair", "keep"),
    "contrast": ("auto", "same", "inverted"),
    "dtype": ("float32", "float64", "float16", "uint8"),
}


@dataclass(frozen=True)
class Settings:
    """`block` is in voxels of the first output, `region` in those of the first input, `memory` in bytes.

    Without an `edge`, the model's own is used.
    """

    block: Triple | None = None
    memory: int | None = None
    edge: str | None = None
    normalize: str = "model"
    region: str | None = None
    region_of: Name | None = None
    mask: Name | None = None
    tta: bool = False
    dtype: str = "float32"
    ignore_voxel_size: bool = False
    defects: str = "auto"
    contrast: str = "auto"
    tta_as_images: bool = False

    def __post_init__(self) -> None:
        for key, valid in CHOICES.items():
            if (value := getattr(self, key)) not in valid and (key, value) != ("edge", None):
                raise InputError(f'"{value}" is not a choice for {key}. {did_you_mean(str(value), valid)}')
        if self.normalize == "none" and (self.defects == "repair" or self.contrast == "inverted"):
            raise InputError(
                "--normalize none passes the values as they are. Leave it out to have them changed."
            )
        if self.block is not None and min(self.block) < 1:
            raise InputError(f"The block {self.block} is too small. Each of z,y,x must be at least 1.")
