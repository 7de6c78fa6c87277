"""`volnet describe`: what a spec, model, volume or graph holds, and how far an unfinished output is."""

import contextlib
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.files.recipe import plain
from volnet.geometry import Triple, parse_triple
from volnet.jobs.watching import job_facts
from volnet.network.manifest import is_model
from volnet.options import Options, option, takes
from volnet.progress import Progress, Update, silent
from volnet.segmentation.graph_folder import SavedGraph, is_folder_name
from volnet.volumes import Name, ReadOptions, Volume, VolumeInfo, open_volume, parse_name
from volnet.volumes.cutting import pieces, read_samples, samples
from volnet.volumes.kinds import likely_kind
from volnet.volumes.partial import UnfinishedError, find_job, job_folder, read_partial
from volnet.volumes.source import ChannelsLastError
from volnet.volumes.views import as_image, seems_grey

log = logging.getLogger(__name__)

SCANNED_BYTES = 512 << 20  # a larger volume's range comes from a sample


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
    """The facts about a spec, model, volume or saved graph, as `--json` prints them.

    A net's Graphviz text is under "dot".
    """
    with contextlib.suppress(InputError, OSError):  # it need not be the name of an output
        if (job := read_partial(job_folder(parse_name(name)))) and not job.info:  # a table, or meshes
            return plain({"name": str(name), **job_facts(job)})
    model = is_model(name) or Path(name).name in ("model.json", "weights.safetensors")
    if not model and not _is_spec(str(name)):
        if options.dot or options.patch or options.overrides:
            raise InputError(f'--dot, --patch and --set are for nets, and "{name}" is not a spec or a model.')
        if is_folder_name(name):
            return plain({"name": str(name), **SavedGraph(name).summary(), "finished": True})
        return plain(_volume_facts(name, options.reading, progress))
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


def _volume_facts(name: Name, options: ReadOptions, progress: Progress) -> dict[str, Any]:
    try:
        volume = open_volume(name, options)
    except ChannelsLastError as doubt:
        log.warning(doubt)
        return _volume_facts(name, replace(options, axes="czyx"), progress)
    except UnfinishedError as unfinished:
        job = unfinished.job
        assert job.info
        return {"name": str(name), **_layout(job.info), **job_facts(job)}
    replacement = find_job(parse_name(name))
    with volume:
        image = as_image(volume) if seems_grey(volume) else volume
        return {
            "name": volume.name,
            "format": volume.format.name,
            **_layout(volume.info),
            "finished": True,
            "kind": likely_kind(image.info, read_samples(image)),
            **_values(volume, progress),
            "next_stage": None,
            "state": "finished",
            "replacement": replacement and job_facts(replacement),
        }


def _layout(info: VolumeInfo) -> dict[str, Any]:
    keys = ("shape", "array_shape", "dtype", "colour", "voxel_size", "offset", "chunks", "attrs")
    return {key: getattr(info, key) for key in keys} | {"channels": info.channels or 1, "bytes": info.nbytes}


def _values(volume: Volume, progress: Progress) -> dict[str, Any]:
    sampled = volume.info.nbytes > SCANNED_BYTES
    boxes = samples(volume.info, 16) if sampled else pieces(volume.info)
    ends, not_finite = [], 0
    for done, box in enumerate(boxes, 1):
        block = volume.read(box)
        if block.dtype.kind == "f" and not (finite := np.isfinite(block)).all():
            not_finite, block = not_finite + int(block.size - finite.sum()), block[finite]
        if block.size:
            ends += [block.min().item() + 0, block.max().item() + 0]  # adding 0 makes a number of a boolean
        progress(Update("Reading", done, len(boxes), "blocks"))
    return {"range": [min(ends), max(ends)] if ends else None, "not_finite": not_finite, "sampled": sampled}
