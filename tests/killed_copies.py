"""Folders as a kill would leave them."""

import contextlib
import os
import shutil
import threading
from pathlib import Path

import pytest


@contextlib.contextmanager
def copied_at_each_rename(folder):
    """Keep the folder as a kill would leave it, with nothing tidied away, just after each rename."""
    copies, lock = [], threading.Lock()

    def copying(rename):
        def wrapped(source, target):
            with lock:
                rename(source, target)
                copies.append(shutil.copytree(folder, folder.with_name(f"killed-{len(copies)}")))

        return wrapped

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", copying(Path.replace))
        patch.setattr(Path, "rename", copying(Path.rename))
        yield copies


def assert_alike_after_any_kill(run, result):
    """`run` works in the current folder, and `result` reads it there. Gives the number of kills."""
    with copied_at_each_rename(Path.cwd()) as copies:
        run()
    expected = result()
    for copy in copies:
        os.chdir(copy)
        run()
        assert result() == expected and not list(copy.glob("*.partial")), copy
    return len(copies)
