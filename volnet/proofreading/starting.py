"""Start a project: segment the affinities as `segment` does, and keep the fragments and their graph."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from volnet.files.atomic import saving
from volnet.files.recipe import Recipe
from volnet.geometry import Triple
from volnet.jobs.job import Job, TemporaryJob
from volnet.jobs.runner import run_job
from volnet.jobs.stages import Stage, block_stage
from volnet.jobs.tiling import Tiling
from volnet.kernels.graph.indices import index_type
from volnet.kernels.graph.merging import Rule, merge_regions
from volnet.kernels.graph.pairs import MARK
from volnet.progress import Progress
from volnet.proofreading.answers import HEADER
from volnet.proofreading.folder import ANSWERS, FRAGMENTS, GRAPH, Record
from volnet.proofreading.graph import Contacts, Graph
from volnet.segmentation.budget import default_memory, plan_block
from volnet.segmentation.cuts import Cut, cuts_of_volume
from volnet.segmentation.methods.agglomerate import favoured_size
from volnet.segmentation.outputs import labels_info
from volnet.segmentation.source import Source
from volnet.volumes import WriteOptions

log = logging.getLogger(__name__)


def start(folder: Path, record: Record, source: Source, memory: int | None, progress: Progress) -> None:
    """The record is written first, so that the files of an interrupted start are known as the project's."""
    source = source.surveyed()
    block = plan_block(source, None, memory, default_memory(), source.first.info.chunks or (1, 1, 1))
    record.write(folder)
    shutil.rmtree(folder / GRAPH, ignore_errors=True)
    with TemporaryJob(folder / GRAPH, progress) as job:
        cut = next(cuts_of_volume(job, source, [record.threshold], block, memory))
        _write_fragments(folder / FRAGMENTS, source, cut, block, progress)
        assert cut.ids is not None
        sizes, segments, rows = cut.fragments.sizes, cut.ids, cut.fragments.contacts(saved=True)
    favour = getattr(source.method, "favour_small", None)
    favour = favoured_size(np.bincount(segments, sizes)) if favour is None else favour
    make_graph(sizes, segments, rows, favour).save(folder / GRAPH)
    if not (folder / ANSWERS).exists():
        with saving(folder / ANSWERS) as file:
            file.write(HEADER)
    replace(record, favour=favour, background=max(source.method.background or 0.0, 0.0), ready=True).write(
        folder
    )
    log.info("%s has %d fragments in %d segments.", folder, len(sizes) - 1, segments.max())


def make_graph(sizes: np.ndarray, segments: np.ndarray, rows: np.ndarray, favour: float) -> Graph:
    """From the contacts' `rows`. Whatever rule made the segments, their trees follow the mean affinity."""
    rows, index = rows[rows[:, MARK] > 0], index_type(len(sizes))
    contacts = Contacts.of(rows, index)
    inner = rows[(segments[contacts.a] == segments[contacts.b]) & (segments[contacts.a] != 0)]
    merges, _ = merge_regions(inner, sizes, Rule(favour=float(favour)), floor=-1.0)
    return Graph.of(sizes, segments.astype(index), contacts, merges)


def _write_fragments(path: Path, source: Source, cut: Cut, block: Triple, progress: Progress) -> None:
    def open_job(job: Job) -> list[Stage]:
        recipe, info = Recipe("proofread", 1, source.volumes), labels_info(source.first.info, None)
        output = job.output(path, info, recipe=recipe, options=WriteOptions(overwrite=True))
        job.plan(dict)
        read, blocks = Cut(cut.threshold, cut.fragments).labels, Tiling(source.box, block)
        return [block_stage("fragments", "Writing fragments", blocks, read=read, write=output.write)]

    run_job(open_job, progress=progress)
