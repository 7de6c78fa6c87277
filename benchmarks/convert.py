"""Time `volnet convert` against the bare libraries, and take its peak memory.

    python benchmarks/convert.py [--gigabytes 2] [--repeats 2] [--folder DIR]

Each side is a process of its own, and the two take turns. Both use the same chunks and compression, and end
with the output on the disk. The bare side's time before it waits for the disk is shown too. Linux only.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIDE, DEPTH = 2048, 128  # sections of 4 MB, in chunks of 128 cubed
CASES = [
    ("in.h5", "out.zarr"),
    ("in.zarr", "out.h5"),
    ("in.h5", "out.tif"),
    ("in.tif", "out.raw"),
    ("in.tif", "out_slices"),
]


def open_zarr(path, shape=None):
    import tensorstore

    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{path}/0"}}
    if shape is None:
        return tensorstore.open(spec).result()
    spec["metadata"] = {
        "shape": shape,
        "data_type": "uint8",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [DEPTH] * 3}},
        "codecs": [{"name": "bytes"}, {"name": "zstd", "configuration": {"level": 1}}],
    }
    return tensorstore.open(spec, create=True).result()


def bare(source, target):
    """The plain loop that a user would write, with each format's own library and no checks."""
    import numpy as np

    if source.endswith(".h5"):
        import h5py

        array = h5py.File(source)["main"]
    elif source.endswith(".zarr"):
        array = open_zarr(source)
    else:
        import tifffile

        array = tifffile.memmap(source, mode="r")
    shape = array.shape
    rows = [
        np.s_[z : z + DEPTH, y : y + DEPTH] for z in range(0, shape[0], DEPTH) for y in range(0, SIDE, DEPTH)
    ]
    if target.endswith(".zarr"):
        output = open_zarr(target, shape)
        for row in rows:
            output[row].write(array[row]).result()
    elif target.endswith(".h5"):
        import h5py

        with h5py.File(target, "w") as file:
            output = file.create_dataset("main", shape, "uint8")
            for row in rows:
                output[row] = array[row].read().result()
    elif target.endswith(".tif"):
        import tifffile

        tifffile.imwrite(target, (array[z] for z in range(shape[0])), shape=shape, dtype="uint8")
    elif target.endswith(".raw"):
        with Path(target).open("wb") as file:
            for section in array:
                file.write(section)
    else:
        Path(target).mkdir()
        for z, section in enumerate(array):
            tifffile.imwrite(f"{target}/{z:04}.tif", section)
    print(time.time())
    for path in Path(target).glob("*.tif") if Path(target).is_dir() else [Path(target)]:
        with path.open("rb") as file:
            os.fsync(file.fileno())


def make_input(sections):
    """Noise about a grey level, which compresses about as little as an EM image does."""
    import h5py
    import numpy as np

    noise = np.random.default_rng(0).normal(128, 30, (8, SIDE, SIDE)).clip(0, 255).astype("uint8")
    with h5py.File("in.h5", "w") as file:
        dataset = file.create_dataset("main", (sections, SIDE, SIDE), "uint8")
        for z in range(sections):
            dataset[z] = np.roll(noise[z % 8], z * 131 % SIDE, 1)


def run(*command):
    """The seconds, the peak memory in MB, and the seconds until the moment that the command printed."""
    started = time.time()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        said = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return time.time() - started, usage.ru_maxrss / 1024, float(said or "nan") - started


def remove(target):
    for path in Path().glob(f"{target}*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=2, help="in steps of 0.5")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--folder", help="where the files go; it needs four times the size")
    parser.add_argument("--only", default="", help="only the cases whose output's name holds this")
    arguments = parser.parse_args()
    sections = max(round(arguments.gigabytes * 2), 1) * DEPTH
    script, volnet = (sys.executable, Path(__file__).resolve()), Path(sys.executable).with_name("volnet")
    with tempfile.TemporaryDirectory(dir=arguments.folder and Path(arguments.folder).resolve()) as folder:
        os.chdir(folder)
        run(*script, "input", str(sections))
        print(f"{sections} x {SIDE} x {SIDE} uint8, median of {arguments.repeats}")
        print(f"{'':24}{'volnet':>8}{'bare':>8}{'ratio':>7}{'unsynced':>10}{'peak MB':>9}")
        for source, target in (case for case in CASES if arguments.only in case[1]):
            if not Path(source).exists():
                run(volnet, "convert", "-q", "in.h5", source)
            ours, theirs = [], []
            for _ in range(arguments.repeats):
                for results, command in ((ours, (volnet, "convert", "-q")), (theirs, (*script, "bare"))):
                    os.sync()
                    results.append(run(*command, source, target))
                    remove(target)
            mine, plain, unsynced = (
                statistics.median(result[at] for result in results)
                for results, at in ((ours, 0), (theirs, 0), (theirs, 2))
            )
            peak = max(result[1] for result in ours)
            case = f"{source} -> {target}"
            print(f"{case:24}{mine:7.1f}s{plain:7.1f}s{mine / plain:7.2f}{unsynced:9.1f}s{peak:9.0f}")
        os.chdir("..")


if __name__ == "__main__":
    if sys.argv[1:2] == ["bare"]:
        bare(*sys.argv[2:])
    elif sys.argv[1:2] == ["input"]:
        make_input(int(sys.argv[2]))
    else:
        main()
