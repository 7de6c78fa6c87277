import json
import os

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    """Every test works in a folder of its own, as a user at a prompt does."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # only a power cut would tell, and it is slow


@pytest.fixture(scope="session")
def ramp():
    """An array in which each voxel holds its flat index, as far as the type goes."""

    def make(shape=(5, 6, 7), dtype="uint16"):
        values = np.arange(np.prod(shape)).reshape(shape)
        return (values % 251 if np.dtype(dtype).itemsize == 1 else values).astype(dtype)

    return make


@pytest.fixture
def describe(cli):
    return lambda *args: json.loads(cli("describe", *args, "--json").stdout)


@pytest.fixture
def refused(cli):
    """Run a command that must be refused as bad input, and give its message."""
    return lambda *args: cli(*args, code=2).stderr
