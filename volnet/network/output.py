"""An output that is a model's folder. Neither an input nor a file of the user's is lost in writing it."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from volnet.errors import InputError
from volnet.files.atomic import DRAFT
from volnet.files.locks import exclusive
from volnet.files.paths import file_id
from volnet.files.recipe import Recipe, Stamp
from volnet.jobs.output import FOREIGN, Output
from volnet.network.folder import INCOMING, READY, read_file
from volnet.network.manifest import MANIFEST, SPEC, WEIGHTS, is_model, read_manifest
from volnet.network.model import Model, read_extra, write_model
from volnet.volumes import Name
from volnet.volumes.inputs import input_paths
from volnet.volumes.partial import Partial

MOMENTA, IMPORT = "momenta.safetensors", "import.json"
LOCK = ".volnet-lock"


def model_files(folder: Name) -> list[Path]:
    """The files that a model was written as."""
    return [Path(folder, name) for name in (MANIFEST, SPEC, WEIGHTS, *(_listed(Path(folder)) or ()))]


def _listed(folder: Path) -> list[str] | None:
    """The files in the model's manifest, or None if that is damaged or there is none."""
    with contextlib.suppress(InputError):
        return list(read_manifest(folder).files)
    return None


def _is_our_model(folder: Path) -> bool:
    """Other programs keep a model.json too. A damaged one of volnet's is known by the files beside it."""
    whole = (folder / SPEC).is_file() and (folder / WEIGHTS).is_file()
    return is_model(folder) and (whole or b'"volnet_model"' in read_file(folder, MANIFEST))


def holds_only(folder: Path, names: Iterable[str]) -> bool:
    """Whether nothing but files of these names would go with `folder`."""
    if not folder.is_dir():
        return not folder.exists()
    return {path.name for path in folder.iterdir() if not path.name.endswith((DRAFT, ".draft"))} <= set(names)


class ModelOutput(Output):
    """While it is held, and unless it is `finished`, the caller writes the model.

    `stamp_of` says what the model in a folder was made from, or gives None if it may be written over.
    `extra_files` are in the model's manifest. `unlisted` has those that are not, each with a test of whether
    volnet wrote it.
    """

    foreign = "holds another model"
    remedy = "Choose another --out, or replace it with --overwrite."

    def __init__(
        self,
        folder: Path,
        recipe: Recipe,
        stamp_of: Callable[[Path], Stamp | None],
        *,
        overwrite: bool,
        inputs: Iterable[Name | None] = (),
        extra_files: Iterable[str] = (),
        unlisted: Mapping[str, Callable[[Path], bool]] | None = None,
    ) -> None:
        super().__init__(str(folder), recipe, overwrite=overwrite)
        self.folder, self._stamp_of, self._inputs = folder, stamp_of, input_paths(inputs)
        self._files, self._unlisted = [MANIFEST, SPEC, WEIGHTS, *extra_files], unlisted or {}

    def unfinished(self) -> Partial | None:
        """A run that is to replace the model. After `hold`, it is `resumed` if it is this recipe's."""
        return None

    @contextlib.contextmanager
    def hold(self) -> Iterator[Self]:
        self.check()
        folder = self.folder
        with contextlib.ExitStack() as stack:
            if not folder.exists():
                stack.callback(_remove_if_empty, folder)
            try:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(exclusive(folder / LOCK, folder))
            except OSError as error:
                raise InputError(
                    f"Cannot write to {folder}: {error.strerror}. Choose another --out."
                ) from None
            self.resumed = self.decide(self.unfinished())
            yield self

    def published(self) -> Stamp | None:
        if not is_model(self.folder):
            return None
        return FOREIGN if self.overwrite else self._stamp_of(self.folder)  # a damaged one can be replaced

    def check(self) -> None:
        folder, names = self.folder, self._files
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, and a model is a folder. Choose another --out.")
        listed = _listed(folder)
        written = {file_id(folder / name) for name in (*names, *self._unlisted, *(listed or ()))}
        if clash := next((path for path in self._inputs if file_id(path) in written), None):
            raise InputError(f"The output {folder} would replace the input {clash}. Choose another --out.")
        if _is_our_model(folder):
            own = names if listed is None else [MANIFEST, SPEC, WEIGHTS, *listed]
            what = f"{folder} holds a file that volnet did not write, and"
        else:
            own, what = [], f"{folder} is no model, yet"
        taken = [name for name in names if name not in own and (folder / name).exists()]
        for name, is_ours in self._unlisted.items():
            if (folder / name).exists() and not is_ours(folder / name):
                taken.append(name)
        taken += [name for name in (INCOMING, READY) if not holds_only(folder / name, [*names, *own])]
        if taken:
            raise InputError(f"{what} its {taken[0]} would be replaced. Move that, or choose another --out.")


def write_import(
    folder: Path,
    model: Model,
    recipe: Recipe,
    inputs: Iterable[Name | None],
    *,
    overwrite: bool,
    files: Mapping[str, bytes] = {},
    notes: Mapping[str, Any] = {},
) -> bool:
    """Write an imported model with its record, which holds any `notes`. False if it was there already."""

    def stamp_of(folder: Path) -> Stamp:
        stored = json.loads(read_extra(folder, IMPORT) or "{}")
        return Stamp(stored.get("fingerprint", ""), stored.get("parts", {}))

    record = json.dumps({**vars(recipe.stamp), **notes}, indent=2) + "\n"
    output = ModelOutput(
        folder, recipe, stamp_of, overwrite=overwrite, inputs=inputs, extra_files=[MOMENTA, IMPORT]
    )
    with output.hold():
        if not output.finished:
            write_model(folder, model, {**files, IMPORT: record.encode()})
    return not output.finished


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
