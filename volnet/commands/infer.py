"""`volnet infer`: run a model over a volume of any size."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from volnet.inference.options import PREDICTION_DTYPE, PredictionOptions
from volnet.jobs.cluster import Cluster
from volnet.jobs.runner import run_job
from volnet.options import takes
from volnet.progress import Progress, silent
from volnet.volumes import Name


@dataclass(frozen=True)
class InferOptions(PredictionOptions):
    dtype: str = PREDICTION_DTYPE.field()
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
    from volnet.inference.job import open_job
    from volnet.inference.loaded import LoadedModel

    with LoadedModel(model) as loaded:
        opener = functools.partial(open_job, loaded, input, output, options, options.dtype)
        return run_job(opener, options.cluster, progress)
