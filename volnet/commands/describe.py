"""`volnet describe`: what a spec, a model or a volume holds."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from volnet.errors import InputError
from volnet.files.recipe import plain
from volnet.geometry import Triple, parse_triple
from volnet.jobs.status import volume_status
from volnet.network.manifest import is_model
from volnet.options import Options, option, takes
from volnet.progress import Progress, silent
from volnet.volumes import Name, ReadOptions


@dataclass(frozen=True)
class DescribeOptions(Options):
    patch: Triple | None = option(
        None, "The output size to show shapes for.  [default: the spec's]", parse_triple, "Z,Y,X"
    )
    overrides: tuple[str, ...] = option(
        (), "Change a value of the spec.", tuple, "KEY=VALUE", flag="--set", repeated=True
    )
    dot: bool = option(False, "Give the net as a Graphviz graph.")
    reading: ReadOptions = ReadOptions()


@takes(DescribeOptions)
def describe(name: Name, *, options: DescribeOptions, progress: Progress = silent) -> dict[str, Any]:
    """The facts about a spec, a model or a volume, as `--json` prints them. A net's graph is under "dot"."""
    model = is_model(name) or Path(name).name in ("model.json", "weights.safetensors")
    if not model and not _is_spec(str(name)):
        if options.dot or options.patch or options.overrides:
            raise InputError(f'--dot, --patch and --set are for nets, and "{name}" is not a spec or a model.')
        return plain(volume_status(name, options.reading, progress))
    if options.reading.given():
        raise InputError(
            f'--voxel-size, --axes and --input-dtype are for volumes, and "{name}" is a net. Leave them out.'
        )

    from volnet.spec.load import load_spec
    from volnet.spec.summary import summarise, to_dot

    spec, stored = _read_model(name, options) if model else (load_spec(name, options.overrides), {})
    facts = {"kind": "model" if model else "spec"} | summarise(spec, options.patch) | stored
    return plain(facts | ({"dot": to_dot(spec, options.patch)} if options.dot else {}))


def _read_model(name: Name, options: DescribeOptions) -> tuple[Any, dict[str, Any]]:
    """Its spec, and what it stores besides."""
    from volnet.network.model import read_model

    model = read_model(name, options.overrides)
    return model.spec, {
        "normalization": {node: each.model_dump(mode="json") for node, each in model.normalization.items()},
        "repaired_inputs": list(model.images),
        "voxel_size": model.voxel_size,
        "edge": model.edge,
        "output_attributes": model.outputs,
        "engines": model.engines,
    }


def _is_spec(name: str) -> bool:
    """By its extension; as a bare word that names no volume; or as a text file with a `network` key."""
    path = Path(name)
    if path.suffix.lower() in (".yaml", ".yml", ".znn"):
        return True
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return bool(re.search(rb"(?m)^network:", file.read(2**16)))
        if re.fullmatch(r"[\w-]+", name):
            from volnet.spec.load import shipped_specs

            return name.lower() in shipped_specs() or not path.exists()
    return False
