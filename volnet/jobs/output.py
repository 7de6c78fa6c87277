"""The rule that lets any command be repeated: keep an output, resume it, start it anew, or refuse."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Self

from volnet.errors import InputError
from volnet.files.recipe import Recipe, Stamp
from volnet.volumes.partial import Partial

FOREIGN = Stamp("")
"""Stands for the stamp of something that volnet did not write."""


class Output(ABC):
    """A volume, a model or a file. A kind of output says what is on the disk, and `decide` what follows.

    If it is `finished`, this very recipe made what stands under its name. With `anew`, all is computed
    again whatever is finished.
    """

    foreign = "already exists"
    remedy = "Give --overwrite to replace it, or choose another name."
    restart = "give --overwrite"

    def __init__(self, name: str, recipe: Recipe, *, overwrite: bool) -> None:
        self.name, self.recipe, self.finished = name, recipe, False
        self.overwrite = self.anew = overwrite
        self.replaces: str | None = None

    @abstractmethod
    def hold(self) -> AbstractContextManager[Self]:
        """Keep every other job off the output, and `decide`."""

    @abstractmethod
    def published(self) -> Stamp | None:
        """The stamp of what stands under the name, or None if the name is free."""

    @abstractmethod
    def check(self) -> None:
        """Refuse what not even --overwrite allows: the loss of an input, or of more than was named."""

    def signature(self) -> str | None:
        """What tells the present output from a later one, better than its stamp does."""
        return None

    def is_made(self) -> bool:
        return self._is_current(self.published())

    def _is_current(self, stamp: Stamp | None) -> bool:
        if stamp is None or not self.recipe.made(stamp):
            return False
        return stamp.fingerprint != self.recipe.version_1 or self.recipe.version_1_is_current()

    def decide(self, partial: Partial | None) -> Partial | None:
        """Give `partial`, the unfinished work, if it is to be resumed. Nothing on the disk is changed."""
        own = partial is not None and self.recipe.made(partial.stamp)
        resumed = partial if own and not self.anew else None
        is_replacement = resumed and (resumed.whole or resumed.replaces)
        if not self.anew and not is_replacement and self.is_made():
            self.finished = True
            return None
        self.replaces = self.require_replaceable(resumed, self.remedy)
        if partial and partial.begun and not own and not self.overwrite:
            raise InputError(
                f"{self.name} is unfinished, and was started from {self._other(partial.stamp)}. "
                f"Repeat that command to finish it, or {self.restart} to start again."
            )
        return resumed

    def require_replaceable(self, resumed: Partial | None, remedy: str) -> str | None:
        """Refuse to lose what is under the name, unless that was allowed. Give what stands for it."""
        stamp = self.published()
        self.check()
        if stamp is None:
            return None
        present = self.signature() or stamp.fingerprint or "unknown"
        if self.overwrite or self._is_current(stamp) or (resumed and resumed.replaces == present):
            return present
        origin = f"was made from {self._other(stamp)}" if stamp.fingerprint else self.foreign
        raise InputError(f"{self.name} {origin}. {remedy}")

    def _other(self, stamp: Stamp) -> str:
        if self.recipe.made(stamp):
            return "these inputs by volnet 1, whose rules give another result"
        changed = self.recipe.differences(stamp)
        return "other inputs or options" + (f" (another {', '.join(changed)})" if changed else "")
