"""From a name to an output that this process may write: check it, and lock it."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from volnet.errors import InputError
from volnet.files.paths import is_within
from volnet.files.recipe import Recipe
from volnet.volumes import formats, volume
from volnet.volumes.freshness import with_samples
from volnet.volumes.inputs import inputs_named, inputs_of, refuse_inputs
from volnet.volumes.names import Name, VolumeName, output_format, parse_name
from volnet.volumes.options import AS_USUAL, WriteOptions
from volnet.volumes.output import Output
from volnet.volumes.partial import point_to_job
from volnet.volumes.volume import Volume, VolumeInfo

_STORAGE_OPTIONS = ("chunks", "compression", "pyramid", "zarr_format", "zarr_shards")


@contextlib.contextmanager
def open_output(
    name: Name,
    info: VolumeInfo,
    *,
    recipe: Recipe | None = None,
    fingerprint: str = "",
    inputs: Sequence[Volume] = (),
    protected: Sequence[Name | None] = (),
    options: WriteOptions = AS_USUAL,
) -> Iterator[Output]:
    """Lock an output, refusing before any work one that cannot or may not be written.

    `fingerprint` stands for the options that shape the result; the identities of `inputs` and the storage
    options are added to it. `protected` names whatever else is read, and so must not be replaced.
    """
    with holding(
        name_output(name, info, recipe or unnamed(fingerprint, inputs), options, protected)
    ) as output:
        output.start(info)
        yield output


def unnamed(key: str, inputs: Sequence[Volume]) -> Recipe:
    return Recipe("", 1, {f"input {i}": each for i, each in enumerate(inputs)}, {"options": key}, key)


def name_output(
    name: Name,
    info: VolumeInfo,
    recipe: Recipe,
    options: WriteOptions,
    protected: Sequence[Name | None] = (),
) -> Output:
    """An output whose name and options are sound. Nothing on the disk is changed."""
    inputs = [each for each in recipe.inputs.values() if isinstance(each, Volume)]
    format, target = output_format(name), parse_name(name)
    writer = formats.writer(format, target, options)
    read = [*inputs_of(inputs), *inputs_named(protected, name)]
    refuse_inputs(target, format, writer.replaced(), read)
    if (
        format in formats.STORES
        and options.scratch
        and is_within(Path(options.scratch).expanduser(), writer.path)
    ):
        raise InputError(f"--scratch {options.scratch} lies inside the output {target}. Give another.")
    storage = {key: getattr(options, key) for key in _STORAGE_OPTIONS}
    for key, value in storage.items():
        if key not in writer.accepts and value != getattr(AS_USUAL, key) and value != "none":
            raise InputError(
                f"{target}: --{key.replace('_', '-')} does not apply to {writer.title}. Leave it out, "
                "or write .zarr."
            )
    writer.storable(info)
    whole = volume.fingerprint(
        recipe.version_1 or recipe.stamp.fingerprint, [each.identity() for each in inputs], storage
    )
    output = Output(target, format, writer, with_samples(whole, inputs))
    output.inputs = read
    output.ome_origin = next((each.info.ome_origin for each in inputs if each.info.ome_origin), None)
    return output


@contextlib.contextmanager
def holding(output: Output) -> Iterator[Output]:
    """Keep every other job off an output."""
    with contextlib.ExitStack() as stack:
        if make_way(output):
            stack.enter_context(output.locked())
            output.settle()
            stack.callback(output.leave)
        yield output


def make_way(output: Output) -> bool:
    """Make the folders that an output needs. False says that it is finished, in a read-only one."""
    scratch = output.options.scratch
    try:
        for place in filter(None, (output.folder.parent, scratch and Path(scratch).expanduser())):
            _make_writable(Path(place), output.target)
    except InputError:
        if output.anew or not (output.folder.parent.is_dir() and output.is_made()):
            raise
        output.keep()
        return False
    if output.target.remote:
        point_to_job(output.target, output.folder)
    return True


def _make_writable(folder: Path, name: VolumeName) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "Not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"{name} cannot be written: {folder}: {cause}. Choose another place.") from error
