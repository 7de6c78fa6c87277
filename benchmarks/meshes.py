"""Time `volnet mesh` against zmesh and `volnet skeletonize` against kimimaro, and take their peak memory.

    python benchmarks/meshes.py mesh|plain|skeletonize|scale [--region z0:z1,y0:y1,x0:x1] [--folder DIR]

The first three run both sides on one thread, on SNEMI3D's training labels. `plain` is marching cubes alone.
`scale` runs the commands on a part of those labels, on ten times as many, and on many small objects.
Linux only.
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
from volnet.geometry import parse_region
from volnet.objects.meshes.formats import read_mesh
from volnet.objects.skeletons.files import read_skeletons

DATA = Path(__file__).resolve().parents[2] / "shared/data/snemi3d.h5"
LABELS, SIZE = f"{DATA}:/train/labels", (30, 6, 6)
ERROR, RADII, LENGTH = 7.5, 1.5, 103  # volnet's defaults for these voxels


def timed(title, function, *args, **options):
    """The CPU's seconds, which leave out waiting for the disk: only volnet syncs its files."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = function(*args, **options)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{title}: {cpu:.1f} s of CPU, {wall:.1f} s in all", flush=True)
    return cpu, result


def ours(command, folder, region, **options):
    run = getattr(volnet, command)
    run(LABELS, folder / "warm", region=":8,:300,:64", **options)  # to load the kernels
    return timed("volnet", run, LABELS, folder / "ours", region=region, threads=1, **options)[0]


def read(region):
    """As x, y, z in Fortran's order, which the peers take without a copy."""
    with h5py.File(DATA) as file:
        labels = file["train/labels"]
        return labels[parse_region(region, labels.shape).slices].T


def mesh(folder, region, *, plain=False):
    """From HDF5 to PLY files. zmesh does not smooth."""
    import zmesh

    def peer():
        mesher, triangles = zmesh.Mesher(SIZE[::-1]), 0
        mesher.mesh(read(region), close=True, preserve_order=False)
        for label in mesher.ids():
            found = mesher.get(label, reduction_factor=0 if plain else 100, max_error=ERROR)
            mesher.erase(label)
            (folder / f"{label}.ply").write_bytes(found.to_ply())
            triangles += len(found.faces)
        return triangles

    seconds = ours(
        "mesh", folder, region, **({"smooth": 0, "max_error": 0} if plain else {"max_error": ERROR})
    )
    theirs, triangles = timed("zmesh", peer)
    own = sum(len(read_mesh(path).faces) for path in (folder / "ours").glob("*.ply"))
    print(f"{theirs / seconds:.1f}x, with {own:,} triangles against {triangles:,}")


def skeletonize(folder, region):
    """From HDF5 to SWC files, and for kimimaro only into memory."""
    import kimimaro

    def peer():
        rules = {"scale": RADII, "const": LENGTH, "pdrf_scale": 100_000, "pdrf_exponent": 4}
        return kimimaro.skeletonize(
            read(region), rules, anisotropy=SIZE[::-1], dust_threshold=0, progress=False
        )

    seconds = ours("skeletonize", folder, region, branch_radii=RADII, branch_length=LENGTH)
    theirs, found = timed("kimimaro", peer)
    own = [skeleton for _, skeleton in read_skeletons(folder / "ours")]
    cable = sum(each.cable_length for each in own), sum(each.cable_length() for each in found.values())
    forks = sum(each.branch_points for each in own), sum(len(each.branches()) for each in found.values())
    print(f"{theirs / seconds:.1f}x, with {len(own)} skeletons against {len(found)}")
    print(f"{cable[0]:,.0f} nm of cable against {cable[1]:,.0f}; {forks[0]:,} forks against {forks[1]:,}")


def write_volumes(folder, region):
    """The copies are mirrored and keep their ids, so the objects grow with the volume."""
    labels = read(region).T.astype(np.uint32)
    cubes = np.pad(
        np.arange(1, 30**3 + 1, dtype=np.uint32).reshape(30, 1, 30, 1, 30, 1), [(0, 0), (0, 2)] * 3, "edge"
    )
    volumes = {
        "once": labels,
        "tenfold": np.pad(labels, [(0, 4 * len(labels)), (0, labels.shape[1]), (0, 0)], "symmetric"),
        "small": np.pad(cubes, [(0, 0), (0, 1)] * 3).reshape(120, 120, 120),
    }
    for name, volume in volumes.items():
        volnet.write_volume(folder / f"{name}.h5", volume, voxel_size=10 if name == "small" else SIZE)


def scale(folder, region):
    # In a process of its own, since a child's peak starts at its parent's.
    subprocess.run([sys.executable, __file__, "write", "--folder", folder, "--region", region], check=True)
    for command in ("mesh", "skeletonize"):
        for name in ("once", "tenfold", "small"):
            output = folder / f"{command}-{name}.precomputed"
            words = command, folder / f"{name}.h5", output, "--memory", "512M", "--threads", "1", "-q"
            _, status, usage = os.wait4(
                subprocess.Popen([Path(sys.executable).with_name("volnet"), *words]).pid, 0
            )
            assert status == 0
            seconds, shards = usage.ru_utime + usage.ru_stime, len(list(output.glob("*.shard")))
            print(
                f"{command}, {name}: {usage.ru_maxrss / 1024:.0f} MB, {seconds:.0f} s, {shards} shards",
                flush=True,
            )


if __name__ == "__main__":
    parts = {"mesh": mesh, "skeletonize": skeletonize, "scale": scale, "write": write_volumes}
    parts["plain"] = lambda *given: mesh(*given, plain=True)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--region")
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    region = arguments.region or (":,:384,:384" if arguments.part == "scale" else ":,:,:")
    with tempfile.TemporaryDirectory() as temporary:
        parts[arguments.part](arguments.folder or Path(temporary), region)
