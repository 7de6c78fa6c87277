"""How a job tells its caller how far it is. The library never prints."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Update:
    """`done` of `total` units of a named task, with a short `note` such as the current loss."""

    task: str
    done: float
    total: float
    unit: str
    note: str = ""


Progress = Callable[[Update], None]


def silent(update: Update) -> None:
    """The default callback, which shows nothing."""
