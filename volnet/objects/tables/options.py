"""What a user may choose about a table. Reading these imports no compiler."""

from dataclasses import dataclass
from typing import Any

from volnet.objects.options import ObjectOptions
from volnet.options import option, text


@dataclass(frozen=True)
class TableOptions(ObjectOptions):
    raw: Any = option(
        None,
        "Add the mean, least and greatest value of each channel of this image. In a batch, {name} and "
        "{folder} in it are those of the labels.",
        text,
        "VOLUME",
    )
    skeletons: str | None = option(
        None, "Add the cable length and branch points of what skeletonize wrote here.", text, "FOLDER"
    )
