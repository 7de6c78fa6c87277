"""`volnet train`: train a net into a model folder, or resume that."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from volnet.errors import InputError
from volnet.options import Options, option, takes
from volnet.progress import Progress, silent
from volnet.training.options import RunOptions, SpecOptions
from volnet.volumes import Name


@dataclass(frozen=True)
class TrainOptions(Options):
    spec: SpecOptions = SpecOptions()
    run: RunOptions = RunOptions()
    preview: bool = option(
        False, "Draw augmented patches with their targets into MODEL/preview.png, and stop."
    )

    def check(self) -> None:
        if self.run.runtime.device == "meta":
            raise InputError("The meta device holds no values, so it cannot train. Use cpu or cuda.")


@takes(TrainOptions)
def train(spec: Name | None = None, *, options: TrainOptions, progress: Progress = silent) -> dict[str, Any]:
    """Train a net into the model folder `out`, or resume its training.

    `spec` is a file, a shipped spec, or a model to train on from. Without one, a spec is planned from the
    data and the `minutes`. `raw`, `labels` and `mask` may be lists with a name for each stack, or dicts of
    names by node. Under torchrun every process calls this function, and all return the result of rank 0.

    Returns "model" (the folder), "steps" and "minutes" so far, "kept_step" (whose weights the model has),
    their "validation" loss, thresholds and scores, and whether it learnt from data that were
    "model_labelled", as it does from sparse labels. With `preview` nothing is trained, and it returns only
    "preview", the path of a picture of the first patches.
    """
    from volnet.training.distributed.launch import launched_group
    from volnet.training.distributed.world import find_world
    from volnet.training.job import run_worker, train_model
    from volnet.training.overrides import default_folder, resolve_spec
    from volnet.training.record import read_record
    from volnet.training.reporting.preview import draw_preview

    run = options.run
    with launched_group(find_world(run.workers), run.runtime) as group:
        if group.rank:
            return run_worker(group, run.runtime)
        resolved, origin = resolve_spec(spec, run, options.spec)
        continued = not run.out and origin.model and read_record(origin.path)
        folder = origin.path if continued else Path(run.out or default_folder(resolved.name))
        if options.preview:
            result: dict[str, Any] = {"preview": str(draw_preview(resolved, folder, progress=progress))}
        else:
            record = train_model(resolved, origin, folder, run, group, progress)
            result = {
                "model": str(folder),
                "steps": record.step,
                "minutes": record.seconds / 60,
                "kept_step": record.best_step,
                "validation": record.validation or None,
                "model_labelled": record.model_labelled,
            }
        group.broadcast({"result": result})
    return result
