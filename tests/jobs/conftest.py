import json

import numpy as np
import pytest
from staged_job import VOLUME


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", VOLUME)


@pytest.fixture
def describe(cli):
    return lambda name: json.loads(cli("describe", name, "--json").stdout)
