"""Segmentation and scoring against their peers, on a U-Net's prediction for FIB-25.

    python benchmarks/segmentation.py [components agglomerate mutex scores growth]

Needs ../shared/data and requirements-segmentation.txt. Everything is in memory and compiled, each peer gets
its input in the form that it likes best, and a job is repeated for as long as three seconds allow.
"""

import contextlib
import multiprocessing
import os
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import h5py
import numpy as np

import volnet

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
NEAREST = [[-1, 0, 0], [0, -1, 0], [0, 0, -1]]
SWEEP = [step / 20 for step in range(1, 20)]


def load():
    """The affinities as bytes, their offsets and the truth."""
    with h5py.File(DATA / "fib25_affinities.h5") as predicted, h5py.File(DATA / "fib25.h5") as labelled:
        return (
            predicted["main"][...],
            predicted["main"].attrs["offsets"].tolist(),
            labelled["test/labels"][...],
        )


def best_time(job, budget=3.0):
    """The least seconds that a job took, and its result."""
    times = []
    while sum(times) < budget and len(times) < 15:
        start = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - start)
    return min(times), result


def compare(name, ours, peer, theirs, target):
    verdict = "met" if theirs / ours >= target else "MISSED"
    print(f"{name}: {ours:.4f} s, {peer} {theirs:.3f} s: {theirs / ours:.1f}x (target {target}x, {verdict})")


def same_partition(a, b):
    return volnet.evaluate(a, b.astype(np.int64) + 1, trust_labels=True)["voi"] == 0


def components():
    import cc3d

    levels = load()[0][:3]

    def peer(values, cut):
        z, y, x = (values > cut).view(np.uint8)
        # It reads only each voxel's bits for -x, -y and -z, with x the fastest axis.
        return cc3d.color_connectivity_graph((x * np.uint8(2) | y * np.uint8(8) | z * np.uint8(32)).T, 6).T

    floats = levels / np.float32(255)
    for values, threshold, cut in (
        (levels, 0.5, 127),
        (levels, 0.9, 229),
        (floats, 0.5, 0.5),
        (floats, 0.9, 0.9),
    ):
        theirs, expected = best_time(partial(peer, values, cut))
        for stated, offsets in (("offsets", NEAREST), ("no layout", None)):
            job = partial(volnet.segment, values, method="components", threshold=threshold, offsets=offsets)
            ours, labels = best_time(job, 10)
            assert same_partition(labels, expected)
            compare(f"components, {values.dtype} at {threshold}, {stated} stated", ours, "cc3d", theirs, 3)


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measured(job):
    """Seconds, the process's peak memory, and how much of that the job added."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    seconds = best_time(job)[0]
    return seconds, megabytes("VmHWM"), megabytes("VmHWM") - before


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextlib.contextmanager
def no_stdout():
    """waterz prints from C++."""
    kept = os.dup(1)
    with Path(os.devnull).open("w") as null:
        os.dup2(null.fileno(), 1)
    yield
    os.dup2(kept, 1)


def run_waterz():
    import waterz

    levels, _, truth = load()
    floats = levels[:3] / np.float32(255)
    del levels
    with no_stdout():
        next(waterz.agglomerate(floats[:, :4].copy(), [0.5]))
        cost = measured(lambda: next(waterz.agglomerate(floats, [0.5])) is None)
        scores = [volnet.evaluate(labels, truth) for labels in waterz.agglomerate(floats, SWEEP)]
    return cost, min(scores, key=lambda score: score["voi"])


def run_ours(method, copies=1, floats=False):
    """The cost of a method on the volume, mirrored `copies` times along z."""
    levels, offsets, _ = load()
    if copies > 1:
        levels = np.pad(levels, [(0, 0), (0, (copies - 1) * levels.shape[1]), (0, 0), (0, 0)], "symmetric")
    if floats:  # as waterz gets them
        levels, offsets = levels[:3] / np.float32(255), NEAREST
    options = {"method": method, "offsets": offsets, "threshold": 0.9 if method == "components" else 0.5}
    volnet.segment(levels[:, :4], **options)
    return measured(lambda: volnet.segment(levels, **options) is None)


def agglomerate():
    levels, offsets, truth = load()
    sweep = volnet.evaluate(levels, truth, offsets=offsets, voxel_size=10)["sweep"]
    best = min(sweep, key=lambda row: row["voi"])
    (theirs, their_peak, their_rise), their_best = in_new_process(run_waterz)
    for name, floats in (("three float32 channels", True), ("six uint8 channels", False)):
        ours, peak, rise = in_new_process(run_ours, "agglomerate", 1, floats)
        compare(f"fragments and agglomeration, {name}", ours, "waterz", theirs, 30)
        print(f"  peak of the process: {peak:.0f} MB, waterz {their_peak:.0f} MB: {peak / their_peak:.2f}")
        print(
            f"  the job's: {rise:.0f} MB, waterz {their_rise:.0f} MB: {rise / their_rise:.2f} (target 0.33)"
        )
    cuts = (volnet.segment(levels, offsets=offsets, threshold=each, long_range=True) for each in SWEEP)
    far = min((volnet.evaluate(labels, truth) for labels in cuts), key=lambda score: score["voi"])
    for name, score in (("volnet", best), ("volnet with --long-range", far), ("waterz", their_best)):
        print(f"  {name} at its best: VOI {score['voi']:.3f}, adapted Rand {score['adapted_rand_error']:.3f}")
    print(f"  volnet's best threshold is {best['threshold']} (target: VOI under 1.0, aiming for 0.87)")


def mutex():
    import mwatershed
    from bioimage_cpp.segmentation import mutex_watershed

    levels, offsets, _ = load()
    floats = levels / np.float32(255)
    signed, split = floats.astype(np.float64) - 0.5, np.concatenate([floats[:3], 1 - floats[3:]])
    peers = {
        "mwatershed": best_time(lambda: mwatershed.agglom(signed, offsets))[0],
        "bioimage-cpp": best_time(lambda: mutex_watershed(split, offsets, 3))[0],
    }
    print("mutex peers: " + ", ".join(f"{name} {seconds:.1f} s" for name, seconds in peers.items()))
    peer = min(peers, key=peers.get)
    # Undoing the rounding to bytes takes away the ties, and makes the sort three times as long.
    dithered = (floats + np.random.default_rng(0).uniform(-0.5, 0.5, floats.shape) / 255).clip(0, 1)
    for values in (levels, dithered.astype(np.float32)):
        volnet.segment(values[:, :4], method="mutex", offsets=offsets)
        ours = best_time(partial(volnet.segment, values, method="mutex", offsets=offsets))[0]
        compare(f"mutex, {values.dtype}", ours, peer, peers[peer], 4)


def scores():
    from skimage.metrics import adapted_rand_error, contingency_table, variation_of_information

    levels, offsets, truth = load()
    labels = volnet.segment(levels, offsets=offsets)

    def peer():
        table = contingency_table(truth, labels, ignore_labels=[0], sparse_type="array")  # for both scores
        voi = variation_of_information(truth, labels, table=table / table.sum())
        return voi.sum(), adapted_rand_error(truth, labels, table=table)[0]

    ours, report = best_time(lambda: volnet.evaluate(labels, truth), 10)
    theirs, expected = best_time(peer)
    np.testing.assert_allclose((report["voi"], report["adapted_rand_error"]), expected)
    compare("VOI and Rand", ours, "scikit-image", theirs, 8)


def growth():
    for method in ("components", "agglomerate", "mutex"):
        small, large = (in_new_process(run_ours, method, copies) for copies in (1, 10))
        print(
            f"{method} at ten times the volume: {large[0] / small[0]:.1f}x the time ({large[0]:.2f} s), "
            f"{large[2] / small[2]:.1f}x the job's memory ({large[2]:.0f} MB)"
        )
    levels, offsets, truth = load()
    pair = volnet.segment(levels, offsets=offsets), truth
    tiled = [np.concatenate([ids + copy * ids.max() * (ids > 0) for copy in range(10)]) for ids in pair]
    small, large = (best_time(partial(volnet.evaluate, *each))[0] for each in (pair, tiled))
    print(f"VOI and Rand at ten times the volume: {large / small:.1f}x the time ({large:.2f} s)")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (components, agglomerate, mutex, scores, growth)}
    for name in sys.argv[1:] or jobs:
        jobs[name]()
