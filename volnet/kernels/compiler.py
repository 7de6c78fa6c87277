"""Compile kernels with numba, and keep them on disk for later runs.

numba's own cache serves stale code when a helper in another file changes, and two processes that
fill it at once can file one's code under the other's key. So each family of kernels gets a folder
named after its source and this processor, and entries are saved under a lock.
"""

import contextlib
import functools
import hashlib
import inspect
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numba
from llvmlite import binding as llvm
from numba.core import caching, ccallback, sigutils
from numba.core.runtime import rtsys

from volnet.machine import cache_folder, usable_cores

# Another thread could put back the empty setting too early, and a cache would land in the current folder.
_CONFIG_LOCK = threading.Lock()

log = logging.getLogger(__name__)


@functools.cache
def cpu_features() -> frozenset[str]:
    """The instruction sets that kernels are compiled for, which `NUMBA_CPU_FEATURES` can narrow."""
    listed = numba.config.CPU_FEATURES  # type: ignore[attr-defined]
    if listed is None:
        try:
            listed = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot list them on some Arm systems
            listed = ""
    return frozenset(name[1:] for name in listed.split(",") if name.startswith("+"))


@functools.cache
def family_folder(source: Path) -> Path:
    """The cache folder of the kernels whose source files lie in the folder `source`."""
    cpu = numba.config.CPU_NAME or llvm.get_host_cpu_name()  # type: ignore[attr-defined]
    digest = hashlib.sha256(repr((numba.__version__, sys.version, cpu, sorted(cpu_features()))).encode())
    for path in (Path(__file__), *sorted(source.glob("*.py"))):
        digest.update(path.read_bytes())
    return cache_folder() / f"{source.name}-{digest.hexdigest()[:16]}"


@functools.cache
def _announce() -> None:
    log.info("Compiling kernels for this processor. Later runs reuse them.")


@contextlib.contextmanager
def _numba_caches_in(folder: Path) -> Iterator[None]:
    config: Any = numba.config
    with _CONFIG_LOCK:
        before, config.CACHE_DIR = config.CACHE_DIR, str(folder)
        try:
            yield
        finally:
            config.CACHE_DIR = before


class _SharedCache(caching.FunctionCache):
    """A cache that many processes may fill, and whose failure only costs a compilation."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._folder = family_folder(Path(inspect.getfile(function)).parent)
        with _numba_caches_in(self._folder):
            super().__init__(function)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            # numba would first import its whole compiler, but stored code needs only its runtime.
            rtsys.initialize(target_context)
            found = self._load_overload(sig, target_context)
        except Exception:  # a damaged entry can fail in any way while it is decoded
            found = None
            with contextlib.suppress(OSError):
                self.flush()
        if found is None:
            _announce()
        return found

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError), filelock.FileLock(self._folder / "lock", timeout=30):
            super().save_overload(sig, data)


def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`numba.njit` with volnet's cache: `@kernel`, or `@kernel(parallel=True)`."""
    if function is None:
        return functools.partial(kernel, **options)
    compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
    compiled._cache = _SharedCache(function)
    return compiled


def c_function(function: Callable[..., Any], signature: Any) -> Any:
    """`numba.cfunc` with volnet's cache. Other kernels call the result through its `address`."""
    compiled: Any = ccallback.CFunc(
        function, sigutils.normalize_signature(signature), {}, {"error_model": "numpy"}
    )
    compiled._cache = _SharedCache(function)
    compiled.compile()
    return compiled


def set_threads(threads: int | None = None) -> int:
    """Run kernels on this many threads (by default every usable core), and return the number used."""
    count = min(threads or usable_cores(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    numba.set_num_threads(count)
    return count
