"""Where an input's voxels and description really lie, so that no output takes their place."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from volnet.errors import InputError
from volnet.files.paths import file_id, is_same, is_within, real_path
from volnet.volumes import AS_STATED, Name, Volume, VolumeName, open_volume, parse_name
from volnet.volumes.formats import NO_FORMAT, Format, metadata_files
from volnet.volumes.formats.slice_names import numbered_pictures, pictures_of
from volnet.volumes.names import format_of_folder, format_of_suffix
from volnet.volumes.partial import DEFAULT_DATASET, place_of
from volnet.volumes.source import StoredVolume

_SIDE_FILES = (".json", ".volnet.json", ".size")


@dataclass(frozen=True)
class Input:
    """`dataset` is the array that the name led to in its file or store. A plain file has no `format`."""

    name: VolumeName
    format: Format = NO_FORMAT
    dataset: str | None = None


def inputs_of(volumes: Iterable[Volume]) -> list[Input]:
    stored = [each for volume in volumes for each in volume.sources() if isinstance(each, StoredVolume)]
    return [Input(each.stored_as, each.format, each.source.dataset) for each in stored]


def inputs_named(names: Iterable[Name | None], output: Name | None = None) -> list[Input]:
    """Volumes or plain files. A name that is None or wrong is left out: whoever opens it will say so."""
    inputs = []
    for name in filter(None, names):
        with contextlib.suppress(InputError, OSError):
            inputs.append(Input(parsed := parse_name(name)))
            if _may_hold_several(parsed):
                with open_volume(name, AS_STATED.secondary(), output=output) as volume:
                    inputs[-1:] = inputs_of([volume])
    return inputs


def _may_hold_several(name: VolumeName) -> bool:
    import h5py

    return not name.remote and bool(format_of_folder(name.path) or h5py.is_hdf5(name.path))


def input_paths(names: Iterable[Name | None]) -> list[Path]:
    """The files and folders that these volumes, or plain files, are read from."""
    return [path for each in inputs_named(names) for path in _places(each, set())]


def _places(input: Input, datasets: set[object]) -> list[Path]:
    """Its files, or the folders of its store. Any HDF5 datasets that it reads are added to `datasets`."""
    name, path = input.name, input.name.path
    if name.remote:
        return []
    if input.format.is_store or format_of_folder(path):
        above = [real_path(path).parent / file for file in metadata_files()]  # it may be one level
        return [real_path(place_of(name) + (input.dataset or "")), path, *filter(Path.is_file, above)]
    if name.is_glob or path.is_dir():
        return [*(numbered_pictures(name) or pictures_of(name)), Path(place_of(name), "volnet.json")]
    beside = [Path(f"{each}{ending}") for each in (path, real_path(path)) for ending in _SIDE_FILES]
    beside += (format_of_suffix(path.name) or input.format).side_files(path)
    linked = _follow(path, input.dataset or DEFAULT_DATASET, datasets) if input.format.has_datasets else ()
    return [path, *filter(os.path.isfile, [*beside, path.with_suffix(".xml")]), *linked]


def _follow(path: Path, name: str, datasets: set[object], *, sources: bool = True) -> Iterator[Path]:
    """The files of the HDF5 dataset that a name leads to, and with `sources` of those it has voxels from."""
    import h5py

    from volnet.volumes.formats.hdf5_file import open_file

    with contextlib.suppress(InputError, OSError, KeyError, RuntimeError), open_file(path) as file:
        if isinstance(link := file.get(name, getlink=True), h5py.ExternalLink):
            yield real_path(path).parent / link.filename
        if not isinstance(dataset := file[name], h5py.Dataset):
            return
        home = Path(dataset.file.filename)
        if (address := (file_id(home), h5py.h5o.get_info(dataset.id).addr)) in datasets:
            return
        datasets.add(address)
        yield home
        folders = (home.parent, real_path(home).parent, Path())  # where HDF5 looks for another file
        yield from (folder / part[0] for part in dataset.external or () for folder in folders)
        parts = dataset.virtual_sources() if sources and dataset.is_virtual else ()
        for other, inside in {(part.file_name, part.dset_name) for part in parts}:
            for found in {home} if other == "." else {real_path(folder / other) for folder in folders}:
                yield from _follow(found, inside, datasets)


def refuse_inputs(
    target: VolumeName, format: Format, replaced: Sequence[Path], inputs: Iterable[Input]
) -> None:
    """Refuse an output that is an input, or lies in or around one. `replaced` are the files that would go."""
    here, lost = Path(place_of(target)), set(map(file_id, replaced))
    if format.has_datasets:  # only the dataset itself would go, which is noted in `lost`
        list(_follow(target.path, target.dataset or DEFAULT_DATASET, lost, sources=False))
    for input in inputs:
        if target.remote or input.name.remote:
            there = Path(place_of(input.name) + (input.dataset or ""))
            clash = there.is_relative_to(here) or here.is_relative_to(there)
        else:
            paths = _places(input, datasets := set[object]())
            clash = not lost.isdisjoint([*map(file_id, paths), *datasets])
            if format.file_per_section and (input.format.file_per_section or input.format.may_be_slice):
                clash |= is_same(paths[0].parent, here)
            if format.is_store:
                clash |= any(real_path(path).is_relative_to(here) for path in paths)
                clash |= is_within(paths[0], here)
            if input.format.has_groups or (input.format is format and format.is_store):
                clash |= is_within(here, paths[0])
        if clash:
            raise InputError(
                f"The output {target} is also the input {input.name}. Give the output another name."
            )
