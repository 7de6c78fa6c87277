"""`volnet segment`: turn affinities into labels."""

import functools
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from volnet.affinities.edges import from_array
from volnet.affinities.ids import as_volume
from volnet.affinities.stored import layout_of, without_colour
from volnet.errors import InputError
from volnet.geometry import Triple, format_shape, triple
from volnet.jobs.cluster import Cluster
from volnet.jobs.job import Job
from volnet.jobs.output import StagedOutput
from volnet.jobs.runner import run_job
from volnet.jobs.stages import Stage
from volnet.jobs.templates import Template
from volnet.jobs.tiling import Tiling
from volnet.jobs.volume_output import VolumeOutput, fit_files
from volnet.kernels import graph as kernels
from volnet.options import BLOCK, MASK, MEMORY, REGION, REGION_OF, THREADS, option, takes, text
from volnet.progress import Progress, silent
from volnet.segmentation import budget
from volnet.segmentation.dropping import DropOptions, only
from volnet.segmentation.job_options import SegmentationOptions
from volnet.segmentation.methods.base import Method
from volnet.segmentation.source import Source
from volnet.volumes import Name, align, as_labels, as_mask, crop, open_volume, resolve_region
from volnet.volumes.options import ReadOptions, WriteOptions
from volnet.volumes.volume import ArrayVolume, Volume

log = logging.getLogger(__name__)

USAGE = "Give AFFINITIES and OUTPUT or, to cut again, --fragments, --graph and only OUTPUT."
# The options that arrays take too, beside those of the methods.
_FOR_ARRAYS = ("threshold", "layout", "offsets", "mask", "fragments", "threads", "voxel_size")


@dataclass(frozen=True)
class SegmentOptions(SegmentationOptions):
    dropping: DropOptions = DropOptions()
    mask: Any = MASK.field(help="Segment only where this is not 0. The rest gets label 0.")
    threads: int | None = THREADS.field()
    graph: str | None = option(
        None, "With --fragments: cut this saved graph, without AFFINITIES.", text, "GRAPH"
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
        method = super().method_for(volume)
        if self.graph and self.given().keys() & {"save_graph", *method.merge_options}:
            raise InputError("--graph holds its scores already. Leave out the options for making a graph.")
        return method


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
    if for_files := sorted(
        options.given().keys() - {*_FOR_ARRAYS, *options.segmenting.declared(), *options.dropping.declared()}
    ):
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
    labels = {cut.threshold: cut.labels(last=cut.threshold == thresholds[-1]) for cut in cuts}
    if dropping := options.dropping:
        labels = {key: only(each, dropping.kept(ArrayVolume(each))) for key, each in labels.items()}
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


def _digest(graph: Path, shape: Triple) -> str:
    """What stands for a saved graph in a recipe."""
    from volnet.segmentation import graph_file, graph_folder

    return graph_folder.digest(graph, shape) if graph.is_dir() else graph_file.digest(graph)


def _open_outputs(
    affinities: Any, output: Name, options: SegmentOptions, source: Source, job: Job
) -> tuple[dict[float | str, VolumeOutput], StagedOutput | None]:
    """Those that are not finished yet, as `Segmentation` takes them."""
    from volnet.segmentation.outputs import add_outputs, label_names, labels_info
    from volnet.segmentation.recipes import Recipes

    thresholds = options.thresholds_for(source.first, source.method)
    names = label_names(Template(os.fspath(output)), thresholds, [options.save_fragments, options.save_graph])
    info = labels_info(source.first.info, options.dtype)
    digest = options.graph and _digest(Path(options.graph), source.box.shape)
    recipes = Recipes(source, options.segmenting.of_methods.given(), digest, options.block, info.dtype)
    read = [affinities, options.fragments, options.mask] if options.save_graph else []
    protected = [options.region_of, options.graph, *read]
    return add_outputs(
        job,
        names,
        info,
        recipes,
        options,
        writing=options.writing,
        block=options.block,
        protected=protected,
        dropping=options.dropping,
    )


def _plan(
    source: Source, outputs: Iterable[VolumeOutput], file: str | None, options: SegmentOptions, job: Job
) -> dict[str, Any]:
    """`file` is the saved graph that the job writes or cuts."""
    from volnet.segmentation.sharded.planning import plan_work
    from volnet.segmentation.stages import written_block

    default = job.memory(options.memory, budget.default_memory())
    fit_files(outputs, budget.spare(default), budget.WRITTEN_BYTES)
    source = source.surveyed(thorough=not job.dry_run)
    thresholds = options.thresholds_for(source.first, source.method)
    plan = plan_work(job, source, options.block, options.memory, job.grain, thresholds, file)
    return plan | {
        "written": written_block(plan["block"], job.grain, source.box.shape, default),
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
    job.preload("volnet.segmentation.stages", "volnet.segmentation.sharded.pipeline")
    file = options.save_graph if graph else options.graph
    plan = job.plan(lambda: _plan(source, outputs.values(), file, options, job))
    if "background" in plan:
        source = source.with_survey(plan["binary"], plan["background"])
    else:  # the job is finished by the rules that made its first blocks
        source = by_version_1(source, options.segmenting.of_methods.given(), plan["binary"])
    tiling, written = (Tiling(source.box, triple(plan[key])) for key in ("block", "written"))
    if levels := ", ".join(f"{key:g}" for key in outputs if key != "fragments"):
        blocks = f", in {len(tiling)} blocks of {format_shape(tiling.block)}" * (len(tiling) > 1)
        log.info("Segmenting by %s at threshold %s%s.", source.method.name, levels, blocks)
    saved = Path(options.graph) if options.graph else None
    planned = Segmentation(job, source, tiling, written, outputs, graph, saved, options.memory)
    return replace(planned, dropping=options.dropping, tree=plan.get("tree")).stages()
