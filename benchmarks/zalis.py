"""Both passes of constrained ZALIS against the malis package, on a U-Net's prediction for FIB-25.

    python benchmarks/zalis.py

Needs ../shared/data and requirements-segmentation.txt.
"""

from functools import partial

import numpy as np
from segmentation import NEAREST, best_time, compare, load

import volnet


def import_malis():
    import scipy.misc

    scipy.misc.comb = scipy.special.comb  # malis imports it from where SciPy once had it
    import malis

    return malis


def edge_ends(shape):
    """The two voxels of each edge, as malis takes them, where an edge that leaves the volume is a loop."""
    first = np.stack([np.arange(np.prod(shape), dtype=np.uint64).reshape(shape)] * 3)
    second = first.copy()
    for axis in range(3):
        second[axis].swapaxes(0, axis)[1:] = first[axis].swapaxes(0, axis)[:-1]
    return first.ravel(), second.ravel()


def against_malis(name, affinities, labels):
    malis = import_malis()
    # The lists of edges and the true affinities are made once, outside malis's time.
    ends, true, ids = (
        edge_ends(labels.shape),
        volnet.affinities_from_labels(labels),
        labels.astype(np.uint64).ravel(),
    )

    def peer():
        merger = malis.malis_loss_weights(ids, *ends, np.maximum(affinities, true).ravel(), 0)
        return merger, malis.malis_loss_weights(ids, *ends, np.minimum(affinities, true).ravel(), 1)

    volnet.zalis(affinities[:, :2], labels[:2], True)
    theirs, (merger, _) = best_time(peer)
    for threads in (None, 1):
        ours, result = best_time(
            partial(volnet.zalis, affinities, labels, True, offsets=NEAREST, threads=threads)
        )
        assert result.merger.sum() == merger.sum(dtype=np.int64)
        compare(f"constrained ZALIS, {name}, {threads or 'all'} threads", ours, "malis", theirs, 6)


if __name__ == "__main__":
    levels, _, truth = load()
    # Undoing the rounding to bytes gives what a net does in training: floats without ties.
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, levels[:3].shape)
    floats = ((levels[:3] + noise) / 255).clip(0, 1).astype(np.float32)
    patch = np.s_[20:60, 60:100, 100:140]
    against_malis("a patch of 40 x 40 x 40", floats[:, *patch].copy(), truth[patch].copy())
    against_malis("the whole volume", floats, truth)
