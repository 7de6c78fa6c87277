"""On first use, compile the kernels of agglomeration in a second process.

numba compiles in one thread, so another core is idle while the net's kernels or the watershed's compile.
That process only fills the cache: whatever is missing there when it is needed is compiled as usual.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from volnet.kernels import graph as kernels
from volnet.machine import cache_folder


@contextlib.contextmanager
def compiling_ahead(*, in_stages: bool = False) -> Iterator[None]:
    """For a job that will agglomerate in memory, or `in_stages`. Only a cache's first such job starts one."""
    from volnet.kernels.compiler import family_folder

    contact_type, process = "uint32" if in_stages else "int64", None
    folder = family_folder(Path(kernels.__file__).parent)
    if kernels.running.thread_count() > 1:
        with contextlib.suppress(OSError):
            folder.mkdir(exist_ok=True)
            (folder / f"ahead-{contact_type}").touch(exist_ok=False)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, contact_type],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"VOLNET_CACHE": str(cache_folder())},
            )
    try:
        yield
    finally:
        if process:
            process.kill()
            process.wait()


def _compile(contact_type: str) -> None:
    """Merging comes first, since a job that compiles at the same time needs it last."""
    rows, rule = np.zeros((0, 5), contact_type), kernels.merging.Rule()
    kernels.merging.merge_regions(rows, np.zeros(1, np.int64), rule, floor=0.0)

    from volnet.affinities.edges import from_array
    from volnet.segmentation.cuts import cuts_in_memory
    from volnet.segmentation.methods.agglomerate import Agglomerate

    with kernels.running.using_threads(1):
        edges = from_array(np.random.default_rng(0).random((3, 4, 4, 4), np.float32), None, None)
        next(cuts_in_memory(edges, Agglomerate(), [Agglomerate.threshold])).labels(last=True)


if __name__ == "__main__":
    _compile(sys.argv[1])
