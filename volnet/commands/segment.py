"""`volnet segment`: turn affinities into labels."""

import functools
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from volnet.affinities.edges import from_array
from volnet.affinities.ids import as_volume
from volnet.affinities.layouts import LAYOUT, OFFSETS, Offsets
from volnet.affinities.stored import layout_of, without_colour
from volnet.errors import InputError
from volnet.geometry import Triple, format_shape, triple
from volnet.jobs.cluster import Cluster
from volnet.jobs.file_output import FileOutput
from volnet.jobs.job import Job
from volnet.jobs.runner import run_job
from volnet.jobs.stages import Stage
from volnet.jobs.tiling import Tiling
from volnet.jobs.volume_output import VolumeOutput
from volnet.kernels import graph as kernels
from volnet.options import BLOCK, MASK, MEMORY, REGION, REGION_OF, THREADS, Options, option, takes, text
from volnet.progress import Progress, silent
from volnet.segmentation import budget
from volnet.segmentation.methods import METHODS
from volnet.segmentation.methods.base import DEFAULT_METHOD, TIDYING, Method
from volnet.segmentation.options import THRESHOLDS, SegmentingOptions, require_method
from volnet.segmentation.source import Source
from volnet.volumes import Name, align, as_labels, as_mask, crop, open_volume, parse_name, resolve_region
from volnet.volumes.options import ReadOptions, WriteOptions, parse_dtype
from volnet.volumes.partial import place_of
from volnet.volumes.volume import ArrayVolume, Volume, VolumeInfo

log = logging.getLogger(__name__)

USAGE = "Give AFFINITIES and OUTPUT or, to cut again, --fragments, --graph and only OUTPUT."
_PLACEHOLDER = "{threshold}"


def _parse_threshold(given: Any) -> Any:
    """One number stays one, since a sequence gets labels by threshold."""
    thresholds = THRESHOLDS.exact(given)
    return thresholds[0] if isinstance(given, int | float | np.number) else thresholds


@dataclass(frozen=True)
class _ArrayOptions(Options):
    """Those that arrays take too, beside `voxel_size`."""

    threshold: float | tuple[float, ...] = THRESHOLDS.field(parse=_parse_threshold)
    segmenting: SegmentingOptions = SegmentingOptions()
    layout: str | None = LAYOUT.field()
    offsets: Offsets | None = OFFSETS.field()
    mask: Any = MASK.field(help="Segment only where this is not 0. The rest gets label 0.")
    fragments: Any = option(None, "Agglomerate these fragments, and not the watershed's.", text, "VOLUME")
    threads: int | None = THREADS.field()


@dataclass(frozen=True)
class SegmentOptions(_ArrayOptions):
    graph: str | None = option(
        None, "With --fragments: cut this saved graph, without AFFINITIES.", text, "CSV"
    )
    save_fragments: str | None = option(None, "Also write the fragments.", text, "VOLUME")
    save_graph: str | None = option(None, "Also write the contacts and merges of the fragments.", text, "CSV")
    dtype: np.dtype | None = option(
        None, "The type of the labels.  [default: uint32, or uint64 if need be]", parse_dtype, "TYPE"
    )
    memory: int | None = MEMORY.field()
    block: Triple | None = BLOCK.field(
        help="Voxels in each block.  [default: planned from --memory, but for mutex the whole volume]"
    )
    cluster: Cluster = Cluster()
    region: str | None = REGION.field()
    region_of: Name | None = REGION_OF.field()
    reading: ReadOptions = ReadOptions()
    writing: WriteOptions = WriteOptions()

    def method_for(self, volume: Volume) -> Method:
        """As that of `segmenting`. The options about fragments are refused where they cannot apply."""
        given, segmenting = self.given().keys(), self.segmenting
        if about_fragments := sorted(given & {"fragments", "save_fragments", "save_graph"}):
            segmenting = replace(segmenting, method=(name := segmenting.method or DEFAULT_METHOD))
            require_method(about_fragments[0], name, [key for key, kind in METHODS.items() if kind.merges])
        method = segmenting.method_for(volume, np.ravel(self.threshold).tolist())
        making = method.declared().keys() - {*method.merge_options, *TIDYING}
        if "fragments" in given and given & {"save_fragments", *making}:
            raise InputError(
                "--fragments takes the place of the watershed. Leave out the options for making fragments."
            )
        if self.graph and given & {"save_graph", *method.merge_options}:
            raise InputError("--graph holds its scores already. Leave out the options for making a graph.")
        return method

    def thresholds_for(self, volume: Volume, method: Method) -> list[float]:
        if given := np.ravel(self.threshold).tolist():
            return given
        if (usual := method.usual_threshold(volume)) is None:
            attrs = volume.info.attrs
            raise InputError(
                f"{volume.name} states the threshold {attrs['threshold']}, which was chosen for --method "
                f"{attrs.get('method', DEFAULT_METHOD)} with its default options, and does not fit others. "
                "Give --threshold. `volnet evaluate` with the same options finds the best on labelled data."
            )
        return [usual]


@takes(SegmentOptions)
def segment(
    affinities: np.ndarray | Name | None = None,
    output: Name | None = None,
    *,
    options: SegmentOptions,
    progress: Progress = silent,
) -> Any:
    """Segment `(channel, z, y, x)` affinities, which are floats from 0 to 1, `uint8` or `uint16`.

    For an array, returns `(z, y, x)` labels, numbered from 1 in scan order, as `uint32`, or as `uint64` from
    2**31 voxels on. For a sequence as `threshold`, it returns a dictionary of them by threshold. Label 0 is
    no object: outside `mask`, at or below `background`, and in specks under `min_size`.

    With an `output`, every volume is a name and may be of any size. The same labels are written, and what
    comes back is the object that `--json` prints. To cut a saved `graph` again, leave out `affinities`.
    """
    inputs = affinities, options.mask, options.fragments
    if (affinities is None) != bool(options.graph) or (options.graph and options.fragments is None):
        raise InputError(USAGE)
    if {isinstance(each, str | os.PathLike) for each in inputs if each is not None} != {output is not None}:
        raise InputError(
            "Give either arrays, to get the labels back, or the names of volumes and of an output."
        )
    if output is not None:
        return run_job(functools.partial(_open_job, affinities, output, options), options.cluster, progress)
    if for_files := sorted(options.given().keys() - {*_ArrayOptions.declared(), "voxel_size"}):
        raise InputError(f"{for_files[0]} is for volumes in files. Give their names and an output.")
    with kernels.running.using_threads(options.threads):
        return _segment_arrays(affinities, options)


def _segment_arrays(affinities: Any, options: SegmentOptions) -> np.ndarray | dict[float, np.ndarray]:
    from volnet.segmentation.cuts import cuts_in_memory

    edges = from_array(affinities, options.layout, options.offsets)
    volume = ArrayVolume(edges.values, voxel_size=options.reading.voxel_size)
    mask = None if options.mask is None else as_mask(as_volume(options.mask, edges.shape, "the mask"))
    fragments = options.fragments
    if fragments is not None:
        fragments = as_labels(as_volume(fragments, edges.shape, "the fragments"))
    method = options.method_for(volume)
    thresholds = options.thresholds_for(volume, method)
    cuts = cuts_in_memory(edges, method, thresholds, mask=mask, fragments=fragments)
    labels = {cut.threshold: cut.labels() for cut in cuts}
    return labels if options.threshold and isinstance(options.threshold, tuple) else labels.popitem()[1]


def _open_source(affinities: Any, output: Name, options: SegmentOptions, job: Job) -> Source:
    whole = job.enter(open_volume(affinities or options.fragments, options.reading, output=output))
    whole = as_labels(whole) if options.graph else without_colour(whole, options.layout)
    box = resolve_region(whole, options.region, options.region_of, options.reading)
    first = crop(whole, box)

    def beside(name: Name | None, *, is_mask: bool) -> Volume | None:
        if not name:
            return None
        other = job.enter(open_volume(name, options.reading.secondary(), output=output))
        return crop(align(whole, as_mask(other) if is_mask else as_labels(other), resample=is_mask)[0], box)

    mask = beside(options.mask, is_mask=True)
    fragments = first if options.graph else beside(options.fragments, is_mask=False)
    method = options.method_for(first)
    layout = None if options.graph else layout_of(first, options.layout, options.offsets)
    return Source(first, layout, method, mask, fragments)


def _output_names(output: Name, thresholds: list[float], others: Sequence[Name | None]) -> dict[float, str]:
    name = os.fspath(output)
    if len(thresholds) > 1 and _PLACEHOLDER not in name:
        raise InputError(
            f"There are {len(thresholds)} thresholds and one output, {name}. "
            f"Put {_PLACEHOLDER} in its name, as in 'labels_{_PLACEHOLDER}.h5'."
        )
    names = {
        each: name.replace(_PLACEHOLDER, np.format_float_positional(each, trim="-")) for each in thresholds
    }
    parsed = [parse_name(each) for each in (*names.values(), *others) if each]
    if len({(place_of(each), each.dataset or "/main") for each in parsed}) < len(parsed):
        raise InputError(f"{name}, --save-fragments and --save-graph each need a name of their own.")
    return names


def _open_outputs(
    affinities: Any, output: Name, options: SegmentOptions, source: Source, job: Job
) -> tuple[dict[float | str, VolumeOutput], FileOutput | None]:
    """Those that are not finished yet, as `Segmentation` takes them."""
    from volnet.segmentation import graph_file
    from volnet.segmentation.recipes import Recipes

    first, method, protected = source.first.info, source.method, [options.region_of, options.graph]
    thresholds = options.thresholds_for(source.first, method)
    names = _output_names(output, thresholds, [options.save_fragments, options.save_graph])
    wide = np.dtype(f"u{np.dtype(kernels.running.index_type(source.box.size)).itemsize}")
    info = VolumeInfo(first.shape, options.dtype or wide, voxel_size=first.voxel_size, offset=first.offset)
    digest = options.graph and graph_file.digest(Path(options.graph))
    recipes = Recipes(source, options.segmenting.of_methods.given(), digest, options.block, info.dtype)
    add = functools.partial(job.output, protected=protected, options=options.writing, block=options.block)
    outputs: dict[float | str, VolumeOutput] = {
        threshold: add(name, info, recipe=recipes.labels(threshold)) for threshold, name in names.items()
    }
    if options.save_fragments:  # they keep what training chose, for cutting again
        keys = ["method", "threshold"] * method.knows_threshold(source.first) + ["min_size"]
        chosen = info.replace(attrs={key: first.attrs[key] for key in keys if key in first.attrs})
        outputs["fragments"] = add(options.save_fragments, chosen, recipe=recipes.fragments())
    graph = None
    if options.save_graph:
        graph = FileOutput(
            job,
            Path(options.save_graph),
            recipe=recipes.graph(),
            saved_as=graph_file.SAVED_AS,
            stamp_of=graph_file.stamp_of,
            protected=[affinities, options.fragments, options.mask, *protected],
            overwrite=options.writing.overwrite,
        )
        job.add(graph)
    pending = {key: each for key, each in outputs.items() if not each.finished}
    return pending, graph if graph and not graph.finished else None


def _plan(source: Source, options: SegmentOptions, job: Job) -> dict[str, Any]:
    default = job.memory(options.memory, budget.default_memory())
    if job.cluster.stage is None and not job.dry_run:  # or another machine may take the graph
        budget.check_fragments(source, options.memory, saved=bool(options.save_graph))
    block = budget.plan_block(source, options.block, options.memory, default, job.grain, job.workers)
    # Labels are written in whole chunks, if the memory allows.
    rounded = triple(np.minimum(-(-np.array(block) // job.grain) * job.grain, source.box.shape))
    source = source.surveyed(thorough=not job.dry_run)
    return {
        "block": block,
        "written": rounded if math.prod(rounded) * budget.WRITTEN_BYTES <= budget.spare(default) else block,
        "binary": bool(source.layout and source.layout.binary),
        "background": source.method.background,
    }


def _open_job(affinities: Any, output: Name, options: SegmentOptions, job: Job) -> list[Stage]:
    from volnet.segmentation.recipes import by_version_1
    from volnet.segmentation.stages import Segmentation

    job.enter(kernels.running.using_threads(job.threads(options.threads)))
    source = _open_source(affinities, output, options, job)
    outputs, graph = _open_outputs(affinities, output, options, source, job)
    if job.finished:
        return []
    plan = job.plan(lambda: _plan(source, options, job))
    if "background" in plan:
        source = source.with_survey(plan["binary"], plan["background"])
    else:  # the job is finished by the rules that made its first blocks
        source = by_version_1(source, options.segmenting.of_methods.given(), plan["binary"])
    tiling, written = (Tiling(source.box, triple(plan[key])) for key in ("block", "written"))
    if levels := ", ".join(f"{key:g}" for key in outputs if key != "fragments"):
        blocks = f", in {len(tiling)} blocks of {format_shape(tiling.block)}" * (len(tiling) > 1)
        log.info("Segmenting by %s at threshold %s%s.", source.method.name, levels, blocks)
    saved = Path(options.graph) if options.graph else None
    return Segmentation(job, source, tiling, written, outputs, graph, saved, options.memory).stages()
