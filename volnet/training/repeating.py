"""What a command does with the model that its folder already holds: resume, refuse or replace it."""

import contextlib
import hashlib
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from volnet.errors import InputError
from volnet.files.atomic import saving
from volnet.files.output_file import holds
from volnet.files.paths import is_same, is_within
from volnet.network.claim import claim_folder, holds_only, model_files
from volnet.network.folder import INCOMING, READY, read_file
from volnet.network.manifest import MANIFEST, SPEC, WEIGHTS, is_model, read_manifest
from volnet.network.model import Model, read_extra, read_model, write_model
from volnet.report.files import drawn_by_volnet
from volnet.spec.dump import dump_spec, network_section
from volnet.spec.load import Spec
from volnet.training.data.stacks import Stack
from volnet.training.record import LOG, RECORD, STATE, Record, read_record
from volnet.training.reporting.reporter import REPORT
from volnet.training.request import Origin
from volnet.volumes import Name, fingerprint
from volnet.volumes.freshness import sample_digest

# With --overwrite, a run grows here, inside the model that it replaces once it is whole.
REPLACEMENT = ".replacement"
# In there, this says which model was given up, so that the run can be resumed without --overwrite.
_REPLACES = "replaces"
_RUN_FILES = (RECORD, STATE, LOG, REPORT, _REPLACES)


def fingerprints(spec: Spec, stacks: Sequence[Stack]) -> dict[str, str]:
    """What shapes the weights. The budget does not count, nor do the engine, device and threads."""
    unnamed = spec.data.recipe()
    volumes = [[*stack.images.values(), *stack.codes.values()] for stack in stacks]
    identities = [[each.identity() for each in of_stack] for of_stack in volumes]
    # The stored volumes, since labels are slow to read as codes.
    sampled = sample_digest(stored for of_stack in volumes for each in of_stack for stored in each.sources())
    return (
        ({"content of the data": sampled} if sampled else {})
        | {
            "net": fingerprint(network_section(spec.graph)),
            "data": fingerprint(unnamed, identities),
            "target": fingerprint(spec.target.model_dump(mode="json")),
        }
        | {
            f"train.{key}": fingerprint(value)
            for key, value in spec.train.model_dump(mode="json", exclude={"steps", "minutes"}).items()
        }
    )


def volume_names(spec: Spec) -> list[str]:
    names: list[str] = []
    spec.data.renamed(lambda name: names.append(name) or name)  # type: ignore[func-returns-value]
    return names


def claim_model(
    folder: Path, spec: Spec, given: Name, origin: Origin | None, *, overwrite: bool
) -> AbstractContextManager[Callable[[], None]]:
    """Lock the folder of a run, as `claim_folder` does. `given` named its spec, or its `origin`."""
    inputs: list[Name] = [*volume_names(spec)]
    if origin and is_same(origin.folder, folder):
        if overwrite:
            raise InputError(
                f"The output {folder} is also the input, whose weights --overwrite would give up. "
                "Leave that out to train it on, or choose another --out."
            )
    else:
        inputs += model_files(origin.folder) if origin else [given]
        if overwrite and spec.train.start_from:
            inputs += model_files(spec.train.start_from)
    unlisted = {
        LOG: lambda path: _has_run(folder) or (is_model(folder) and drawn_by_volnet(folder / REPORT)),
        REPORT: lambda path: drawn_by_volnet(path) or not path.is_file(),
        REPLACEMENT: lambda path: holds_only(path, [MANIFEST, SPEC, WEIGHTS, INCOMING, READY, *_RUN_FILES]),
    }
    if origin and is_within(origin.folder, folder / REPLACEMENT):
        inputs.append(folder / REPLACEMENT)
    return claim_folder(folder, [RECORD, STATE], inputs=inputs, unlisted=unlisted)


def _has_run(folder: Path) -> bool:
    """Whether the model was trained here, or is too damaged to say that it was not."""
    with contextlib.suppress(InputError):
        return is_model(folder) and RECORD in read_manifest(folder).files
    return True


def _model_digest(folder: Path) -> bytes:
    return hashlib.sha256(read_file(folder, MANIFEST)).hexdigest().encode()


def find_place(folder: Path, fresh: Record, *, in_place: bool, overwrite: bool) -> tuple[Path, Record | None]:
    """The folder that the run is saved in, and the record there if the run resumes."""

    def differences(record: Record) -> list[str]:
        changed = [key for key, value in record.fingerprints.items() if fresh.fingerprints.get(key) != value]
        return changed + ["starting model"] * (record.origin != fresh.origin and not in_place)

    if not is_model(folder):
        return folder, None
    replacement = folder / REPLACEMENT
    if overwrite:
        shutil.rmtree(replacement, ignore_errors=True)
        with saving(replacement / _REPLACES) as file:
            file.write(_model_digest(folder))
        return replacement, None
    if not in_place and holds(replacement / _REPLACES, _model_digest(folder)):
        with contextlib.suppress(InputError):  # a damaged one counts as none
            if (record := read_record(replacement)) and not differences(record):
                return replacement, record
    remedy = "Choose another --out" + ", or replace it with --overwrite" * (not in_place)
    if (record := read_record(folder)) is None:
        if in_place and not _has_run(folder):
            return folder, None
        raise InputError(
            f"{folder} holds a model that was not trained here, or has lost its {RECORD}. {remedy}. "
            f"To train on from it: volnet train {folder} --out NEW"
        )
    if changed := differences(record):
        raise InputError(
            f"{folder} was trained with another {', '.join(changed)}. {remedy}. To go on from its weights, "
            f"add the new options to: volnet train {folder} --out NEW"
        )
    return folder, record


def replace_model(folder: Path, finished: Path) -> None:
    """Put a finished run in the place of the model that `--overwrite` gives up."""
    files = {name: read_extra(finished, name) or b"" for name in (RECORD, STATE)}
    with saving(folder / LOG) as log:
        log.write((finished / LOG).read_bytes())
        write_model(folder, read_model(finished), files)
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
