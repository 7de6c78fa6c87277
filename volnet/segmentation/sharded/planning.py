"""Whether one task takes the graph, or else the tree and the sweeps with which its parts fit the memory."""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from volnet.affinities.checks import sample_boxes
from volnet.errors import InputError
from volnet.geometry import Triple, triple
from volnet.jobs.job import Job
from volnet.jobs.tiling import Tiling
from volnet.kernels.graph.pairs import COUNT, TOTAL
from volnet.segmentation import budget
from volnet.segmentation.budget import MemoryLimit
from volnet.segmentation.cuts import labellings
from volnet.segmentation.graph_folder import is_folder_name
from volnet.segmentation.pieces import make_record
from volnet.segmentation.source import Source

_SAMPLE = (32, 64, 64)
_MOST_VOXEL_BYTES = 700  # of a graph in which each voxel is a fragment
_SMALLEST_SHARE = 64 << 20  # bytes of graph that are worth a worker
_MARGIN = 1.25
_MOST_SWEEPS, _MOST_CHILDREN = 40, 8
# What a part hands up, measured on FIB-25. On either side of a face, so many fragments' widths are open, and
# so many are frozen. This share of the rest waits for long neurites.
_OPEN_WIDTHS, _FROZEN_WIDTHS, _WAITING = 1.1, 6.0, 0.1


class Density(NamedTuple):
    """The regions and contacts for each voxel, and the share of the contacts whose mean is exactly 1."""

    regions: float
    contacts: float
    saturated: float = 0.0


@dataclass(frozen=True)
class Estimate:
    """The graph of a source that is labelled in these blocks."""

    source: Source
    tiling: Tiling
    density: Density

    def _pieces(self, voxels: float) -> float:
        faces = sum(np.subtract(self.tiling.counts, 1) / self.tiling.box.shape)
        split = 2 * faces * self.source.method.split_faces * (not self.source.fragments)
        return voxels * (self.density.regions + split)

    def in_one_task(self, *, saved: bool) -> int:
        voxels = self.tiling.box.size
        narrow = voxels < 2**32  # about where the edges of all contacts outgrow 32 bits
        each = budget.contact_bytes(self.source.method, narrow=narrow, saved=saved)
        (regions, contacts), pieces = np.multiply(self.density[:2], voxels), self._pieces(voxels)
        return max(budget.graph_bytes(regions, pieces, contacts, each), int(pieces * budget.PIECE_BYTES))

    def _merging(self, voxels: float) -> float:
        return voxels * self.density.contacts * budget.swept_bytes(self.source.method.scoring.histograms)

    def _largest(self, parts: Triple) -> int:
        sides = -(-np.array(self.tiling.counts) // parts) * self.tiling.block
        return math.prod(np.minimum(sides, self.tiling.box.shape).tolist())

    def in_cell(self, cells: Triple) -> int:
        voxels = self._largest(cells)
        joining = (
            self._pieces(voxels) * budget.PIECE_BYTES + voxels * self.density.regions * budget.NODE_BYTES
        )
        return int(max(joining, self._merging(voxels)))

    def _near_faces(self, parts: Triple, widths: float) -> float:
        """The share of the volume that lies within so many fragments' widths of a face between parts."""
        faces = sum(np.subtract(parts, 1) / self.tiling.box.shape)
        return 1 - math.exp(-2 * faces * widths / max(self.density.regions, 1e-9) ** (1 / 3))

    def handed_up(self, children: Triple, parents: Triple) -> float:
        """The bytes that a parent would take to merge all that its children leave."""
        share = _WAITING + (1 - _WAITING) * self._near_faces(children, _FROZEN_WIDTHS)
        return share * self._merging(self._largest(parents))

    def open(self, children: Triple, parents: Triple) -> float:
        """The bytes that a parent must hold at once: the regions at its children's faces."""
        voxels = self._near_faces(children, _OPEN_WIDTHS) * self._largest(parents)
        links = 2 * voxels * self.density.regions  # to a port on each face that a region lies at
        # No sweep stops among equal scores. Where most contacts tie, they join whole objects to the faces.
        tied = self._largest(parents) * max(2 * self.density.saturated - 1, 0)
        return max(self._merging(min(voxels + 2 * tied, self._largest(parents))), links * budget.LINK_BYTES)

    def at_least(self, levels: list[Triple]) -> int:
        """The memory below which the tree cannot work."""
        steps = list(itertools.pairwise(levels))
        needs = [max(self.open(*each), 2 * self.handed_up(*each) / _MOST_SWEEPS) for each in steps]
        return int(max([self.in_cell(levels[0]), *needs]))


def _contacts(regions: float) -> float:
    """For each voxel, where they cannot be counted."""
    return min(7 * regions, 3)


def _usual(source: Source) -> Density:
    method = source.method
    return Density(method.usual_regions, _contacts(method.usual_regions) * (method.merges or method.absorbs))


def _sampled(source: Source, thresholds: Sequence[float]) -> list[Density]:
    found = []
    for box in sample_boxes(source.box.shape, _SAMPLE) if thresholds else ():
        with contextlib.suppress(InputError):  # which is for the block that holds it to raise
            part, level = source.cropped(box), max(labellings(source.method, thresholds))
            record = make_record(part, Tiling(part.box, box.shape), 0, part.read(part.box), level)
            counts = len(record["sizes"]) - 1, len(record.get("contacts_0", ()))
            regions, contacts = np.divide(counts, box.size)
            edges, total = (record.get(f"contacts_{column}", np.zeros(0)) for column in (COUNT, TOTAL))
            saturated = np.count_nonzero(total == 255.0 * edges) / max(len(edges), 1)
            found.append(Density(regions, contacts if source.layout else _contacts(regions), saturated))
    return found


def _levels(estimate: Estimate, memory: int, workers: int) -> list[Triple]:
    """Halve the longest side until the cells fit and keep the workers busy. Then skip needless levels."""
    tiling, halvings = estimate.tiling, [triple(1)]
    # Cells are whole blocks, and so unequal: with one for each worker, all would wait for the largest.
    wanted = min(2 * workers - 1, estimate.in_cell(halvings[0]) // _SMALLEST_SHARE)
    while halvings[-1] != tiling.counts and (
        _MARGIN * estimate.in_cell(halvings[-1]) > memory or math.prod(halvings[-1]) < wanted
    ):
        parts = np.array(halvings[-1])
        parts[np.argmax(np.divide(tiling.box.shape, parts) * (parts < tiling.counts))] *= 2
        halvings.append(triple(np.minimum(parts, tiling.counts)))
    # One task alone takes the top, so that has only two children.
    levels, most = [halvings.pop()], 0.0
    if len(halvings) > 1:
        most = max(memory / _MARGIN, estimate.handed_up(halvings[1], halvings[0]))
    while halvings:
        parents = halvings.pop()
        if (
            len(halvings) < 2
            or math.prod(levels[-1]) > _MOST_CHILDREN * math.prod(halvings[-1])
            or estimate.handed_up(levels[-1], halvings[-1]) > most
            or _MARGIN * estimate.open(levels[-1], halvings[-1]) > memory
        ):
            levels.append(parents)
    return levels


def plan_work(
    job: Job,
    source: Source,
    given: Triple | None,
    memory: int | None,
    grain: Triple,
    thresholds: Sequence[float],
    file: str | None,
) -> dict[str, Any]:
    """The "block" and the "tree" of a job. `file` is the saved graph that it writes or cuts.

    Samples are labelled for the `thresholds`. With none, the source cannot be read yet.
    """
    default, usable = job.memory(memory, budget.default_memory()), _usable(job, memory)
    plan_block = functools.partial(budget.plan_block, source, given, memory, default, grain, job.workers)
    block, is_plain = plan_block(), not (memory or source.fragments)
    is_small = source.box.size * _MOST_VOXEL_BYTES < min(usable, _SMALLEST_SHARE)
    samples = [] if is_small or (is_plain and block == source.box.shape) else _sampled(source, thresholds)
    if samples and given is None:  # a cell is at least a block
        densest = Estimate(source, Tiling(source.box, source.box.shape), Density(*np.max(samples, axis=0)))
        block = plan_block(_MARGIN * densest.in_cell((1, 1, 1)) / source.box.size)
    return {"block": block, "tree": plan_graph(job, source, block, memory, samples, file)}


def _usable(job: Job, memory: int | None) -> int:
    return budget.spare(job.memory(memory, 2**62))


def plan_graph(
    job: Job, source: Source, block: Triple, memory: int | None, samples: list[Density], file: str | None
) -> dict[str, Any] | None:
    """The tree of a job, or None for one task. A graph that cannot fit either way is refused."""
    tiling, usable, usual = Tiling(source.box, block), _usable(job, memory), _usual(source)
    samples = samples or [usual]
    mean = Estimate(source, tiling, Density(*np.mean(samples, axis=0)))
    # A sample may have missed the tissue.
    high = replace(mean, density=Density(*np.max([*samples, usual], axis=0)))
    # With --stage, another machine may take the graph.
    may_refuse = not job.dry_run and (job.cluster.stage is None or (memory is not None and not file))
    if file and not is_folder_name(file):
        limit = MemoryLimit(memory, "Or save it as a folder of shards, with a name that ends in .graph.")
        # Samples overstate a graph, and the rows of a file that is cut will be counted.
        if (
            may_refuse
            and source.layout
            and not limit.holds(2 * (needed := mean.in_one_task(saved=True)) // 3)
        ):
            limit.require(needed, "graph as one file")
        return None
    fits = len(tiling) == 1 or _MARGIN * high.in_one_task(saved=False) <= usable
    if fits and not file and len(_levels(high, 2**62, job.workers)) == 1:
        return None
    levels = _levels(high, usable, job.workers)
    if may_refuse and not (limit := MemoryLimit(memory)).holds(needed := mean.at_least(levels)):
        limit.require(int(_MARGIN * needed), "largest part of the graph")  # more memory makes another tree
    handed = max((high.handed_up(*each) for each in itertools.pairwise(levels)), default=0)
    all_fits = not handed or _MARGIN * high.in_cell(levels[-1]) <= usable
    sweeps = 1 if all_fits else min(math.ceil(2 * handed / usable) + 1, _MOST_SWEEPS)
    return {"levels": levels, "sweeps": sweeps, "memory": usable}
