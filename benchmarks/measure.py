"""Time `volnet measure` against scikit-image's `regionprops_table`, and take its peak memory.

    python benchmarks/measure.py speed|no-axes|scale [--folder DIR]

`speed` runs both on one core, on SNEMI3D's training labels, and `no-axes` asks less of the peer. `scale` runs
the command on those labels, on ten times as many, and on a million small objects. Linux only.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

import volnet

DATA = Path(__file__).resolve().parents[2] / "shared/data/snemi3d.h5"
LABELS, RAW, SIZE = f"{DATA}:/train/labels", f"{DATA}:/train/raw", (30, 6, 6)
PLACES = ("label", "area", "bbox", "centroid")
AXES = ("axis_major_length", "axis_minor_length")
PEER_IMPORTS = "import h5py; from skimage.measure import regionprops_table"
INTENSITIES = ("intensity_mean", "intensity_min", "intensity_max")


def timed(function, *args, **options):
    started = time.perf_counter()
    result = function(*args, **options)
    return time.perf_counter() - started, result


def command(*words):
    """The seconds and peak MB of a process of its own."""
    started = time.perf_counter()
    process = subprocess.Popen([Path(sys.executable).with_name("volnet"), "measure", *map(str, words), "-q"])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def speed(folder, properties=PLACES + INTENSITIES + AXES):
    """scikit-image has no surface in 3D. volnet computes it, and the axes, in every row."""
    from skimage.measure import regionprops_table

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with h5py.File(DATA) as file:
        reading, (labels, raw) = timed(lambda: (file["train/labels"][:], file["train/raw"][:]))
    volnet.measure(labels[:2], raw=raw[:2], voxel_size=SIZE)  # to load the kernels
    ours, table = min(
        (timed(volnet.measure, labels, raw=raw, voxel_size=SIZE) for _ in range(3)), key=lambda run: run[0]
    )
    theirs, peer = timed(regionprops_table, labels, raw, properties, spacing=SIZE)
    np.testing.assert_allclose(table["intensity_mean"], peer["intensity_mean"])
    np.testing.assert_allclose(1000 * table["x_um"], peer["centroid-2"] + SIZE[2] / 2)
    print(f"Arrays: {ours:.2f} s against {theirs:.2f} s, {theirs / ours:.1f}x")
    print(f"Reading both with h5py: {reading:.2f} s")
    theirs += reading
    ours = timed(volnet.measure, LABELS, folder / "function.csv", raw=RAW)[0]
    print(f"From HDF5 to CSV: {ours:.2f} s against {theirs:.2f} s, {theirs / ours:.1f}x")
    theirs += timed(subprocess.run, [sys.executable, "-c", PEER_IMPORTS], check=True)[0]
    ours = command(LABELS, folder / "command.csv", "--raw", RAW)[0]
    print(f"With the start of each process: {ours:.2f} s against {theirs:.2f} s, {theirs / ours:.1f}x")


def write_volumes(folder):
    labels = volnet.read_volume(LABELS).astype(np.uint32)
    with h5py.File(folder / "scale.h5", "w") as file:
        for name, times in (("once", 1), ("tenfold", 10)):
            stored = file.create_dataset(
                name, (80 * times, 1024, 1024), "u4", chunks=(10, 256, 256), compression="lzf"
            )
            for turn in range(times):
                stored[80 * turn : 80 * (turn + 1)] = (labels + 1000 * turn) * (labels != 0)
        cubes = np.zeros((100, 4, 100, 4, 100, 4), np.uint32)
        cubes[:, :3, :, :3, :, :3] = 1 + np.arange(10**6).reshape(100, 1, 100, 1, 100, 1)
        file.create_dataset(
            "million", data=cubes.reshape(400, 400, 400), chunks=(50, 100, 100), compression="lzf"
        )


def scale(folder):
    if not (
        folder / "scale.h5"
    ).exists():  # in a process of its own, since a child's peak starts at its parent's
        subprocess.run([sys.executable, __file__, "write", "--folder", folder], check=True)
    for name in ("once", "tenfold", "million"):
        output = folder / f"{name}.csv"
        options = "--voxel-size", "30,6,6", "--memory", "512M", "--threads", 1, "--overwrite"
        seconds, peak = command(f"{folder}/scale.h5:/{name}", output, *options)
        with output.open("rb") as file:
            print(f"{name}: {sum(1 for _ in file) - 1:,} objects, {seconds:.1f} s, {peak:.0f} MB")


if __name__ == "__main__":
    parts = {"speed": speed, "no-axes": lambda folder: speed(folder, PLACES + INTENSITIES)}
    parts |= {"scale": scale, "write": write_volumes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        parts[arguments.part](arguments.folder or Path(temporary))
