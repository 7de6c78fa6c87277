"""Train a spec into a model folder, or resume that."""

import contextlib
import dataclasses
import logging
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from volnet.errors import InputError
from volnet.geometry import Spacing
from volnet.network.build import find_device
from volnet.network.manifest import is_model
from volnet.network.model import read_extra, read_model, write_model
from volnet.network.runtime import Runtime
from volnet.progress import Progress, silent
from volnet.spec.dump import network_section
from volnet.spec.load import Spec
from volnet.training.assemble import assemble_run
from volnet.training.layout import check_memory, patch_size
from volnet.training.objectives import plan_objectives
from volnet.training.record import LOG, RECORD, STATE, Record, claim_folder, read_record
from volnet.training.request import Given, model_named, read_request
from volnet.training.schedule import share_done, step_limit
from volnet.training.stacks import Stack, open_stacks
from volnet.volumes import Name, fingerprint

# With --overwrite, a run grows here, inside the model that it replaces once it is whole.
REPLACEMENT = "replacement"

log = logging.getLogger(__name__)


def train(
    spec: Name,
    *,
    raw: Given | None = None,
    labels: Given | None = None,
    mask: Given | None = None,
    zero: str | None = None,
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

    Returns "model" (the folder), "steps" and "minutes" so far, "kept_step" (whose weights the model has),
    and their "validation" loss, thresholds and scores.
    """
    runtime = Runtime(engine, device, precision, threads)
    if find_device(device).type == "meta":
        raise InputError("The meta device holds no values, so it cannot train. Use cpu or cuda.")
    volumes = {"raw": raw, "labels": labels, "mask": mask, "zero": zero, "region": region}
    volumes |= {"voxel_size": voxel_size, "axes": axes, "input_dtype": input_dtype}
    source = model_named(spec, out)
    budget = {"steps": steps, "minutes": minutes, "seed": seed}
    asked, start = read_request(spec, source, volumes, budget, overrides)
    asked = dataclasses.replace(asked, train=asked.train.model_copy(update={"patch": patch_size(asked)}))
    objectives = plan_objectives(asked)
    if find_device(device).type == "cpu" and step_limit(asked.train) != 0:
        check_memory(asked)
    if out is None:
        out = source if source and read_record(source) else Path("runs", asked.name)
    folder = Path(out)
    in_place = source is not None and folder.resolve() == source.resolve()

    with contextlib.ExitStack() as closer:
        stacks = open_stacks(asked, objectives, closer)
        closer.enter_context(claim_folder(folder))
        fresh = Record(fingerprints=_fingerprints(asked, stacks), origin=start and start.digest())
        place, record = _find_place(folder, asked, fresh, in_place=in_place, overwrite=overwrite)
        if (
            record
            and record.judged == record.step
            and share_done(asked.train, record.step, record.seconds) == 1
        ):
            log.info(
                "%s has trained for %d steps already. Raise --steps or --minutes to go on.",
                folder,
                record.step,
            )
        else:
            origin = (source, start) if source and start else None
            run = assemble_run(
                asked, objectives, stacks, place, record or fresh, bool(record), origin, runtime, progress
            )
            run.train(progress)
            record = run.record
        if place != folder:
            _replace(folder, place)
    return {
        "model": str(folder),
        "steps": record.step,
        "minutes": record.seconds / 60,
        "kept_step": record.kept,
        "validation": record.validation or None,
    }


def _fingerprints(spec: Spec, stacks: Sequence[Stack]) -> dict[str, str]:
    """What shapes the weights. The budget does not count, nor do the engine, device and threads."""
    unnamed = spec.data.renamed(lambda name: "").model_dump(mode="json")
    identities = [[each.identity() for each in (*s.images.values(), *s.codes.values())] for s in stacks]
    return {
        "net": fingerprint(network_section(spec.graph)),
        "data": fingerprint(unnamed, identities),
        "target": fingerprint(spec.target.model_dump(mode="json")),
    } | {
        f"train.{key}": fingerprint(value)
        for key, value in spec.train.model_dump(mode="json", exclude={"steps", "minutes"}).items()
    }


def _find_place(
    folder: Path, spec: Spec, fresh: Record, *, in_place: bool, overwrite: bool
) -> tuple[Path, Record | None]:
    """The folder that the run is saved in, and the record there if the run resumes."""

    def differences(record: Record) -> list[str]:
        changed = [key for key, value in record.fingerprints.items() if fresh.fingerprints.get(key) != value]
        return changed + ["starting model"] * (record.origin != fresh.origin and not in_place)

    def resumable(place: Path) -> Record | None:
        with contextlib.suppress(InputError):  # a damaged model may be overwritten too
            record, limit = read_record(place), step_limit(spec.train)
            if record and not differences(record) and (limit is None or record.step <= limit):
                return record
        return None

    if not is_model(folder):
        return folder, None
    if overwrite:
        if record := resumable(folder):
            return folder, record
        return folder / REPLACEMENT, resumable(folder / REPLACEMENT)
    if (record := read_record(folder)) is None:
        if in_place:
            return folder, None
        raise InputError(
            f"{folder} holds a model that was not trained here. Choose another --out, or replace it with "
            f"--overwrite. To train on from it: volnet train {folder}"
        )
    if changed := differences(record):
        raise InputError(
            f"{folder} was trained with another {', '.join(changed)}. Choose another --out, or replace it "
            f"with --overwrite. To go on from its weights, add the new options to: volnet train {folder} "
            "--out NEW"
        )
    return folder, record


def _replace(folder: Path, finished: Path) -> None:
    files: Mapping[str, bytes] = {name: read_extra(finished, name) or b"" for name in (RECORD, STATE)}
    shutil.copyfile(finished / LOG, staged := folder / f".{LOG}")
    write_model(folder, read_model(finished), files)
    staged.replace(folder / LOG)
    shutil.rmtree(finished)
