"""A model's folder as the output of training, with the run's record, log and report beside the model."""

import contextlib
import hashlib
import shutil
from pathlib import Path
from typing import Any

from volnet.errors import InputError
from volnet.files.atomic import saving
from volnet.files.output_file import holds
from volnet.files.paths import is_within
from volnet.files.recipe import Recipe, Stamp, fingerprint
from volnet.jobs.output import FOREIGN
from volnet.network.folder import INCOMING, READY, read_file
from volnet.network.manifest import MANIFEST, SPEC, WEIGHTS, is_model, read_manifest
from volnet.network.model import Model, read_extra, read_model, write_model
from volnet.network.output import LOCK, ModelOutput, holds_only, model_files
from volnet.report.files import drawn_by_volnet
from volnet.spec.dump import dump_spec, network_section
from volnet.spec.load import Spec
from volnet.training.data.model_labels import MODEL_LABELS
from volnet.training.dataset import Dataset, volume_names
from volnet.training.overrides import Origin
from volnet.training.record import FORMAT, LOG, RECORD, STATE, Record, read_record
from volnet.training.reporting.reporter import REPORT
from volnet.volumes import Name
from volnet.volumes.freshness import sample_digest
from volnet.volumes.partial import Partial

REVISION = 1
_ORIGIN = "starting model"
# With --overwrite, a run grows here, inside the model that it replaces once it is whole.
REPLACEMENT = ".replacement"
# In there, this says which model was given up, so that the run can be resumed without --overwrite.
_REPLACES = "replaces"
# For sparse labels, a 2D net is trained here first. The record of the run that waits for it lies beside it.
TEACHER, _WAITING = ".teacher", "waiting.json"
_EXTRA_FILES = (RECORD, STATE, MODEL_LABELS)
_RUN_FILES = (MANIFEST, SPEC, WEIGHTS, INCOMING, READY, *_EXTRA_FILES, LOG, REPORT)


def write_untrained(folder: Path, model: Model, origin: Origin, *, overwrite: bool) -> None:
    """Write a model that has seen no data, and so has no run to resume."""
    recipe, files = _untrained_recipe(model), _files_at_stake(folder, model.spec, origin, overwrite)
    output = ModelOutput(
        folder, recipe, lambda path: _untrained_recipe(read_model(path)).stamp, overwrite=overwrite, **files
    )
    with output.hold():
        if not output.finished:
            write_model(folder, model)
            for stale in (LOG, REPORT):
                (folder / stale).unlink(missing_ok=True)


class RunOutput(ModelOutput):
    """It counts as `finished` from the first save, since a run whose budget is raised goes on in place."""

    foreign = f"holds a model that was not trained here, or has lost its {RECORD}"

    def __init__(self, folder: Path, dataset: Dataset, origin: Origin, *, overwrite: bool) -> None:
        files = _files_at_stake(folder, dataset.spec, origin, overwrite)
        self._dataset, self._in_place = dataset, origin.is_model_in(folder)
        self._planned_minutes = origin.planned_minutes
        saved = read_record(folder) if self._in_place else None
        self._origin = saved.origin if saved else origin.model.digest() if origin.model else None
        recipe = _training_recipe(dataset, self._origin)
        super().__init__(folder, recipe, self._stamp, overwrite=overwrite, **files)
        self.remedy = (
            f"Choose another --out{'' if self._in_place else ', or replace it with --overwrite'}. "
            f"To go on from its weights, add the new options to: volnet train {folder} --out NEW"
        )

    def signature(self) -> str:
        return hashlib.sha256(read_file(self.folder, MANIFEST)).hexdigest()

    def unfinished(self) -> Partial | None:
        replacement = self.folder / REPLACEMENT
        with contextlib.suppress(InputError, FileNotFoundError):  # a damaged one counts as none
            if not self._in_place and holds(replacement / _REPLACES, self.signature().encode()):
                stamp = self._stamp(replacement) if is_model(replacement) else _waiting_stamp(replacement)
                return Partial(stamp or FOREIGN, replaces=self.signature())
        if not is_model(self.folder) and (stamp := _waiting_stamp(self.folder)):
            return Partial(stamp, begun=is_model(self.folder / TEACHER))
        return None

    def _stamp(self, folder: Path) -> Stamp | None:
        if record := read_record(folder):
            return _stored_stamp(record, self.recipe, self._dataset)
        return None if self._in_place and not _has_run(folder) else FOREIGN

    @property
    def place(self) -> Path:
        """The folder that the run is saved in."""
        return self.folder / REPLACEMENT if self.replaces else self.folder

    @property
    def has_checkpoint(self) -> bool:
        return bool(self.finished or self.resumed) and is_model(self.place)

    def open_record(self) -> Record:
        """That of the run to resume, or else a new one."""
        if self.has_checkpoint and (saved := read_record(self.place)):
            return saved.model_copy(update={"volnet_training": FORMAT.version, "recipe": self.recipe.stamp})
        if self.replaces and not self.resumed:
            shutil.rmtree(self.place, ignore_errors=True)
            with saving(self.place / _REPLACES) as file:
                file.write(self.replaces.encode())
        return Record(recipe=self.recipe.stamp, origin=self._origin, planned_minutes=self._planned_minutes)

    def open_teacher(self, record: Record) -> Path:
        """The folder of the 2D net that the run waits for. One of another run is given up."""
        folder = self.place / TEACHER
        if _waiting_stamp(self.place) != record.recipe or self.overwrite:
            self.remove_teacher()
            with saving(folder / _WAITING) as file:
                file.write(record.model_dump_json().encode())
        return folder

    def remove_teacher(self) -> None:
        (self.place / TEACHER / _WAITING).unlink(missing_ok=True)  # first, so that no remains are resumed
        shutil.rmtree(self.place / TEACHER, ignore_errors=True)

    def commit(self) -> None:
        """Put a finished run in the place of the model that `--overwrite` gives up."""
        folder, place = self.folder, self.place
        self.check()
        files = {name: content for name in _EXTRA_FILES if (content := read_extra(place, name))}
        with saving(folder / LOG) as file:
            file.write((place / LOG).read_bytes())
            write_model(folder, read_model(place), files)
        (folder / REPORT).unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):  # a run goes on even if it cannot write its report
            (place / REPORT).replace(folder / REPORT)
        shutil.rmtree(folder / TEACHER, ignore_errors=True)
        shutil.rmtree(place)


def _waiting_stamp(place: Path) -> Stamp | None:
    path = place / TEACHER / _WAITING
    with contextlib.suppress(InputError, FileNotFoundError):  # a damaged one counts as none
        return FORMAT.read(path.read_bytes(), path, Record.model_validate).recipe
    return None


def _files_at_stake(folder: Path, spec: Spec, origin: Origin, overwrite: bool) -> dict[str, Any]:
    """What a run reads and writes, as the arguments of `ModelOutput`."""
    inputs: list[Name] = [*volume_names(spec)]
    if not origin.is_model_in(folder):
        inputs += model_files(origin.path) if origin.model else [origin.path] * (not origin.is_planned)
        if overwrite and spec.train.start_from:
            inputs += model_files(spec.train.start_from)
    elif overwrite:
        raise InputError(
            f"The output {folder} is also the input, whose weights --overwrite would give up. "
            "Leave that out to train it on, or choose another --out."
        )
    if origin.model and is_within(origin.path, folder / REPLACEMENT):
        inputs.append(folder / REPLACEMENT)
    unlisted = {
        LOG: lambda path: _has_run(folder) or (is_model(folder) and drawn_by_volnet(folder / REPORT)),
        REPORT: lambda path: drawn_by_volnet(path) or not path.is_file(),
        REPLACEMENT: lambda path: holds_only(path, (*_RUN_FILES, _REPLACES, TEACHER)),
        TEACHER: lambda path: holds_only(path, (*_RUN_FILES, _WAITING, LOCK)),
    }
    return {"inputs": inputs, "extra_files": _EXTRA_FILES, "unlisted": unlisted}


def _has_run(folder: Path) -> bool:
    """Whether the model was trained here, or is too damaged to say that it was not."""
    with contextlib.suppress(InputError):
        return is_model(folder) and RECORD in read_manifest(folder).files
    return True


def _training_recipe(dataset: Dataset, origin: str | None) -> Recipe:
    """What shapes the weights, without the keys that have their defaults. `origin` is as in the record.

    The budget does not count, nor do the engine, device and threads.
    """
    # The stored volumes, since labels are slow to read as codes.
    sampled = sample_digest(stored for each in dataset.volumes for stored in each.sources())
    values = _values(dataset.spec, exclude_defaults=True)
    values["data"] = values["data"], [each.identity() for each in dataset.volumes]
    return Recipe("train", REVISION, {"content of the data": sampled or None, _ORIGIN: origin}, values)


def _untrained_recipe(model: Model) -> Recipe:
    return Recipe("train", REVISION, values={"set of weights": model.digest(), "spec": dump_spec(model.spec)})


def _stored_stamp(record: Record, recipe: Recipe, dataset: Dataset) -> Stamp:
    """A record's stamp. Of version 1's digests, those that fit this dataset become the recipe's own."""
    if record.volnet_training > 1:
        return record.recipe
    values, stored = _values(dataset.spec), record.recipe.parts
    volumes = [(*stack.images.values(), *stack.codes.values()) for stack in dataset.stacks]
    digests = {name: fingerprint(value) for name, value in values.items()}
    digests["data"] = fingerprint(values["data"], [[each.identity() for each in some] for some in volumes])
    changed = {name: "other" for name in (*stored, *recipe.values) if stored.get(name) != digests.get(name)}
    return Recipe("train", 1, {**recipe.inputs, _ORIGIN: record.origin}, {**recipe.values, **changed}).stamp


def _values(spec: Spec, *, exclude_defaults: bool = False) -> dict[str, Any]:
    def dump(section: Any, exclude: Any = None) -> dict[str, Any]:
        return section.model_dump(mode="json", exclude=exclude, exclude_defaults=exclude_defaults)

    # Neither the volumes' names nor insisting shapes anything.
    insisting = {"__all__": {"trust_labels"}}
    data = dump(
        spec.data.renamed(lambda name: ""),
        {"train": insisting, "validation": insisting, "mixed_voxel_sizes": True},
    )
    values = {"net": network_section(spec.graph), "data": data, "target": dump(spec.target)}
    return values | {f"train.{key}": value for key, value in dump(spec.train, {"steps", "minutes"}).items()}
