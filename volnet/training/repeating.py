"""What a command does with the model that its folder already holds: resume, refuse or replace it."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from volnet.errors import InputError
from volnet.network.manifest import is_model
from volnet.network.model import Model, read_extra, read_model, write_model
from volnet.spec.dump import dump_spec, network_section
from volnet.spec.load import Spec
from volnet.training.record import LOG, RECORD, STATE, Record, read_record
from volnet.training.reporting import REPORT
from volnet.training.schedule import step_limit
from volnet.training.stacks import Stack
from volnet.volumes import fingerprint

# With --overwrite, a run grows here, inside the model that it replaces once it is whole.
REPLACEMENT = ".replacement"


def fingerprints(spec: Spec, stacks: Sequence[Stack]) -> dict[str, str]:
    """What shapes the weights. The budget does not count, nor do the engine, device and threads."""
    unnamed = spec.data.recipe()
    identities = [[each.identity() for each in (*s.images.values(), *s.codes.values())] for s in stacks]
    return {
        "net": fingerprint(network_section(spec.graph)),
        "data": fingerprint(unnamed, identities),
        "target": fingerprint(spec.target.model_dump(mode="json")),
    } | {
        f"train.{key}": fingerprint(value)
        for key, value in spec.train.model_dump(mode="json", exclude={"steps", "minutes"}).items()
    }


def find_place(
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


def replace_model(folder: Path, finished: Path) -> None:
    """Put a finished run in the place of the model that `--overwrite` gives up."""
    files = {name: read_extra(finished, name) or b"" for name in (RECORD, STATE)}
    shutil.copyfile(finished / LOG, staged := folder / f".{LOG}")
    write_model(folder, read_model(finished), files)
    staged.replace(folder / LOG)
    (folder / REPORT).unlink(missing_ok=True)
    with contextlib.suppress(FileNotFoundError):  # a run goes on even if it cannot write its report
        (finished / REPORT).replace(folder / REPORT)
    shutil.rmtree(finished)


def write_untrained(folder: Path, model: Model, *, overwrite: bool) -> None:
    """Write a model that has seen no data, and so has no run to resume."""
    if is_model(folder) and not overwrite:
        present = read_model(folder)
        if (present.digest(), dump_spec(present.spec)) == (model.digest(), dump_spec(model.spec)):
            return
        raise InputError(
            f"{folder} holds another model. Choose another --out, or replace it with --overwrite."
        )
    write_model(folder, model)
    for stale in (LOG, REPORT):
        (folder / stale).unlink(missing_ok=True)
