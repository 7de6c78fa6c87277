"""The options for making and writing labels, which `segment` and `predict` share."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from volnet.affinities.layouts import LAYOUT, OFFSETS, Offsets
from volnet.errors import InputError
from volnet.options import Options, option, text
from volnet.segmentation.methods import METHODS
from volnet.segmentation.methods.base import DEFAULT_METHOD, TIDYING, Method
from volnet.segmentation.options import THRESHOLDS, SegmentingOptions, require_method
from volnet.volumes import Volume
from volnet.volumes.options import parse_dtype


def _parse_threshold(given: Any) -> Any:
    """One number stays one, since a sequence gets labels by threshold."""
    thresholds = THRESHOLDS.exact(given)
    return thresholds[0] if isinstance(given, int | float | np.number) else thresholds


@dataclass(frozen=True)
class SegmentationOptions(Options):
    threshold: float | tuple[float, ...] = THRESHOLDS.field(parse=_parse_threshold)
    segmenting: SegmentingOptions = SegmentingOptions()
    layout: str | None = LAYOUT.field()
    offsets: Offsets | None = OFFSETS.field()
    fragments: Any = option(None, "Agglomerate these fragments, and not the watershed's.", text, "VOLUME")
    save_fragments: str | None = option(None, "Also write the fragments.", text, "VOLUME")
    save_graph: str | None = option(
        None,
        "Also write the fragments' contacts and merges: as shards if the name ends in .graph, else as CSV.",
        text,
        "GRAPH",
    )
    dtype: np.dtype | None = option(
        None, "The type of the labels.  [default: uint32, or uint64 if need be]", parse_dtype, "TYPE"
    )

    @property
    def about_fragments(self) -> list[str]:
        """The names of those that are given."""
        return [
            key for key in ("fragments", "save_fragments", "save_graph") if getattr(self, key) is not None
        ]

    def method_for(self, volume: Volume) -> Method:
        """As that of `segmenting`. The options about fragments are refused where they cannot apply."""
        segmenting = self.segmenting
        if self.about_fragments:
            segmenting = replace(segmenting, method=(name := segmenting.method or DEFAULT_METHOD))
            require_method(
                self.about_fragments[0], name, [key for key, kind in METHODS.items() if kind.merges]
            )
        method = segmenting.method_for(volume, np.ravel(self.threshold).tolist())
        making = method.declared().keys() - {*method.merge_options, *TIDYING}
        if self.fragments is not None and self.given().keys() & {"save_fragments", *making}:
            raise InputError(
                "--fragments takes the place of the watershed. Leave out the options for making fragments."
            )
        return method

    def thresholds_for(self, volume: Volume, method: Method) -> list[float]:
        if given := np.ravel(self.threshold).tolist():
            return given
        if (usual := method.usual_threshold(volume)) is None:
            attrs = volume.info.attrs
            raise InputError(
                f"{volume.name} states the threshold {attrs['threshold']}, which was chosen for --method "
                f"{attrs.get('method', DEFAULT_METHOD)} with its default options, and does not fit others. "
                "Give --threshold. `volnet evaluate` with the same options finds the best on labelled data."
            )
        return [usual]
