"""Inference from disk to disk: open and check everything, then run the blocks that are still missing."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from volnet.errors import InputError, VolnetError
from volnet.geometry import Box
from volnet.inference.engines import AgreedEngines
from volnet.inference.estimate import estimate_seconds
from volnet.inference.images import is_repaired
from volnet.inference.masks import Mask
from volnet.inference.memory import plan_memory
from volnet.inference.normalize import Scaling
from volnet.inference.plan import given_plan
from volnet.inference.predictor import Context, Predictor
from volnet.inference.prepare import prepare
from volnet.inference.results import Result
from volnet.inference.settings import Settings
from volnet.inference.sources import Sources, affinity_offsets, arrange
from volnet.jobs.cluster import ALONE, Cluster
from volnet.jobs.executors.local import BlockJob
from volnet.jobs.job import Job
from volnet.jobs.runner import run_job
from volnet.jobs.stages import Cost, Stage
from volnet.network.build import find_device
from volnet.network.claim import model_files
from volnet.network.model import Model, read_model
from volnet.network.runtime import Runtime
from volnet.progress import Progress, silent
from volnet.spec.graph import Graph
from volnet.volumes import (
    AS_STATED,
    AS_USUAL,
    Name,
    Output,
    ReadOptions,
    View,
    Volume,
    VolumeInfo,
    WriteOptions,
    as_image,
    as_mask,
    fingerprint,
    open_volume,
    output_format,
    parse_name,
    resolve_region,
)
from volnet.volumes.partial import job_folder

Names = Name | Mapping[str, Name]
"""A volume's name, or one for each node."""
Computed = Mapping[str, Callable[[], np.ndarray]]
Wanted = Mapping[Result, np.ndarray]

_REPAIRS = 1
"""The revision of the rules that repair images."""


def infer_files(
    model_path: str | os.PathLike[str],
    inputs: Names,
    outputs: Names,
    settings: Settings,
    runtime: Runtime,
    reading: ReadOptions = AS_STATED,
    writing: WriteOptions = AS_USUAL,
    progress: Progress = silent,
    cluster: Cluster = ALONE,
) -> dict[str, Any]:
    """Write a model's predictions, and say how far the job is. Outputs that are not named are not stored."""
    opener = functools.partial(_open, model_path, inputs, outputs, settings, runtime, reading, writing)
    return run_job(opener, cluster, progress)


def _open(
    model_path: str | os.PathLike[str],
    inputs: Names,
    outputs: Names,
    settings: Settings,
    runtime: Runtime,
    reading: ReadOptions,
    writing: WriteOptions,
    job: Job,
) -> list[Stage]:
    model = read_model(model_path)
    graph, settings = model.spec.graph, replace(settings, edge=settings.edge or model.edge)
    input_names, output_names = _by_node(graph, inputs, "input"), _by_node(graph, outputs, "output")
    runtime = replace(runtime, threads=job.threads(runtime.threads))
    if job.cluster.scheduler and not job.is_worker and not torch.cuda.is_available():
        runtime = replace(runtime, device="cpu")  # this process only plans, and may lack the workers' GPU
    find_device(runtime.device)

    def opened(name: Name, options: ReadOptions) -> Volume:
        return job.enter(open_volume(name, options, output=next(iter(output_names.values()))))

    images = {
        node: as_image(opened(name, reading if node == graph.inputs[0] else reading.secondary()))
        for node, name in input_names.items()
    }
    mask = None if settings.mask is None else as_mask(opened(settings.mask, reading.secondary()))
    region = resolve_region(images[graph.inputs[0]], settings.region, settings.region_of, reading)
    sources = arrange(model, images, region, mask, settings)

    _check_turns(model, list(output_names), settings)

    used, recipe = [*images.values(), *([mask] if mask else [])], _recipe(model, images, settings, runtime)
    block = settings.block and given_plan(sources.layout, settings.block).tiling.block
    pending, protected = {}, [*model_files(Path(model_path)), settings.region_of]
    for node, name in output_names.items():
        result = Result(model, sources, node, settings.dtype, raw=output_format(name) == "raw")
        key = fingerprint(recipe, node, result.box, result.info)
        output = job.output(
            name, result.info, fingerprint=key, inputs=used, options=writing, block=block, protected=protected
        )
        if not output.finished:
            pending[result] = output
    if not pending:
        return []
    predictor = prepare(model, sources, list(pending), settings, runtime, job)
    if settings.tta:  # a block then takes minutes
        predictor.passed = job.partway
    return [_stage(predictor, sources, pending, AgreedEngines(predictor, runtime.engine, job))]


def _by_node(graph: Graph, names: Names, role: str) -> dict[str, Name]:
    """The names by node, in the graph's order."""
    nodes = graph.inputs if role == "input" else graph.outputs
    named = names if isinstance(names, Mapping) else {nodes[0]: names} if len(nodes) == 1 else {}
    graph.check_names(named, role)
    if not named or (role == "input" and len(named) < len(nodes)):
        flags = " ".join(f"--{role} {node}=VOLUME" for node in nodes)
        which = "Give each" if role == "input" else "Give any of them"
        raise InputError(f"The net has the {role}s {', '.join(nodes)}. {which} by name: {flags}")
    if role == "output" and len({job_folder(parse_name(name)) for name in named.values()}) < len(named):
        raise InputError("Two outputs have the same name. Give each its own, like out.h5:/a and out.h5:/b.")
    return {node: named[node] for node in nodes if node in named}


def _recipe(model: Model, images: Mapping[str, Volume], settings: Settings, runtime: Runtime) -> list[Any]:
    """What shapes the values by more than rounding, apart from the volumes."""
    scaled = {node: each.model_dump() for node, each in model.normalization.items()}
    repaired = [node for node, image in images.items() if is_repaired(model, node, image, settings)]
    return [
        "infer",
        model.digest(),
        scaled if settings.normalize == "model" else None,
        settings.edge,
        (model.voxel_size, affinity_offsets(model)) if settings.tta else None,
        settings.block if model.spec.graph.block_dependent else None,
        runtime.precision,
        # Left out where nothing is done, as for the unfinished outputs of version 1.
        *([{"repairs": _REPAIRS, "inputs": repaired}] if repaired else []),
        *(["inverted"] if settings.contrast == "inverted" else []),
    ]


def _check_turns(model: Model, outputs: Sequence[str], settings: Settings) -> None:
    """A turn swaps and shifts the channels of affinities, so --tta has to know them from others."""
    for node in outputs if settings.tta and not settings.tta_as_images else ():
        unknown = not model.outputs.get(node) and model.spec.target.of(node).type != "classes"
        if unknown and model.spec.graph.nodes[node].channels > 2:
            raise InputError(
                f'Nothing says what the channels of "{node}" are, and --tta would mix them up if they are '
                "affinities. Leave it out, or add --tta-as-images if each channel is a map of voxels."
            )


@contextlib.contextmanager
def _noticing_a_full_gpu() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise VolnetError(
            "The GPU ran out of memory. End what else runs on it and repeat the command, or delete any "
            "unfinished output and give a smaller --memory or --block."
        ) from None


def _stage(
    predictor: Predictor, sources: Sources, outputs: Mapping[Result, Output], engines: AgreedEngines
) -> Stage:
    layout, plan = predictor.layout, predictor.plan

    mask = _without_blank(sources, predictor.scalings.get(layout.graph.inputs[0]))

    @_noticing_a_full_gpu()
    def read(box: Box) -> tuple[Context | None, Wanted]:
        if not predictor.wants(box, sources.mask) or not predictor.wants(box, mask):
            return None, {}
        shares = {result: share for result in outputs if (share := layout.share(box, result.node)).size}
        return predictor.read(box), {
            result: mask.read(result.node, result.around(share)) for result, share in shares.items() if mask
        }

    @_noticing_a_full_gpu()
    def compute(box: Box, data: tuple[Context | None, Wanted]) -> tuple[Computed, Wanted]:
        return {} if data[0] is None else engines.compute(box, data[0]), data[1]

    def write(box: Box, data: tuple[Computed, Wanted]) -> None:
        computed, wanted = data
        for result, output in outputs.items():
            if (share := layout.share(box, result.node)).size and (computed or result.nothing.any()):
                values = (
                    result.finish(share, computed[result.node](), wanted.get(result))
                    if computed
                    else result.empty(share)
                )
                output.write(share.relative_to(result.box), values)

    @_noticing_a_full_gpu()
    def cost() -> Cost:
        memory = plan_memory(predictor.network, layout, predictor.outputs, plan)
        return Cost(estimate_seconds(predictor, sources), memory)

    return BlockJob("Predicting", plan.tiling, read, write, compute).as_stage("predict", cost)


def _without_blank(sources: Sources, scaling: Scaling | None) -> Mask | None:
    """The job's mask, less the blank parts of the first input."""
    if not (scaling and (repairs := scaling.repairs) and repairs.any_blank):
        return sources.mask

    def read(box: Box) -> np.ndarray:
        return ~repairs.outside(sources.first, box) & (
            sources.mask.volume.read(box) if sources.mask else True
        )

    return Mask(
        sources.layout, View(sources.first, VolumeInfo(sources.first.info.shape, np.dtype(bool)), read)
    )
