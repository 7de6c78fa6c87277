"""Inference from disk to disk: open and check everything, then run the blocks that are still missing."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from volnet.errors import InputError, VolnetError
from volnet.files.recipe import Recipe, fingerprint
from volnet.geometry import Box
from volnet.inference.images.gate import is_repaired
from volnet.inference.memory import plan_memory
from volnet.inference.options import PredictionOptions
from volnet.inference.plan import given_plan
from volnet.inference.predict import Computed, Context, Predictor
from volnet.inference.prepare import prepare
from volnet.inference.results import Result
from volnet.inference.sources import Sources
from volnet.jobs.job import Job
from volnet.jobs.stages import Cost, Stage, block_stage
from volnet.jobs.volume_output import VolumeOutput
from volnet.network.build import find_device
from volnet.network.model import read_model
from volnet.network.output import model_files
from volnet.spec.graph import Graph
from volnet.volumes import (
    Name,
    ReadOptions,
    View,
    Volume,
    VolumeInfo,
    as_image,
    as_mask,
    open_volume,
    output_format,
    parse_name,
    resolve_region,
)
from volnet.volumes.partial import job_folder

Names = Name | Mapping[str, Name]
"""A volume's name, or one for each node."""
Wanted = Mapping[Result, np.ndarray]

REVISION = 1
"""Raise it when a model comes to predict something else for the same input, as with better repairs."""


def open_job(
    model_path: str | os.PathLike[str], inputs: Names, outputs: Names, options: PredictionOptions, job: Job
) -> list[Stage]:
    """The stage that writes a model's predictions. Outputs that are not named are not stored."""
    model = read_model(model_path)
    graph, reading = model.spec.graph, options.reading
    input_names, output_names = _by_node(graph, inputs, "input"), _by_node(graph, outputs, "output")
    runtime = replace(options.runtime, threads=job.threads(options.runtime.threads))
    if job.cluster.scheduler and not job.is_worker and not torch.cuda.is_available():
        runtime = replace(runtime, device="cpu")  # this process only plans, and may lack the workers' GPU
    find_device(runtime.device)
    options = replace(options, runtime=runtime, edge=options.edge or model.edge)

    def opened(name: Name, reading: ReadOptions) -> Volume:
        return job.enter(open_volume(name, reading, output=next(iter(output_names.values()))))

    images = {
        node: as_image(opened(name, reading if node == graph.inputs[0] else reading.secondary()))
        for node, name in input_names.items()
    }
    mask = None if options.mask is None else as_mask(opened(options.mask, reading.secondary()))
    region = resolve_region(images[graph.inputs[0]], options.region, options.region_of, reading)
    sources = Sources(model, images, region, mask, options)
    if options.tta and not options.tta_as_images:  # a turn swaps and shifts the channels of affinities
        for node in output_names:
            if model.target(node) is None and graph.nodes[node].channels > 2:
                raise InputError(
                    f'Nothing says what the channels of "{node}" are, and --tta would mix them up if they '
                    "are affinities. Leave it out, or add --tta-as-images if each channel is a map of voxels."
                )

    block = options.block and given_plan(sources.layout, options.block).tiling.block
    pending, protected = {}, [*model_files(Path(model_path)), options.region_of]
    for node, name in output_names.items():
        result = Result(sources, node, raw=output_format(name).znn_layout)
        recipe = _recipe(sources, images, mask, result)
        output = job.output(
            name, result.info, recipe=recipe, options=options.writing, block=block, protected=protected
        )
        if not output.finished:
            pending[result] = output
    return [_stage(sources, pending, job)] if pending else []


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


def _recipe(sources: Sources, images: Mapping[str, Volume], mask: Volume | None, result: Result) -> Recipe:
    """What shapes an output's values by more than rounding."""
    model, options = sources.model, sources.options
    scaled = {node: each.model_dump() for node, each in model.normalization.items()}
    repaired = [node for node, image in images.items() if is_repaired(model, node, image, options)]
    values = {
        "model": model.digest(),
        "--normalize": scaled if options.normalize == "model" else None,
        "--edge": options.edge,
        "--tta": (model.voxel_size, model.offsets) if options.tta else None,
        "--block": options.block if model.spec.graph.block_dependent else None,
        "--precision": options.runtime.precision,
    }
    output = {"output node": result.node, "region": result.box, "output's description": result.info}
    since_version_1 = {"--defects": repaired or None, "--contrast": options.contrast == "inverted" or None}
    # Version 1 hashed the first two groups, in this order and without their names.
    version_1 = fingerprint(["infer", *values.values()], *output.values())
    inputs = {**{f'input "{node}"': each for node, each in images.items()}, "--mask": mask}
    known = None if any(since_version_1.values()) else version_1
    return Recipe("infer", REVISION, inputs, values | output | since_version_1, known)


def _compute_first(predictor: Predictor, box: Box, context: Context, engine: str, job: Job) -> Computed:
    """A process's first block, on the engines of the job's first, so that the job repeats bit for bit.

    A net chooses each layer's engine by timing, during its first pass. The ledger keeps one choice.
    """
    choices = predictor.network.choices
    choices.update(known := job.notes().get(engine, {}))
    computed = predictor.compute(box, context)
    theirs = job.notes({engine: choices}).get(engine, choices)
    # Where the choice was known and still not followed, this machine lacks one of its engines.
    if known or theirs.items() <= choices.items():
        return computed
    del computed  # another process was quicker, and timed the layers differently
    choices.update(theirs)
    return predictor.compute(box, context)


@contextlib.contextmanager
def _noticing_a_full_gpu() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise VolnetError(
            "The GPU ran out of memory. End what else runs on it and repeat the command, or delete any "
            "unfinished output and give a smaller --memory or --block."
        ) from None


def _stage(sources: Sources, outputs: Mapping[Result, VolumeOutput], job: Job) -> Stage:
    predictor = prepare(sources, list(outputs), job)
    layout, plan, agreed = predictor.layout, predictor.plan, False
    mask = _without_blank(sources, predictor)
    if sources.options.tta:  # a block then takes minutes
        predictor.passed = job.partway

    @_noticing_a_full_gpu()
    def read(box: Box) -> tuple[Context | None, Wanted]:
        if not predictor.wants(box, sources.mask) or not predictor.wants(box, mask):
            return None, {}
        shares = predictor.shares(box)
        return predictor.read(box), {
            result: layout.read_mask(mask, result.node, result.around(shares[result.node]))
            for result in outputs
            if mask and shares[result.node].size
        }

    @_noticing_a_full_gpu()
    def compute(box: Box, data: tuple[Context | None, Wanted]) -> tuple[Computed, Wanted]:
        nonlocal agreed
        context, wanted = data
        if context is None:
            return {}, wanted
        if agreed:
            return predictor.compute(box, context), wanted
        computed = _compute_first(predictor, box, context, sources.options.runtime.engine, job)
        agreed = True
        return computed, wanted

    def write(box: Box, data: tuple[Computed, Wanted]) -> None:
        computed, wanted = data
        for result, output in outputs.items():
            share = layout.share(box, result.node)
            if share.size and computed:
                values = result.finish(share, computed[result.node](), wanted.get(result))
                output.write(share.relative_to(result.box), values)
            elif share.size and result.nothing.any():
                output.write(share.relative_to(result.box), result.empty(share))

    @_noticing_a_full_gpu()
    def cost() -> Cost:
        memory = plan_memory(predictor.network, layout, predictor.outputs, plan)
        return Cost(predictor.estimate_seconds(sources.mask), memory)

    return block_stage(
        "predict", "Predicting", plan.tiling, read=read, write=write, compute=compute, cost=cost
    )


def _without_blank(sources: Sources, predictor: Predictor) -> Volume | None:
    """The job's mask, less the blank parts of the first input."""
    scaling = predictor.scalings.get(sources.layout.graph.inputs[0])
    if not (scaling and (repairs := scaling.repairs) and repairs.any_blank):
        return sources.mask

    def read(box: Box) -> np.ndarray:
        inside = ~repairs.outside(sources.first, box)
        return inside & sources.mask.read(box) if sources.mask else inside

    return View(sources.first, VolumeInfo(sources.first.info.shape, np.dtype(bool)), read)
