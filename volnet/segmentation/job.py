"""Segment from files to files."""

import dataclasses
import functools
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from volnet.affinities.stored import layout_of, settled, survey, without_colour
from volnet.errors import InputError
from volnet.geometry import Box, Triple, format_shape, triple
from volnet.jobs.cluster import ALONE, Cluster
from volnet.jobs.job import Job
from volnet.jobs.runner import run_job
from volnet.jobs.stages import Stage
from volnet.jobs.tiling import Tiling
from volnet.kernels.graph.running import index_type, using_threads
from volnet.progress import Progress, silent
from volnet.segmentation import graph_file
from volnet.segmentation.background import NO_BACKGROUND
from volnet.segmentation.budget import check_fragments, default_memory, plan_block, written_block
from volnet.segmentation.settings import (
    FAVOUR_SMALL,
    Settings,
    check_thresholds,
    no_threshold,
    resolve_settings,
)
from volnet.segmentation.source import Source
from volnet.segmentation.stages import Segmentation, Wanted
from volnet.volumes import (
    AS_STATED,
    AS_USUAL,
    Name,
    Output,
    ReadOptions,
    Volume,
    VolumeInfo,
    WriteOptions,
    align,
    as_labels,
    as_mask,
    crop,
    fingerprint,
    open_volume,
    resolve_region,
)
from volnet.volumes.freshness import with_samples
from volnet.volumes.names import parse_name
from volnet.volumes.partial import place_of

log = logging.getLogger(__name__)

PLACEHOLDER = "{threshold}"


@dataclass(frozen=True)
class Request:
    """The options of `volnet segment`, as each worker gets them. `choices` are fields of `Settings`."""

    affinities: Name | None
    output: Name
    method: str | None = None
    thresholds: Sequence[float] = ()
    layout: str | None = None
    offsets: Any = None
    mask: Name | None = None
    fragments: Name | None = None
    graph: Path | None = None
    save_fragments: Name | None = None
    save_graph: Path | None = None
    region: str | Box | None = None
    region_of: Name | None = None
    dtype: np.dtype | None = None
    block: Triple | None = None
    memory: int | None = None
    threads: int | None = None
    read_options: ReadOptions = AS_STATED
    write_options: WriteOptions = AS_USUAL
    choices: dict[str, Any] = field(default_factory=dict)


def _output_names(output: Name, thresholds: list[float], others: Sequence[Name | None]) -> dict[float, str]:
    text = os.fspath(output)
    if len(thresholds) > 1 and PLACEHOLDER not in text:
        raise InputError(
            f"There are {len(thresholds)} thresholds and one output, {text}. "
            f"Put {PLACEHOLDER} in its name, as in 'labels_{PLACEHOLDER}.h5'."
        )
    names = {
        each: text.replace(PLACEHOLDER, np.format_float_positional(each, trim="-")) for each in thresholds
    }
    parsed = [parse_name(name) for name in (*names.values(), *others) if name]
    if len({(place_of(name), name.dataset or "/main") for name in parsed}) < len(parsed):
        raise InputError(f"{text}, --save-fragments and --save-graph each need a name of their own.")
    return names


def _settings(request: Request, first: Volume) -> tuple[Settings, float | None]:
    """As `resolve_settings`. The options of agglomeration are refused where there is none to make."""
    extras = [key for key in ("fragments", "save_fragments", "save_graph") if getattr(request, key)]
    method = request.method or ("agglomerate" if extras else None)
    settings, threshold = resolve_settings(
        first.info.attrs, first.name, first.info.voxel_size, method, request.thresholds, **request.choices
    )
    method, given = settings.method, {key for key, value in request.choices.items() if value is not None}
    if extras and method != "agglomerate":
        raise InputError(
            f"--{extras[0].replace('_', '-')} is an option of --method agglomerate, "
            f"and the method is {method}. Leave it out, or change the method."
        )
    if request.fragments and (
        request.save_fragments or settings.fragments_per_section or "background" in given
    ):
        raise InputError(
            "--fragments takes the place of the watershed. Leave out the options for making fragments."
        )
    if request.graph and (request.save_graph or given & {"quantile", "favour_small", "long_range"}):
        raise InputError("--graph holds its scores already. Leave out the options for making a graph.")
    return settings, threshold


def _open_source(request: Request, job: Job) -> Source:
    name, options = request.affinities or request.fragments, request.read_options
    if name is None or (request.affinities is None) == (request.graph is None):
        raise InputError("Give AFFINITIES and OUTPUT or, to cut again, --fragments, --graph and only OUTPUT.")
    whole = job.enter(open_volume(name, options, output=request.output))
    whole = without_colour(whole, request.layout) if request.affinities else as_labels(whole)
    box = resolve_region(whole, request.region, request.region_of, options)
    first = crop(whole, box)

    def beside(name: Name | None, *, is_mask: bool) -> Volume | None:
        if not name:
            return None
        other = job.enter(open_volume(name, options.secondary(), output=request.output))
        return crop(align(whole, as_mask(other) if is_mask else as_labels(other), resample=is_mask)[0], box)

    mask = beside(request.mask, is_mask=True)
    fragments = first if request.graph else beside(request.fragments, is_mask=False)
    settings, _ = _settings(request, first)
    layout = layout_of(first, request.layout, request.offsets) if request.affinities else None
    return Source(first, layout, settings, mask, fragments)


def _open_outputs(request: Request, source: Source, job: Job) -> Wanted:
    first, settings, options = source.first, source.settings, request.write_options
    attrs, (_, usual) = first.info.attrs, _settings(request, first)
    if usual is None and not request.thresholds:
        raise no_threshold(attrs, first.name)
    levels = check_thresholds(request.thresholds or [usual or 0.0])
    names = _output_names(request.output, levels, [request.save_fragments, request.save_graph])
    inputs = [volume for volume in (first, source.mask, source.fragments) if volume]
    protected = [request.region_of, request.graph]
    wide = np.dtype(f"u{np.dtype(index_type(source.box.size)).itemsize}")
    info = VolumeInfo(
        source.box.shape, request.dtype or wide, voxel_size=first.info.voxel_size, offset=first.info.offset
    )
    common = (
        source.layout and (source.layout.offsets, source.layout.inverted, source.layout.is_map),
        request.graph and graph_file.digest(request.graph),
        bool(source.mask),
        # Only the mutex watershed depends on its blocks.
        Box.of(request.block or info.shape).intersect(source.box) if settings.method == "mutex" else None,
        *([] if request.choices.get("background") is None else [settings.background]),
    )

    def opened(name: Name, info: VolumeInfo, *key: Any) -> Output | None:
        mark = fingerprint("segment", common, info.dtype, key)
        output = job.output(
            name,
            info,
            fingerprint=mark,
            inputs=inputs,
            protected=protected,
            options=options,
            block=request.block,
        )
        return None if output.finished else output

    # What the file states is part of its identity. So is what its samples show.
    recipe = dataclasses.asdict(Settings(settings.method, settings.voxel_size, **request.choices))
    del recipe["background"]
    untidied = recipe | {"min_size": 0, "singletons": "keep"}
    mark = with_samples(fingerprint(common, untidied, [volume.identity() for volume in inputs]), inputs)
    others = [request.affinities, request.fragments, request.mask, *protected]
    graph = None
    if request.save_graph:
        graph = graph_file.graph_output(request.save_graph, mark, others, overwrite=options.overwrite)
    labels = {level: each for level, name in names.items() if (each := opened(name, info, recipe, level))}
    kept = None
    if request.save_fragments:  # they keep the method and threshold that training chose, for cutting again
        keys = () if usual is None else ("method", "threshold")
        chosen = info.replace(attrs={key: attrs[key] for key in keys if key in attrs})
        kept = opened(request.save_fragments, chosen, "fragments", settings.fragments_per_section)
    if graph:
        job.claim(graph, mark)
    return Wanted(labels, kept, graph, mark)


def _settled(source: Source, binary: bool, **settings: Any) -> Source:
    layout = source.layout and settled(source.layout, binary)
    return dataclasses.replace(
        source, layout=layout, settings=dataclasses.replace(source.settings, **settings)
    )


def _as_planned(source: Source, plan: dict[str, Any], request: Request) -> Source:
    """A plan of version 1 has no background. Its job is finished by the rules that made its first blocks."""
    if "background" in plan:
        return _settled(source, plan["binary"], background=plan["background"])
    favours = source.settings.method == "agglomerate" and request.choices.get("favour_small") is None
    binary = plan["binary"] or source.first.info.dtype == np.uint16
    return _settled(
        source, binary, background=NO_BACKGROUND, **{"favour_small": FAVOUR_SMALL} if favours else {}
    )


def _open_job(request: Request, job: Job) -> list[Stage]:
    job.enter(using_threads(job.threads(request.threads)))
    source = _open_source(request, job)
    wanted = _open_outputs(request, source, job)
    if job.finished:
        return []

    def decide() -> dict[str, Any]:
        default = job.memory(request.memory, default_memory())
        if job.cluster.stage is None and not job.dry_run:  # or another machine may take the graph
            check_fragments(source, request.memory, kept=bool(request.save_graph))
        block = plan_block(source, request.block, request.memory, default, job.grain, job.workers)
        binary = bool(source.layout and survey(source.first, source.layout, thorough=not job.dry_run))
        return {
            "block": block,
            "written": written_block(block, job.grain, source.box.shape, default),
            "binary": binary,
            "background": _settled(source, binary).with_background().settings.background,
        }

    plan = job.plan(decide)
    source = _as_planned(source, plan, request)
    tiling, written = (Tiling(source.box, triple(plan[key])) for key in ("block", "written"))
    if wanted.labels:
        levels = ", ".join(f"{level:g}" for level in wanted.labels)
        blocks = f", in {len(tiling)} blocks of {format_shape(tiling.block)}" * (len(tiling) > 1)
        log.info("Segmenting by %s at threshold %s%s.", source.settings.method, levels, blocks)
    return Segmentation(job, source, wanted, tiling, written, request.memory, request.graph).stages()


def segment_files(
    affinities: Name | None,
    output: Name,
    *,
    cluster: Cluster = ALONE,
    progress: Progress = silent,
    **options: Any,
) -> dict[str, Any]:
    """Do what `volnet segment` does, and say how far the job is.

    `options` are fields of `Request` or `Settings`. With `graph` in place of `affinities`, the saved merges
    of `fragments` are cut again.
    """
    own = {each.name: options.pop(each.name) for each in dataclasses.fields(Request) if each.name in options}
    request = Request(affinities, output, **own, choices=options)
    return run_job(functools.partial(_open_job, request), cluster, progress)
