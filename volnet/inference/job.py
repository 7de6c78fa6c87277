"""Inference from disk to disk: open and check everything, then run the blocks that are still missing."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from volnet.blocks.cluster import ALONE, Cluster
from volnet.blocks.run import BlockJob
from volnet.blocks.runner import run_job
from volnet.blocks.site import Site
from volnet.blocks.stages import Cost, Stage
from volnet.errors import InputError, VolnetError
from volnet.geometry import Box
from volnet.inference.engines import AgreedEngines
from volnet.inference.estimate import estimate_seconds
from volnet.inference.memory import plan_memory
from volnet.inference.plan import given_plan
from volnet.inference.predictor import Context, Predictor
from volnet.inference.prepare import prepare
from volnet.inference.results import Result
from volnet.inference.settings import Settings
from volnet.inference.sources import Sources, affinity_offsets, arrange
from volnet.network.build import find_device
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
    Volume,
    WriteOptions,
    as_image,
    as_mask,
    fingerprint,
    open_volume,
    output_format,
    parse_name,
    resolve_region,
)
from volnet.volumes.job import job_folder

Names = Name | Mapping[str, Name]
"""A volume's name, or one for each node."""

log = logging.getLogger(__name__)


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
    site: Site,
) -> list[Stage]:
    model = read_model(model_path)
    graph, settings = model.spec.graph, replace(settings, edge=settings.edge or model.edge)
    input_names, output_names = _by_node(graph, inputs, "input"), _by_node(graph, outputs, "output")
    runtime = replace(runtime, threads=site.threads(runtime.threads))
    if site.cluster.scheduler and not site.is_worker and not torch.cuda.is_available():
        runtime = replace(runtime, device="cpu")  # this process only plans, and may lack the workers' GPU
    find_device(runtime.device)

    def opened(name: Name, options: ReadOptions) -> Volume:
        return site.enter(open_volume(name, options, output=next(iter(output_names.values()))))

    images = {
        node: as_image(opened(name, reading if node == graph.inputs[0] else reading.secondary()))
        for node, name in input_names.items()
    }
    mask = None if settings.mask is None else as_mask(opened(settings.mask, reading.secondary()))
    region = resolve_region(images[graph.inputs[0]], settings.region, settings.region_of, reading)
    sources = arrange(model, images, region, mask, settings)

    used, recipe = [*images.values(), *([mask] if mask else [])], _recipe(model, settings, runtime)
    block = settings.block and given_plan(sources.layout, settings.block).tiling.block
    pending = {}
    for node, name in output_names.items():
        result = _result(model, sources, node, name, settings)
        key = fingerprint(recipe, node, result.box, result.info)
        output = site.output(name, result.info, fingerprint=key, inputs=used, options=writing, block=block)
        if not output.finished:
            pending[result] = output
    if not pending:
        return []
    _warn(model, list(output_names), settings)
    predictor = prepare(model, sources, list(pending), settings, runtime, site)
    if settings.tta:  # a block then takes minutes
        predictor.passed = site.partway
    return [_stage(predictor, sources, pending, AgreedEngines(predictor, runtime.engine, site))]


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


def _result(model: Model, sources: Sources, node: str, name: Name, settings: Settings) -> Result:
    attrs, offsets = model.outputs.get(node, {}), affinity_offsets(model).get(node, ())
    return Result(sources, node, attrs, offsets, settings.dtype, raw=output_format(name) == "raw")


def _recipe(model: Model, settings: Settings, runtime: Runtime) -> list[Any]:
    """What shapes the values by more than rounding, apart from the volumes."""
    scaled = {node: each.model_dump() for node, each in model.normalization.items()}
    return [
        "infer",
        model.digest(),
        scaled if settings.normalize == "model" else None,
        settings.edge,
        (model.voxel_size, affinity_offsets(model)) if settings.tta else None,
        settings.block if model.spec.graph.block_dependent else None,
        runtime.precision,
    ]


def _warn(model: Model, outputs: Sequence[str], settings: Settings) -> None:
    graph = model.spec.graph
    if parts := graph.block_dependent:
        shown = ", ".join(parts[:3]) + (f" and {len(parts) - 3} more" if parts[3:] else "")
        log.warning(
            f"The result depends on the block size, because of {shown}, and may show seams. "
            "Give a --block of the size that the net was trained on."
        )
    for node in outputs if settings.tta else ():
        if not model.outputs.get(node) and graph.nodes[node].channels > 2:
            log.warning(
                f'Nothing says what the channels of "{node}" are, so --tta treats each as an image. '
                "That is wrong if they are affinities."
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

    @_noticing_a_full_gpu()
    def read(box: Box) -> Context | None:
        return predictor.read(box) if predictor.wants(box, sources.mask) else None

    @_noticing_a_full_gpu()
    def compute(box: Box, context: Context | None) -> Mapping[str, Callable[[], np.ndarray]]:
        return {} if context is None else engines.compute(box, context)

    def write(box: Box, computed: Mapping[str, Callable[[], np.ndarray]]) -> None:
        for result, output in outputs.items():
            if computed and (share := layout.share(box, result.node)).size:
                output.write(share.relative_to(result.box), result.finish(share, computed[result.node]()))

    @_noticing_a_full_gpu()
    def cost() -> Cost:
        memory = plan_memory(predictor.network, layout, predictor.outputs, plan)
        return Cost(estimate_seconds(predictor, sources), memory)

    return BlockJob("Predicting", plan.tiling, read, write, compute).as_stage("predict", cost)
