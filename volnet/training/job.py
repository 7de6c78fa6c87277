"""Train a spec into a model folder, or resume that."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from volnet.errors import InputError
from volnet.geometry import Spacing
from volnet.network.build import build_network, find_device
from volnet.network.runtime import Runtime
from volnet.progress import Progress, silent
from volnet.spec.load import Spec
from volnet.training.assemble import assemble_run, check_machine, load_data
from volnet.training.data.layout import patch_size
from volnet.training.data.stacks import open_stacks
from volnet.training.distributed.group import ProcessGroup
from volnet.training.distributed.launch import launched_team, local_team
from volnet.training.distributed.rank import Rank, find_rank
from volnet.training.distributed.worker import dismiss, follow, order_run
from volnet.training.learner import Learner
from volnet.training.objectives.objective import plan_objectives
from volnet.training.record import Record, read_record
from volnet.training.repeating import claim_model, find_place, fingerprints, replace_model, write_untrained
from volnet.training.reporting.preview import draw_preview
from volnet.training.request import Given, Origin, read_request
from volnet.training.schedule import share_done
from volnet.training.start import begin, resume, untrained_model
from volnet.volumes import Name

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Means:
    """How a run is carried out. `team` has the workers that a launcher started. `given` named the spec."""

    runtime: Runtime
    seat: Rank
    team: ProcessGroup
    given: Name
    overwrite: bool
    progress: Progress


def train(
    spec: Name,
    *,
    raw: Given | None = None,
    labels: Given | None = None,
    mask: Given | None = None,
    zero: str | None = None,
    foreground: Sequence[int] = (),
    ignore_ids: Sequence[int] = (),
    per_section: bool = False,
    trust_labels: bool = False,
    region: str | None = None,
    voxel_size: Spacing | None = None,
    axes: str | None = None,
    input_dtype: str | None = None,
    out: Name | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    overrides: Iterable[str] = (),
    overwrite: bool = False,
    preview: bool = False,
    workers: int | None = None,
    engine: str = "auto",
    device: str = "auto",
    precision: str = "float32",
    threads: int | None = None,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Train a net into the model folder `out`, or resume its training. The options are `volnet train`'s.

    `spec` is a file, a shipped spec, or a model to train on from. `raw` and `labels` name volumes, or are
    dicts of names by node, and replace the spec's training data. `steps` and `minutes` are totals over all
    resumptions. Each of `overrides` is a `key=value` as for `--set`.

    `workers` is a number of processes on this machine, each with `threads` threads. Under torchrun every
    process calls this function, and all return the first one's result.

    Returns "model" (the folder), "steps" and "minutes" so far, "kept_step" (whose weights the model has),
    and their "validation" loss, thresholds and scores. With `preview` nothing is trained, and it returns
    only "preview", the path of a picture of the first patches.
    """
    runtime = Runtime(engine, device, precision, threads)
    if find_device(device).type == "meta":
        raise InputError("The meta device holds no values, so it cannot train. Use cpu or cuda.")
    volumes: dict[str, Any] = {"raw": raw, "labels": labels, "mask": mask, "zero": zero, "region": region}
    volumes |= {"voxel_size": voxel_size, "axes": axes, "input_dtype": input_dtype}
    volumes |= {"foreground": foreground, "ignore_ids": ignore_ids}
    volumes |= {"per_section": per_section, "trust_labels": trust_labels}
    budget, seat = {"steps": steps, "minutes": minutes, "seed": seed}, find_rank(workers)
    with launched_team(seat, runtime) as team:
        if not team.leads:
            return follow(team, seat, runtime)
        asked, origin = read_request(spec, out, volumes, budget, overrides)
        if out is None:
            out = origin.folder if origin and read_record(origin.folder) else Path("runs", asked.name)
        if preview:
            result = {"preview": str(draw_preview(asked, Path(out), progress=progress))}
        else:
            result = _lead(Path(out), asked, origin, _Means(runtime, seat, team, spec, overwrite, progress))
        dismiss(team, result)
    return result


def _lead(folder: Path, asked: Spec, origin: Origin | None, means: _Means) -> dict[str, Any]:
    record = Record(fingerprints={})
    if asked.data.train:
        record = _train_into(folder, asked, origin, means)
    else:
        with claim_model(folder, asked, means.given, origin, overwrite=means.overwrite):
            write_untrained(folder, untrained_model(asked, origin), overwrite=means.overwrite)
    return {
        "model": str(folder),
        "steps": record.step,
        "minutes": record.seconds / 60,
        "kept_step": record.kept,
        "validation": record.validation or None,
    }


def _train_into(folder: Path, spec: Spec, origin: Origin | None, means: _Means) -> Record:
    runtime, seat = means.seat.share(means.runtime), means.seat
    spec = dataclasses.replace(spec, train=spec.train.model_copy(update={"patch": patch_size(spec)}))
    objectives = plan_objectives(spec)
    check_machine(spec, seat, runtime)
    with contextlib.ExitStack() as closer:
        stacks = open_stacks(spec, objectives, closer)
        check = closer.enter_context(
            claim_model(folder, spec, means.given, origin, overwrite=means.overwrite)
        )
        fresh = Record(
            fingerprints=fingerprints(spec, stacks),
            origin=origin.model.digest() if origin else None,
            repairs=True,
        )
        in_place = origin is not None and origin.folder.samefile(folder)
        place, saved = find_place(folder, fresh, in_place=in_place, overwrite=means.overwrite)
        record = saved or fresh
        if place != folder:
            log.info("%s stays until this run has finished. To resume it, leave out --overwrite.", folder)
        if saved and saved.judged == saved.step and share_done(spec.train, saved.step, saved.seconds) == 1:
            log.info(
                "%s has had %d steps already. Raise --steps or --minutes to train on.", folder, saved.step
            )
        else:
            with _whole_team(means) as team:
                order_run(team, spec, place, record)
                network = build_network(spec.graph, runtime, seed=spec.train.seed)
                learner = Learner(network, objectives, spec.train, team)
                kept = resume(learner, place, saved) if saved else begin(learner, spec, origin)
                data = load_data(spec, objectives, stacks, seat, means.progress, repair=record.repairs)
                check()
                assemble_run(kept, spec, learner, data, place, record).train(means.progress)
        if place != folder:
            check()
            replace_model(folder, place)
    return record


def _whole_team(means: _Means) -> contextlib.AbstractContextManager[ProcessGroup]:
    """Local workers start only now, so that a refusal or a finished run does not wait for them."""
    seat, runtime = means.seat, means.seat.share(means.runtime)
    if seat.size > 1:
        log.info("Training on %d workers. Threads for each here: %d.", seat.size, runtime.threads)
    if seat.size == means.team.size:
        return contextlib.nullcontext(means.team)
    return local_team(seat, means.runtime)
