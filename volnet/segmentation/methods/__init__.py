"""The segmentation methods, each one class in one file."""

import pkgutil

from volnet.segmentation.methods.base import Method

_CLASSES = (
    "agglomerate:Agglomerate",
    "components:Components",
    "watershed:Watershed",
    "mutex:Mutex",
)
METHODS: dict[str, type[Method]] = {
    kind.name: kind for kind in (pkgutil.resolve_name(f"{__name__}.{each}") for each in _CLASSES)
}
