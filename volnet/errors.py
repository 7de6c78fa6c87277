"""The failures that volnet reports as one message: where, what is wrong, and what to do."""

import difflib
import errno
import importlib
import os
from collections.abc import Iterable
from types import ModuleType


class VolnetError(Exception):
    """A job failed while running."""

    exit_code = 1


class InputError(VolnetError, ValueError):
    """An option, a spec or a file cannot be used as it is."""

    exit_code = 2


class Interrupted(KeyboardInterrupt):
    """A signal stopped the job. The message says what was kept."""

    def __init__(self, signal: int, message: str = "Interrupted.") -> None:
        super().__init__(message)
        self.signal = signal


def cause_of(error: OSError) -> str:
    """The file, if one is known, and what the system says."""
    where = f"{error.filename}: " if error.filename else ""
    return f"{where}{os.strerror(error.errno) if error.errno and error.errno in errno.errorcode else error}"


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """A sentence to append to a message: the nearest valid name, or else the valid names."""
    names = list(valid)
    folded = {option.lower(): option for option in names}
    if nearest := difflib.get_close_matches(name.lower(), folded, n=1):
        return f'Did you mean "{folded[nearest[0]]}"?'
    if not names:
        return "There are none."
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f'{purpose} needs the package "{module}". In the volnet folder, run: pip install ".[{extra}]"'
        ) from error
