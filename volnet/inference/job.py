"""Inference from disk to disk: open and check everything, then run the blocks that are still missing.

PyTorch is imported only once there is work, so that a repeated command ends at once.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from volnet.errors import InputError
from volnet.files.recipe import Recipe, fingerprint
from volnet.inference.images.repairable import is_repaired
from volnet.inference.loaded import LoadedModel
from volnet.inference.options import PredictionOptions
from volnet.inference.plan import given_plan
from volnet.inference.results import Result
from volnet.inference.sources import Inputs, Sources
from volnet.jobs.job import Job
from volnet.jobs.stages import Stage
from volnet.jobs.volume_output import VolumeOutput
from volnet.network.model import Model
from volnet.spec.graph import Graph
from volnet.volumes import (
    Name,
    ReadOptions,
    Volume,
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
AnyOptions = TypeVar("AnyOptions", bound=PredictionOptions)

FOR_WORKERS = ("volnet.inference.prepare", "volnet.inference.stage", "volnet.network.tuned.module")
REVISION = 1
"""Raise it when a model comes to predict something else for the same input, as with better repairs."""


def open_job(
    loaded: LoadedModel, inputs: Names, outputs: Names, options: PredictionOptions, dtype: str, job: Job
) -> list[Stage]:
    """The stage that writes a model's predictions. Outputs that are not named are not stored."""
    graph, targets = loaded.model.spec.graph, loaded.model.spec.target
    main = [node for node in graph.outputs if not targets.of(node).auxiliary]
    if len(main) == 1 and not isinstance(outputs, Mapping):
        outputs = {main[0]: outputs}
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
    job.preload(*FOR_WORKERS)
    from volnet.inference.prepare import Planner
    from volnet.inference.stage import predict_stage

    planner = Planner(loaded, sources, list(pending), job)
    plan, writes = (
        job.plan(lambda: planner.decide(pending)),
        {each: [pending[each].write] for each in pending},
    )
    return [planner.following(plan, lambda predictor: predict_stage(sources, predictor, writes, job))]


def completed(options: AnyOptions, model: Model, job: Job) -> AnyOptions:
    """The options, with what the model and this process decide."""
    runtime = replace(options.runtime, threads=job.threads(options.runtime.threads))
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
