"""Segmentation beyond memory: time and memory as the volume grows, and what blocks do to the mutex watershed.

    python benchmarks/out_of_core.py [growth memory workers mutex] [--voxels 1e8 1e9] [--memory 2G]

Needs ../shared/data and tensorstore. The large input repeats a U-Net's prediction for FIB-25, mirrored along
each axis, so it has a real prediction's fragments and contacts. It is a compressed Zarr whose chunks are hard
links to those of one period: it takes 60 MB at any size, and is decoded like any other.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from segmentation import NEAREST, in_new_process, load, megabytes

import volnet
from volnet.jobs import runner
from volnet.segmentation.sharded.merging import FLOORS, Merging
from volnet.volumes import open_volume, pieces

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
    return int(megabytes("VmHWM") * 2**20)


def timed_steps(affinities, output, options):
    """On one thread: the idle process's memory, the plan, and each step's stage, tasks, CPU seconds and peak.

    Also the contacts that each level of the tree took in, in each sweep.
    """
    options = {"offsets": NEAREST, "threads": 1, **options}
    for graph in (None, output.with_name("warm.graph")):  # loads the kernels
        warm = {"region": "0:20,0:20,0:20", "block": 10, "save_graph": graph, "overwrite": True}
        volnet.segment(affinities, output.with_name("warm.zarr"), **options | warm)
    idle, plan, steps, taken = int(megabytes("VmRSS") * 2**20), {}, [], []
    run_share, merged = runner.run_share, Merging._merged

    def timed(job, stage):
        plan.update(job.ledger.plan)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        start = time.process_time()
        run_share(job, stage)
        steps.append((stage.group, stage.count, time.process_time() - start, peak_bytes()))
        print(f"    {stage.name} {stage.title}: {stage.count} tasks, {steps[-1][2]:.1f} s", file=sys.stderr)

    def counted(self, graph, level, floor):
        count, table = len(graph["rows"]), merged(self, graph, level, floor)
        taken.append((len(steps), level, count, floor, int((table["ranks"] == len(FLOORS)).sum())))
        return table

    start = time.process_time()
    with mock.patch.object(runner, "run_share", timed), mock.patch.object(Merging, "_merged", counted):
        volnet.segment(affinities, output, **options)
    return time.process_time() - start, idle, plan, steps, taken


def cube(folder, voxels):
    side = round(voxels ** (1 / 3))
    if not (folder / "period").exists():
        write_period(folder / "period")
    if not (folder / f"{side}.zarr").exists():
        link_cube(folder / "period", folder / f"{side}.zarr", side)
    return folder / f"{side}.zarr", side**3


def measured(folder, voxels, memory):
    """Print the figures of one run. Gives its labels' name and its seconds for each voxel."""
    (affinities, voxels), output = cube(folder, voxels), folder / f"labels-{voxels:g}-{memory}.zarr"
    seconds, idle, plan, steps, taken = in_new_process(timed_steps, affinities, output, {"memory": memory})
    alone = seconds - sum(spent for _, tasks, spent, _ in steps if tasks > 1)
    print(
        f"{voxels:.2g} voxels under --memory {memory}: {seconds:.1f} s, {1e9 * seconds / voxels:.0f} ns a "
        f"voxel, {alone / seconds:.1%} alone; idle {idle >> 20} MB; {plan['block']}, {plan['tree']}"
    )
    for name, own in itertools.groupby(steps, lambda step: step[0]):
        _, tasks, spent, peaks = zip(*own, strict=True)
        print(f"  {name:9} {sum(tasks):4} tasks {sum(spent):7.1f} s, peak {max(peaks) >> 20} MB")
    total = sum(count for step, _, count, *_ in taken if step == taken[0][0])
    for (_, level), own in itertools.groupby(taken, lambda part: part[:2]):
        *_, counts, floors, tied = zip(*own, strict=True)
        print(
            f"  level {level}: {len(counts)} parts take {sum(counts) / total:.1%} of {total} contacts, up to "
            f"{max(counts)}, down to {max(floors):.3f}; they hand up {sum(tied)} that no sweep can leave out"
        )
    return output, seconds / voxels


def growth(folder, arguments):
    costs = [measured(folder, voxels, arguments.memory)[1] for voxels in arguments.voxels]
    print(f"time for each voxel, largest against smallest: {costs[-1] / costs[0]:.2f}x (target 1.3x at most)")


def are_equal(*names):
    with open_volume(names[0]) as one, open_volume(names[1]) as other:
        return all(np.array_equal(one.read(box), other.read(box)) for box in pieces(one.info))


def little_memory(folder, arguments):
    labels = [measured(folder, 5e8, memory)[0] for memory in ("200M", "8G")]
    print(f"the labels are equal: {are_equal(*labels)}")


def workers(folder, arguments):
    """The whole command, with one thread for each worker."""
    (affinities, voxels), seconds = cube(folder, arguments.voxels[-1]), []
    command = [Path(sys.executable).with_name("volnet"), "segment", "--layout=volnet", "--threads=1"]
    for count in arguments.workers:
        start = time.perf_counter()
        options = f"--workers={count}", f"--memory={arguments.memory}"
        subprocess.run([*command, *options, affinities, folder / f"{count}-workers.zarr"], check=True)
        seconds.append(time.perf_counter() - start)
        print(f"{voxels:.2g} voxels on {count} workers: {seconds[-1]:.1f} s, {seconds[0] / seconds[-1]:.2f}x")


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
    parts = {"growth": growth, "memory": little_memory, "workers": workers, "mutex": mutex}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=" ".join(parts))
    parser.add_argument("--voxels", nargs="+", type=float, default=[1e8, 1e9])
    parser.add_argument("--memory", default="2G")
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--folder", help="Where to work. 10^9 voxels take 3 GB there meanwhile.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for name in arguments.parts or parts:
            parts[name](Path(folder).resolve(), arguments)
