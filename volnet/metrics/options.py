"""The options of `volnet evaluate` that the parts of scoring take. Nothing heavy is imported for them."""

from dataclasses import dataclass

from volnet.affinities.layouts import LAYOUT, OFFSETS, Offsets
from volnet.errors import InputError
from volnet.geometry import Triple
from volnet.options import BLOCK, MEMORY, OVERWRITE, Options, number, option, text
from volnet.segmentation.options import THRESHOLDS, SegmentingOptions

USUAL_IOU = 0.5
USUAL_WORST = 5


@dataclass(frozen=True)
class ScoringOptions(Options):
    tolerance: float = option(0.0, "Ignore voxels this near to another true id.", number(float), "NM")
    iou: float | None = option(
        None,
        f"The least IoU at which a segment matches a true object.  [default: {USUAL_IOU}]",
        number(float, 0, 1),
        "X",
    )
    zero: str | None = option(
        None,
        "What 0 is in the truth. background: no object is there, and F1 and panoptic quality lead. "
        "unlabelled: no score counts it, and VOI leads.  [default: they lead where 0 is common or wide]",
        choices=("background", "unlabelled"),
    )
    memory: int | None = MEMORY.field()
    block: Triple | None = BLOCK.field()
    scratch: str | None = option(
        None,
        "Where blocks of fragments wait while affinities are scored.  [default: the temporary folder]",
        text,
        "FOLDER",
    )
    planned_for: tuple[int, int] | None = None
    """The memory and the workers that a job's stored plan cuts its blocks for."""

    def block_budget(self, default: int) -> tuple[int, int]:
        return self.planned_for or (self.memory or default, 1)

    def check(self) -> None:
        if self.iou == 0:
            raise InputError("--iou 0 would match objects that do not even touch. Give a number above 0.")


@dataclass(frozen=True)
class SkeletonOptions(Options):
    skeletons: str | None = option(
        None, "Also score along traced skeletons: SWC, NML or precomputed, or one such file.", text, "FOLDER"
    )
    skeleton_unit: str | None = option(
        None,
        "That of SWC and precomputed skeletons.  [default: nm, or voxels where there is no voxel size]",
        choices=("nm", "um", "voxels"),
    )
    stray_nodes: int = option(
        0,
        "So many nodes of another skeleton in a segment are no merger, and count as label 0.",
        number(int),
        "N",
    )

    def check(self) -> None:
        if not self.skeletons and (given := list(self.given())):
            raise InputError(
                f"--{given[0].replace('_', '-')} is about --skeletons. Give those too, or leave it out."
            )


@dataclass(frozen=True)
class AffinityOptions(Options):
    segmenting: SegmentingOptions = SegmentingOptions()
    thresholds: tuple[float, ...] = THRESHOLDS.field()
    layout: str | None = LAYOUT.field()
    offsets: Offsets | None = OFFSETS.field()
    zalis: bool | None = option(
        None,
        "Whether affinities get ZALIS errors, which need the whole volume at once.  [default: if it fits]",
    )
    save_zalis: str | None = option(None, "Write each edge's merger and splitter count.", text, "VOLUME")
    zalis_form: str = option("plain", "Which counts --save-zalis writes.", choices=("plain", "constrained"))
    overwrite: bool = OVERWRITE.field()

    def check(self) -> None:
        if self.save_zalis and self.zalis is False:
            raise InputError("--save-zalis needs the ZALIS weights that --no-zalis skips. Leave one out.")
