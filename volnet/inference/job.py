"""Inference from disk to disk: open and check everything, then run the blocks that are still missing."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch

from volnet.errors import InputError, VolnetError
from volnet.files.recipe import Recipe, fingerprint
from volnet.geometry import Box
from volnet.inference.images.gate import is_repaired
from volnet.inference.loaded import LoadedModel
from volnet.inference.memory import plan_memory
from volnet.inference.options import PredictionOptions
from volnet.inference.plan import given_plan
from volnet.inference.predict import Computed, Context, Predictor
from volnet.inference.prepare import Planner
from volnet.inference.results import Result
from volnet.inference.sources import Inputs, Sources
from volnet.jobs.job import Job
from volnet.jobs.stages import Cost, Stage, block_stage
from volnet.jobs.volume_output import VolumeOutput
from volnet.network.build import find_device
from volnet.network.model import Model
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
Write = Callable[[Box, np.ndarray], None]
AnyOptions = TypeVar("AnyOptions", bound=PredictionOptions)

REVISION = 1
"""Raise it when a model comes to predict something else for the same input, as with better repairs."""


def open_job(
    loaded: LoadedModel, inputs: Names, outputs: Names, options: PredictionOptions, dtype: str, job: Job
) -> list[Stage]:
    """The stage that writes a model's predictions. Outputs that are not named are not stored."""
    graph = loaded.model.spec.graph
    input_names, output_names = by_node(graph, inputs, "input"), by_node(graph, outputs, "output")
    options = completed(options, loaded.model, job)
    opened = open_inputs(input_names, next(iter(output_names.values())), options, job)
    sources, pending = Sources(loaded.model, *opened, options), {}
    for node, name in output_names.items():
        result = Result(sources, node, dtype, raw=output_format(name).znn_layout)
        output = add_output(name, result, recipe_of(loaded, sources, opened, result), loaded, sources, job)
        if not output.finished:
            pending[result] = output
    if not pending:
        return []
    planner = Planner(loaded, sources, list(pending), job)
    predictor = planner.following(job.plan(lambda: planner.decide(pending)))
    return [predict_stage(sources, predictor, {each: [pending[each].write] for each in pending}, job)]


def completed(options: AnyOptions, model: Model, job: Job) -> AnyOptions:
    """The options, with what the model and this process decide."""
    runtime = replace(options.runtime, threads=job.threads(options.runtime.threads))
    if job.cluster.scheduler and not job.is_worker and not torch.cuda.is_available():
        runtime = replace(runtime, device="cpu")  # this process only plans, and may lack the workers' GPU
    find_device(runtime.device)
    return replace(options, runtime=runtime, edge=options.edge or model.edge)


def open_inputs(
    names: Mapping[str, Name], output: Name, options: PredictionOptions, job: Job, first: Volume | None = None
) -> Inputs:
    """`names` are in the graph's order. `first` is the first one's volume, if that is open already."""
    (node, name), *others = names.items()
    reading = options.reading

    def opened(name: Name, reading: ReadOptions) -> Volume:
        return job.enter(open_volume(name, reading, output=output))

    images = {node: as_image(first or opened(name, reading))}
    images |= {other: as_image(opened(name, reading.secondary())) for other, name in others}
    mask = None if options.mask is None else as_mask(opened(options.mask, reading.secondary()))
    return Inputs(images, resolve_region(images[node], options.region, options.region_of, reading), mask)


def add_output(
    name: Name, result: Result, recipe: Recipe, loaded: LoadedModel, sources: Sources, job: Job
) -> VolumeOutput:
    options = sources.options
    block = options.block and given_plan(sources.layout, options.block).tiling.block
    protected = [*loaded.files_near([name]), options.region_of]
    return job.output(
        name, result.info, recipe=recipe, options=options.writing, block=block, protected=protected
    )


def by_node(graph: Graph, names: Names, role: str) -> dict[str, Name]:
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


def recipe_of(loaded: LoadedModel, sources: Sources, opened: Inputs, result: Result) -> Recipe:
    """What shapes an output's values by more than rounding."""
    model, options, (images, _, mask) = sources.model, sources.options, opened
    scaled = {node: each.model_dump() for node, each in model.normalization.items()}
    repaired = [node for node, image in images.items() if is_repaired(model, node, image, options)]
    values = {
        "model": loaded.digest,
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


def predict_stage(
    sources: Sources,
    predictor: Predictor,
    outputs: Mapping[Result, Sequence[Write]],
    job: Job,
    skip: Callable[[Box], None] | None = None,
) -> Stage:
    """Each block of a result goes to all its `outputs`, or to `skip` if it is all 0 and was not predicted."""
    layout, plan = predictor.layout, predictor.plan
    agreed = not job.outputs  # a temporary job has no other process to agree with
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
        for result, writes in outputs.items():
            share = layout.share(box, result.node)
            if not (share.size and (computed or result.nothing.any())):
                if share.size and skip:
                    skip(share.relative_to(result.box))
                continue
            if computed:
                values = result.finish(share, computed[result.node](), wanted.get(result))
            else:
                values = result.empty(share)
            for store in writes:
                store(share.relative_to(result.box), values)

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
