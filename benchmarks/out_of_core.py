"""Segmentation beyond memory: time and memory as the volume grows, and what blocks do to the mutex watershed.

    python benchmarks/out_of_core.py [growth mutex] [--voxels 1e8 1e9] [--memory 2G] [--folder DIR]

Needs ../shared/data and tensorstore. The large input repeats a U-Net's prediction for FIB-25, mirrored along
each axis, so it has a real prediction's fragments and contacts. It is a compressed Zarr whose chunks are hard
links to those of one period: it takes 60 MB at any size, and is decoded like any other.
"""

import argparse
import itertools
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from segmentation import NEAREST, in_new_process, load, megabytes

import volnet

CHUNK = 80


def mirrored(levels):
    """One period of the endless volume. An edge is stored at its later voxel, so a mirror moves it by one."""
    for axis in range(3):
        along = np.moveaxis(levels, axis + 1, 1).copy()
        along[axis, 0] = along[axis, 1]
        back = along[:, ::-1].copy()
        back[axis, 1:] = along[axis, :0:-1]
        levels = np.moveaxis(np.concatenate([along, back], axis=1), 1, axis + 1)
    return levels


def write_period(folder):
    import tensorstore

    period = mirrored(load()[0][:3, :, :, : 3 * CHUNK])
    metadata = {"shape": period.shape, "chunks": [3, *[CHUNK] * 3], "dtype": "|u1"}
    spec = {"driver": "zarr", "kvstore": f"file://{folder}", "metadata": metadata}
    tensorstore.open(spec, create=True).result().write(period).result()


def link_cube(period, folder, side):
    folder.mkdir()
    metadata = json.loads((period / ".zarray").read_text())
    counts = np.array(metadata["shape"][1:]) // CHUNK
    (folder / ".zarray").write_text(json.dumps(metadata | {"shape": [3, side, side, side]}))
    for chunk in itertools.product(range(-(-side // CHUNK)), repeat=3):
        os.link(period / "0.{}.{}.{}".format(*chunk % counts), folder / "0.{}.{}.{}".format(*chunk))


def peak_bytes():
    return megabytes("VmHWM") * 2**20


def timed_stages(affinities, output, memory):
    """The seconds of each stage, the peak of the process in it, and what the dry run foresaw."""
    options = {"offsets": NEAREST, "memory": memory}
    volnet.segment(affinities, output.with_name("warm.npy"), region="0:20,0:20,0:20", block=10, **options)
    foreseen, found = volnet.segment(affinities, output, dry_run=True, **options), {}
    for stage in foreseen["stages"]:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        start = time.perf_counter()
        volnet.segment(affinities, output, stage=stage["name"], **options)
        found[stage["name"]] = time.perf_counter() - start, peak_bytes()
    return found, foreseen


def timed_scores(labels, memory):
    start = time.perf_counter()
    report = volnet.evaluate(labels, labels, memory=memory, worst=0)
    return time.perf_counter() - start, peak_bytes(), report


def growth(folder, arguments):
    write_period(folder / "period")
    costs = []
    for side in (round(voxels ** (1 / 3)) for voxels in arguments.voxels):
        place, voxels = folder / str(side), side**3
        place.mkdir()
        link_cube(folder / "period", place / "a.zarr", side)
        stages, foreseen = in_new_process(timed_stages, place / "a.zarr", place / "l.zarr", arguments.memory)
        seconds = sum(seconds for seconds, _ in stages.values())
        costs.append(seconds / voxels)
        print(
            f"{voxels:.2g} voxels under --memory {arguments.memory}: {seconds:.1f} s, "
            f"{1e9 * costs[-1]:.0f} ns a voxel"
        )
        for (name, (seconds, peak)), planned in zip(stages.items(), foreseen["stages"], strict=True):
            print(
                f"  {name:9} {planned['tasks']:4} tasks {seconds:6.1f} s, peak {peak / 2**30:.2f} GB "
                f"(dry run: {3600 * planned['hours']:.0f} s, {planned['memory'] / 2**30:.2f} GB)"
            )
        seconds, peak, report = in_new_process(timed_scores, place / "l.zarr", arguments.memory)
        assert report["voxels"] == voxels
        print(f"  evaluate of its {report['segments']} segments {seconds:.1f} s, peak {peak / 2**30:.2f} GB")
    print(f"time for each voxel, largest against smallest: {costs[-1] / costs[0]:.2f}x (target 1.5x at most)")


def mutex(folder, arguments):
    levels, offsets, truth = load()
    volnet.write_volume(folder / "a.h5", levels, offsets=offsets)
    options = {"method": "mutex", "min_size": 100}
    whole = volnet.segment(levels, offsets=offsets, **options)
    print(f"mutex, whole volume: VOI {volnet.evaluate(whole, truth)['voi']:.3f} against the truth")
    for block in (128, 64):
        volnet.segment(folder / "a.h5", folder / f"{block}.h5", block=block, **options)
        labels = volnet.read_volume(folder / f"{block}.h5")
        apart = volnet.evaluate(labels, whole)
        print(
            f"  blocks of {block}: VOI {volnet.evaluate(labels, truth)['voi']:.3f} against the truth; "
            f"against the whole, split {apart['voi_split']:.3f}, merge {apart['voi_merge']:.3f}, "
            f"adapted Rand {apart['adapted_rand_error']:.3f}"
        )


if __name__ == "__main__":
    parts = {"growth": growth, "mutex": mutex}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=" ".join(parts))
    parser.add_argument("--voxels", nargs="+", type=float, default=[1e8, 1e9])
    parser.add_argument("--memory", default="2G")
    parser.add_argument("--folder", help="Where to work. 10^9 voxels take 3 GB there meanwhile.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for name in arguments.parts or parts:
            parts[name](Path(folder).resolve(), arguments)
