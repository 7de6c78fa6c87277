import pytest

from volnet.kernels.graph import running


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """Share even tiny volumes among threads, so that the seams between their parts are tested."""
    monkeypatch.setattr(running, "PART_SIZE", 8)
