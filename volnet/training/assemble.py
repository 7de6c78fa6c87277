"""To be deleted."""

from typing import Any

from volnet.training.dataset import Dataset


def load_data(spec: Any, objectives: Any, stacks: Any, rank: Any, progress: Any) -> Any:
    return Dataset(spec, objectives, stacks).load(progress)
