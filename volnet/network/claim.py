"""Take a model's folder for writing, unless an input or a file of the user's would be lost."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from volnet.errors import InputError
from volnet.files.atomic import DRAFT
from volnet.files.locks import BusyError, exclusive
from volnet.files.paths import file_id
from volnet.network.folder import INCOMING, READY, read_file
from volnet.network.manifest import MANIFEST, SPEC, WEIGHTS, is_model, read_manifest
from volnet.volumes import Name
from volnet.volumes.inputs import input_paths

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


def _check(
    folder: Path, names: list[str], unlisted: Mapping[str, Callable[[Path], bool]], inputs: list[Path]
) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a model is a folder. Choose another --out.")
    listed = _listed(folder)
    written = {file_id(folder / name) for name in (*names, *unlisted, *(listed or ()))}
    if clash := next((path for path in inputs if file_id(path) in written), None):
        raise InputError(f"The output {folder} would replace the input {clash}. Choose another --out.")
    if _is_our_model(folder):
        own = names if listed is None else [MANIFEST, SPEC, WEIGHTS, *listed]
        what = f"{folder} holds a file that volnet did not write, and"
    else:
        own, what = [], f"{folder} is no model, yet"
    taken = [name for name in names if name not in own and (folder / name).exists()]
    taken += [
        name for name, is_ours in unlisted.items() if (folder / name).exists() and not is_ours(folder / name)
    ]
    taken += [name for name in (INCOMING, READY) if not holds_only(folder / name, [*names, *own])]
    if taken:
        raise InputError(f"{what} its {taken[0]} would be replaced. Move that, or choose another --out.")


def holds_only(folder: Path, names: Iterable[str]) -> bool:
    """Whether nothing but files of these names would go with `folder`."""
    if not folder.is_dir():
        return not folder.exists()
    return {path.name for path in folder.iterdir() if not path.name.endswith((DRAFT, ".draft"))} <= set(names)


@contextlib.contextmanager
def claim_folder(
    folder: Path,
    also_writes: Iterable[str] = (),
    *,
    inputs: Iterable[Name | None] = (),
    unlisted: Mapping[str, Callable[[Path], bool]] | None = None,
) -> Iterator[Callable[[], None]]:
    """Make and lock a model's folder. If it was new and nothing came of it, it is removed again.

    `also_writes` are the model's extra files. `unlisted` has those that its manifest leaves out, each with a
    test of whether volnet wrote it. The function that is yielded checks again, before a late write.
    """
    names, read = [MANIFEST, SPEC, WEIGHTS, *also_writes], input_paths(inputs)

    def check() -> None:
        _check(folder, names, unlisted or {}, read)

    check()
    new = not folder.exists()
    with contextlib.ExitStack() as stack:
        if new:
            stack.callback(_remove_if_empty, folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(exclusive(folder / LOCK, folder))
        except BusyError as busy:
            raise InputError(f"Another job is writing {folder}. {busy.remedy('--out')}") from None
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
        yield check


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
