"""Stored records that state their format's version: older ones are migrated, and newer ones refused."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from volnet.errors import InputError

T = TypeVar("T")
Fields = dict[str, Any]


class DamagedError(InputError):
    """A record is not what its version says."""


def check_version(name: object, version: float, newest: int) -> None:
    if version > newest:
        raise InputError(
            f"{name} has format version {version}, and this volnet reads up to version {newest}. "
            "Upgrade volnet."
        )


@dataclass(frozen=True)
class RecordFormat:
    """A JSON object with its version under `key`. `remedy` says what to do about a damaged one.

    `migrations[n]` turns the fields of version n into those of n + 1. A step that only adds fields with
    defaults needs none.
    """

    version: int
    remedy: str
    key: str = "version"
    migrations: Mapping[int, Callable[[Fields], Fields]] = field(default_factory=dict)

    def read(self, stored: str | bytes | Mapping[str, Any], name: object, parse: Callable[[Fields], T]) -> T:
        """What `parse` makes of the migrated fields, among which is still the stored version."""
        try:
            fields = json.loads(stored) if isinstance(stored, str | bytes) else dict(stored)
            check_version(name, version := fields[self.key], self.version)
            for older, migrate in sorted(self.migrations.items()):
                if version <= older:
                    fields = migrate(fields)
            return parse(fields)
        except InputError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise DamagedError(f"{name} is damaged{_first_fault(error)}. {self.remedy}") from error


def _first_fault(error: Exception) -> str:
    if not hasattr(error, "errors"):  # pydantic's has them, and is too slow to import for the asking
        return ""
    first = error.errors()[0]
    return f' ("{".".join(map(str, first["loc"]))}": {first["msg"]})'
