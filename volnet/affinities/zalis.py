"""ZALIS: weigh each affinity by the pairs of voxels that it wrongly joins or parts."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from volnet.affinities.checks import check_layout
from volnet.affinities.edges import (
    Affinities,
    edge_ends,
    edges_within,
    full_scale,
    probabilities,
    weaker_voxels,
)
from volnet.affinities.ids import as_volume, renumber
from volnet.affinities.layouts import DEFAULT_OFFSETS, MAP_LAYOUTS, resolve_layout
from volnet.errors import InputError, did_you_mean
from volnet.geometry import triple
from volnet.kernels.graph.maximin import bottleneck_pairs
from volnet.kernels.graph.running import run, using_threads
from volnet.kernels.graph.sort import falling_keys
from volnet.volumes import as_labels, as_mask

NORMALIZATIONS = ("none", "frac", "num", "pair")


@dataclass(frozen=True)
class Zalis:
    """The pairs whose bottleneck each edge is, and how all pairs fare at an affinity of 0.5."""

    merger: np.ndarray  # pairs of two objects
    splitter: np.ndarray  # pairs of one object
    tp: float  # pairs of one object that are joined
    fn: float  # pairs of one object that are parted
    fp: float  # pairs of two objects that are joined
    tn: float  # pairs of two objects that are parted
    voxels: int  # those with a label

    @property
    def weights(self) -> np.ndarray:
        """The factor for each edge's loss."""
        return self.merger + self.splitter

    @property
    def rand_error(self) -> float:
        """The share of all pairs of labelled voxels that are wrongly joined or parted."""
        return (self.fp + self.fn) / max(self.voxels * (self.voxels - 1) // 2, 1)


def _count(
    nearest: np.ndarray, present: np.ndarray, objects: np.ndarray, mass: np.ndarray, constrained: bool
) -> tuple[np.ndarray, np.ndarray]:
    keys = falling_keys(nearest)
    if not constrained:
        return bottleneck_pairs(keys, present, objects, mass)
    true = np.zeros_like(present)
    for channel, offset in zip(true, DEFAULT_OFFSETS, strict=True):
        near, far = edge_ends(objects.shape, offset)
        channel[near] = (objects[near] == objects[far]) & (objects[near] != 0)
    passes = [((keys + 1) * ~true, present, objects, mass), (keys, present & true, objects, mass)]
    (merger, _), (_, splitter) = run(bottleneck_pairs, passes)
    return merger, splitter


def _on_channels(counts: np.ndarray, affinities: Affinities) -> np.ndarray:
    """Counts of the edges between neighbours, in the affinities' own channels."""
    if affinities.offsets == DEFAULT_OFFSETS:
        return counts
    out = np.zeros(affinities.values.shape, counts.dtype)
    for axis, channel, kept, stored in affinities.nearest_places():
        out[channel][stored] = counts[axis][kept]
    return out


def _on_voxels(counts: np.ndarray, interior: np.ndarray) -> np.ndarray:
    """Each edge's count, given to the voxel that set its affinity. A tie goes to the earlier voxel."""
    out = np.zeros(interior.shape, counts.dtype)
    for channel, offset in zip(counts, DEFAULT_OFFSETS, strict=True):
        near, far = edge_ends(interior.shape, offset)
        own = channel[near] * (interior[near] < interior[far])
        out[near] += own
        out[far] += channel[near] - own
    return out


def weigh(
    affinities: Affinities,
    labels: np.ndarray,
    *,
    constrained: bool,
    mask: np.ndarray | None = None,
    edge_mask: np.ndarray | None = None,
    normalization: str = "none",
) -> Zalis:
    """`zalis` of checked inputs, with the counts in the default layout."""
    objects, _ = renumber(labels, mask)
    present = edges_within(np.ones(labels.shape, bool) if mask is None else mask, DEFAULT_OFFSETS)
    present[~affinities.axes()] = False
    if edge_mask is not None:
        present &= Affinities(edge_mask, affinities.offsets).nearest()
    labelled = objects != 0
    voxels = int(np.count_nonzero(labelled))
    if voxels >= 2**32:
        raise InputError("ZALIS counts the pairs of at most 4 billion voxels. Use a smaller --region.")
    mass = labelled.astype(np.int64)
    if normalization == "frac":
        mass = mass / np.bincount(objects.reshape(-1))[objects]
    nearest = affinities.nearest()
    merger, splitter = _count(nearest, present, objects, mass, constrained)

    half = full_scale(nearest) / 2
    fn, fp = (splitter * (nearest < half)).sum().item(), (merger * (nearest > half)).sum().item()
    tp, tn = splitter.sum().item() - fn, merger.sum().item() - fp
    if normalization in ("num", "pair"):
        divisor = max(voxels if normalization == "num" else voxels * (voxels - 1), 1)
        merger, splitter = merger / float(divisor), splitter / float(divisor)
    return Zalis(merger, splitter, tp, fn, fp, tn, voxels)


def zalis(
    affinities: np.ndarray,
    labels: np.ndarray,
    constrained: bool = False,
    *,
    offsets: Any = None,
    layout: str | None = None,
    mask: np.ndarray | None = None,
    normalization: str = "none",
    threads: int | None = None,
) -> Zalis:
    """Count, for each edge, the pairs of voxels whose best path has it as its weakest edge.

    `affinities` is `(channel, z, y, x)` and `labels` is `(z, y, x)`, or they are `(2, y, x)` and `(y, x)`.
    The result's `merger` counts pairs of two ids and its `splitter` pairs of one, as `int64` in the shape
    of `affinities`. Paths use only edges between neighbours. Voxels of label 0 carry paths and are in no
    pair. Ties go by edge index.

    With `constrained`, the merger pass first joins all true edges, and the splitter pass uses no others
    (Funke et al., 2019). `mask` removes voxels or, in the shape of `affinities`, edges. `layout` may be
    "boundary" or "interior" for a map in the shape of `labels`, which gets counts for each voxel.
    `normalization` makes them `float64`: "frac" counts a voxel as 1 / the size of its object, and "num"
    and "pair" divide by N and by N(N - 1), for N labelled voxels.
    """
    if normalization not in NORMALIZATIONS:
        raise InputError(
            f'"{normalization}" is not a normalization. {did_you_mean(normalization, NORMALIZATIONS)}'
        )
    array, name = np.asarray(affinities), "The array of affinities"
    shape = array.shape
    if np.ndim(labels) == 2 and array.ndim == (2 if layout in MAP_LAYOUTS else 3):
        array = array[..., None, :, :]
        if shape[0] == 2 and offsets is None and layout not in MAP_LAYOUTS:
            offsets = DEFAULT_OFFSETS[1:]
            if layout == "znn":
                offsets, layout = offsets[::-1], None
    found = resolve_layout(name, array.shape, layout=layout, offsets=offsets)
    if found.has_foreground:
        raise InputError('ZALIS takes no foreground. Pass the second channel, with layout="interior".')
    values = probabilities(array, found, name)
    check_layout(found, lambda box: array[..., *box.slices], triple(values.shape[1:]), name)
    edges = Affinities(weaker_voxels(values[0], found.offsets) if found.is_map else values, found.offsets)

    edge_mask = None
    if mask is not None and not found.is_map and np.shape(mask) == shape:
        mask, edge_mask = None, np.asarray(mask).reshape(values.shape) != 0
    ids = as_labels(as_volume(labels, edges.shape, "the labels")).read()
    inside = None if mask is None else as_mask(as_volume(mask, edges.shape, "the mask")).read()
    with using_threads(threads):
        result = weigh(
            edges, ids, constrained=constrained, mask=inside, edge_mask=edge_mask, normalization=normalization
        )
    merger, splitter = (
        (_on_voxels(counts, values[0]) if found.is_map else _on_channels(counts, edges)).reshape(shape)
        for counts in (result.merger, result.splitter)
    )
    return replace(result, merger=merger, splitter=splitter)
