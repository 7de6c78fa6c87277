"""Large volumes on workers: each process's memory, the same result as alone, and the scratch space.

    python benchmarks/workers.py convert evaluate [--voxels 1.1e9] [--memory 1G]
    python benchmarks/workers.py survey scratch --model MODEL

Needs ../shared/data and Linux. The volumes repeat FIB-25's test volume, mirrored along each axis, as Zarr
whose chunks are hard links to those of one period. MODEL is any that was trained on FIB-25.
"""

import argparse
import contextlib
import filecmp
import itertools
import json
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import psutil
import tensorstore

from volnet.machine import format_bytes

VOLNET = Path(sys.executable).with_name("volnet")
FIB = Path(__file__).resolve().parents[2] / "shared/data/fib25.h5"
CHUNK = 80


def tiled(dataset, shape, dtype):
    """The name of a volume that repeats a dataset."""
    period, name = Path(f"{dataset}-period"), Path(f"{dataset}-{'x'.join(map(str, shape))}.zarr")
    with h5py.File(FIB) as file:
        values = file[f"test/{dataset}"][:, :, : 3 * CHUNK].astype(dtype)
    values = np.pad(values, [(0, size) for size in values.shape], "symmetric")
    if not period.exists():
        metadata = {"shape": values.shape, "chunks": [CHUNK] * 3, "dtype": values.dtype.str}
        spec = {"driver": "zarr", "kvstore": f"file://{period.resolve()}", "metadata": metadata}
        tensorstore.open(spec, create=True).result().write(values).result()
    if not name.exists():
        name.mkdir()
        (name / ".zarray").write_text(
            json.dumps(json.loads((period / ".zarray").read_text()) | {"shape": shape})
        )
        for chunk in itertools.product(*(range(-(-size // CHUNK)) for size in shape)):
            own = np.mod(chunk, np.array(values.shape) // CHUNK)
            os.link(period / "{}.{}.{}".format(*own), name / "{}.{}.{}".format(*chunk))
    return name


def cube(voxels):
    return [round(voxels ** (1 / 3)) + more for more in (-9, 0, 9)]


def files_in(folder):
    return sorted(Path(top, file) for top, _, files in os.walk(folder) for file in files)


def run(title, *words, watched=None):
    """Print each process's peak and CPU time. Give what it printed, and the most bytes in `watched`."""
    peaks, seconds, disk, start = {}, {}, 0, time.perf_counter()
    with tempfile.TemporaryFile() as printed, tempfile.TemporaryFile() as notices:
        client = psutil.Popen([VOLNET, *map(str, words), "--json"], stdout=printed, stderr=notices)
        while client.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, TypeError):  # a process or a file has just gone
                for process in (client, *client.children(recursive=True)):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks[process.pid] = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
                    seconds[process.pid] = sum(process.cpu_times()[:2])
                disk = max(disk, sum(path.stat().st_size for path in files_in(watched)) if watched else 0)
            time.sleep(0.25)
        printed.seek(0), notices.seek(0)
        if client.returncode:
            sys.exit(notices.read().decode())
        busiest = sorted(seconds.keys() - {client.pid}, key=seconds.get)[-2:]
        each = [f"{format_bytes(peaks[pid])} and {seconds[pid]:.1f} s" for pid in (client.pid, *busiest)]
        print(f"{title}: {time.perf_counter() - start:.1f} s. The client and any workers: {each}", flush=True)
        return json.load(printed), disk


def alone_and_shared(args, words):
    """`words` gives the command for an output's name. Give what each run printed."""
    for name in ("alone.zarr", "shared.zarr"):
        shutil.rmtree(name, ignore_errors=True)
    runs = {"alone.zarr": (), "shared.zarr": ("--workers", 2)}
    return [
        run(f"{words(name)[0]} {name}", *words(name), "--memory", args.memory, *more)[0]
        for name, more in runs.items()
    ]


def compare_stores():
    alone, shared = (
        [path for path in files_in(name) if path.name != "zarr.json"]
        for name in ("alone.zarr", "shared.zarr")
    )
    same = all(filecmp.cmp(*pair, shallow=False) for pair in zip(alone, shared, strict=True))
    print(f"  {len(alone)} files, {'the same' if same else 'NOT the same'} byte for byte")


def convert(args):
    labels = tiled("labels", cube(args.voxels or 1.1e9), "uint64")
    alone_and_shared(args, lambda name: ("convert", labels, name, "--pyramid"))
    compare_stores()


def evaluate(args):
    volumes = [tiled(dataset, cube(args.voxels or 5e8), "uint64") for dataset in ("ffn", "labels")]
    alone, shared = alone_and_shared(args, lambda name: ("evaluate", *volumes))
    print(f"  VOI {alone['voi']:.4f}, {'the same' if alone == shared else 'NOT the same'} report")


def survey(args):
    """So small a region is predicted that the survey of the image is nearly all of the work."""
    image = tiled("raw", cube(args.voxels or 1e9), "uint8")
    options = ("--region=:64,:64,:64", "--block=32,64,64", "--chunks=32", "--engine=direct", "--threads=1")
    alone_and_shared(args, lambda name: ("infer", args.model, image, name, *options))
    compare_stores()


def scratch(args):
    shape = [round((args.voxels or 4e8) / 400**2), 400, 400]
    words = (
        "predict",
        args.model,
        tiled("raw", shape, "uint8"),
        "labels.zarr",
        "--memory",
        args.memory,
        "--overwrite",
    )
    foretold, _ = run("dry run", *words, "--dry-run")
    _, peak = run(f"predict {shape}", *words, watched="labels.zarr.partial/staged")
    sizes = map(format_bytes, (foretold["scratch"], peak, 12 * np.prod(shape)))
    print("  scratch: {} foretold, {} at the peak. The whole prediction has {}".format(*sizes))


def main():
    parts = {part.__name__: part for part in (convert, evaluate, survey, scratch)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--model", type=lambda name: Path(name).absolute())
    parser.add_argument("--folder", type=Path, help="where volumes are kept between runs")
    parser.add_argument("--memory", default="1G")
    parser.add_argument("--voxels", type=float, help="instead of the part's own")
    args = parser.parse_args()
    if not args.model and {"survey", "scratch"} & set(args.parts):
        parser.error("survey and scratch need --model")
    with tempfile.TemporaryDirectory() as temporary:
        (folder := args.folder or Path(temporary)).mkdir(exist_ok=True)
        with contextlib.chdir(folder):
            for part in args.parts:
                parts[part](args)


if __name__ == "__main__":
    main()
