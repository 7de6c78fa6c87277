"""What a net's outputs learn from labels. Each target is a class in a file, which is imported here."""

from collections.abc import Mapping
from typing import Any

from volnet.targets import affinities, boundary, classes, interior, objects, shapes  # noqa: F401 - they register
from volnet.targets.base import TARGET_TYPES, Target


def predicted_target(stated: Target, stamp: Mapping[str, Any], channels: int, name: str) -> Target | None:
    """What a model's output holds: as its stamp says, or else as its spec does. None if neither tells.

    An output that was imported or not trained may lack the stamp of the target in its spec.
    """
    for kind in TARGET_TYPES.values():
        if stamped := kind.from_stamp(stamp, name):
            return stamped
    return stated if stated.accepts(channels) and stated.stamp(channels).items() <= stamp.items() else None
