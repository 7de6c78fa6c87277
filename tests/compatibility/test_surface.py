"""Scripts are written against the functions and flags, so none may change or go."""

import runpy
from pathlib import Path


def test_the_public_functions_and_flags_are_those_pinned():
    script = runpy.run_path(Path(__file__).with_name("surface.py"))
    pinned, found = set(script["PINNED"].read_text(encoding="utf-8").splitlines()), set(script["surface"]())
    assert sorted(pinned - found) == [], "These were released, and must stay as they are."
    assert sorted(found - pinned) == [], "If these are meant to be public for ever, run: make surface"
