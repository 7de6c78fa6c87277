"""Compile kernels with numba, and keep them on disk for later runs.

numba's own cache serves stale code when a helper in another file changes, and two processes that
fill it at once can file one's code under the other's key. So each family of kernels gets a folder
named after its source and this processor, and entries are saved under a lock.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numba
from numba.core import caching
from numba.core.runtime import rtsys

from volnet.kernels.processor import announce, family_folder

# Another thread could put back the empty setting too early, and a cache would land in the current folder.
_CONFIG_LOCK = threading.Lock()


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
        self._folder = family_folder(Path(inspect.getfile(function)).parent, numba.__version__)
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
            announce()
        return found

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError), filelock.FileLock(self._folder / "lock", timeout=30):
            super().save_overload(sig, data)


def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`numba.njit` with volnet's cache: `@kernel`, or `@kernel(inline="always")`."""
    if function is None:
        return functools.partial(kernel, **options)
    compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
    compiled._cache = _SharedCache(function)
    return compiled
