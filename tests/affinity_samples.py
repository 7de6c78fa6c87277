"""Small labels and affinities for the tests of segmentation, scores and ZALIS, and slow twins they share."""

import collections
import math
from fractions import Fraction

import h5py
import numpy as np
from hypothesis import strategies as st
from scipy import ndimage, sparse

NEAREST = [(-1, 0, 0), (0, -1, 0), (0, 0, -1)]
LONG = [*NEAREST, (-2, 0, 0), (0, 3, 0), (0, -1, -4)]

seeds = st.integers(0, 2**32 - 1)
shapes = st.tuples(st.integers(1, 5), st.integers(1, 7), st.integers(1, 9))


def edge_list(shape, offsets):
    """Every edge inside the volume as (channel, voxel, other voxel), in order of edge index."""
    return [
        (channel, voxel, other)
        for channel, offset in enumerate(offsets)
        for voxel in np.ndindex(*shape)
        for other in [tuple(v + step for v, step in zip(voxel, offset, strict=True))]
        if all(0 <= v < size for v, size in zip(other, shape, strict=True))
    ]


def in_scan_order(labels):
    """The same partition, numbered from 1 by first appearance. 0 stays 0."""
    ids = {0: 0}
    return np.array([ids.setdefault(i, len(ids)) for i in labels.ravel().tolist()]).reshape(labels.shape)


def scipy_components(linked, mask=None):
    """The components of boolean affinities in the default layout."""
    index = np.arange(linked[0].size).reshape(linked.shape[1:])
    inside = np.ones(index.shape, bool) if mask is None else mask
    pairs = []
    for axis in range(3):
        at, ok, on = (np.moveaxis(array, axis, 0) for array in (index, inside, linked[axis]))
        use = on[1:] & ok[1:] & ok[:-1]
        pairs.append([at[1:][use], at[:-1][use]])
    a, b = np.concatenate(pairs, axis=1)
    graph = sparse.coo_array((np.ones(len(a)), (a, b)), shape=(index.size, index.size))
    labels = sparse.csgraph.connected_components(graph, directed=False)[1].reshape(index.shape)
    return in_scan_order((labels + 1) * inside)


def cells(shape=(12, 30, 34), count=9, seed=0):
    """Touching convex objects."""
    rng = np.random.default_rng(seed)
    centres = rng.random((count, 3)) * shape
    voxels = np.stack(np.indices(shape), axis=-1)[..., None, :]
    return (np.square(voxels - centres).sum(axis=-1).argmin(axis=-1) + 1).astype(np.uint32)


def blurred(true_affinities, seed=0, noise=0.25):
    """What a net might predict: soft and noisy, as bytes."""
    rng = np.random.default_rng(seed)
    soft = np.minimum(true_affinities, 0.95) + rng.normal(0, noise, true_affinities.shape)
    soft = 0.5 * soft + 0.5 * ndimage.gaussian_filter(soft, (0, 1, 1, 1))
    return np.rint(255 * soft.clip(0, 1)).astype(np.uint8)


def has_edge(levels):
    """The voxels at an edge above 0, in the default layout. Where there are no edges, all."""
    found = np.full(levels.shape[1:], levels[0].size == 1)
    for channel, voxel, other in edge_list(levels.shape[1:], NEAREST):
        if levels[channel][voxel]:
            found[voxel] = found[other] = True
    return found


def balls(shape=(16, 48, 64), radius=5):
    """Objects that do not touch, on a background of 0."""
    grid = np.moveaxis(np.indices(shape), 0, -1)
    inside = np.square(grid % 16 - 8).sum(axis=-1) <= radius**2
    return ndimage.label(inside)[0].astype(np.uint32)


def save(path, array, **attrs):
    with h5py.File(path, "w") as file:
        file.create_dataset("main", data=array).attrs.update(attrs)
    return path


def slow_merge(labels, levels, offsets, *, floor, quantile=None, favour=0, small=math.inf):
    """Score every contact afresh after each merge. Ties go to the lowest pair of first ids."""
    first, edges = in_scan_order(labels), edge_list(labels.shape, offsets)
    labels = first.copy()
    while True:
        values, names, touching = collections.defaultdict(list), collections.defaultdict(list), set()
        for channel, u, v in edges:
            if 0 != labels[u] != labels[v] != 0:
                pair = tuple(sorted((labels[u], labels[v])))
                values[pair].append(int(levels[channel][u]))
                names[pair].append(sorted((first[u], first[v])))
                touching |= {pair} if channel < 3 else set()
        offers = []
        for pair in touching:
            found = sorted(values[pair])
            if quantile is None:
                score = Fraction(sum(found), 255 * len(found))
            else:
                score = Fraction(found[max(math.ceil(quantile * len(found)), 1) - 1], 255)
            voxels = min(np.count_nonzero(labels == i) for i in pair)
            boost = math.sqrt(favour / voxels)
            score = float(score) * (1 + boost) / (1 + float(score) * boost)
            if score > floor and voxels < small:
                offers.append((-score, min(names[pair]), pair))
        if not offers:
            return in_scan_order(labels)
        a, b = min(offers)[2]
        labels[labels == b] = a
