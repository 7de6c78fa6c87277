"""`volnet infer`: run a model over a volume of any size."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from volnet.inference.options import PredictionOptions
from volnet.jobs.cluster import Cluster
from volnet.jobs.runner import run_job
from volnet.options import takes
from volnet.progress import Progress, silent
from volnet.volumes import Name


@dataclass(frozen=True)
class InferOptions(PredictionOptions):
    cluster: Cluster = Cluster()


@takes(InferOptions)
def infer(
    model: str | os.PathLike[str],
    input: Name | Mapping[str, Name],
    output: Name | Mapping[str, Name],
    *,
    options: InferOptions,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Run the model in the folder `model` over the volume named `input`, and write the volume `output`.

    Where a net has several inputs or outputs, give dicts of names by node. The result is the same for any
    `block`, to rounding. A repeated call finishes an unfinished output, and returns at once for a finished
    one. What comes back is the object that `--json` prints. `threads` defaults to PyTorch's present setting.

    `workers` are spawned, so a script that asks for them must do so under `if __name__ == "__main__":`.
    """
    import torch

    from volnet.inference.job import open_job

    callers_threads = torch.get_num_threads()
    try:
        return run_job(functools.partial(open_job, model, input, output, options), options.cluster, progress)
    finally:
        torch.set_num_threads(callers_threads)  # or all that follows would run on one worker's share
