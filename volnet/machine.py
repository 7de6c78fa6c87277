"""What this process may use of the machine: cores, memory and a cache folder."""

import contextlib
import functools
import os
import re
import tempfile
from pathlib import Path

import psutil

from volnet.errors import InputError

_CGROUP = Path("/sys/fs/cgroup")


def _cgroup_limits(name: str) -> list[list[int]]:
    """The numbers in a limit file of this process's control group and of those above it."""
    limits = []
    with contextlib.suppress(OSError):
        own = Path("/proc/self/cgroup").read_text().splitlines()[-1].split(":", 2)[-1]
        group = Path(own.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                limits.append([int(word) for word in (_CGROUP / folder / name).read_text().split()])
    return limits


def usable_cores() -> int:
    """The cores that the scheduler and any container quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *(-(-quota // period) for quota, period in _cgroup_limits("cpu.max"))])


def usable_memory() -> int:
    """The bytes of memory that this process could have at most."""
    return min([psutil.virtual_memory().total, *(limit[0] for limit in _cgroup_limits("memory.max"))])


def parse_bytes(text: str) -> int:
    """Read an amount of memory such as `4G`, `512M` or `1.5GiB`. Units are powers of 1024."""
    match = re.fullmatch(r"\s*([0-9]{1,15}\.?[0-9]*|\.[0-9]+)\s*([KMGT])(?:I?B)?\s*", text.upper())
    if not match or float(match[1]) == 0:
        raise InputError(f'"{text}" is not an amount of memory. Write a number with a unit, like 4G or 512M.')
    return int(float(match[1]) * 1024 ** (1 + "KMGT".index(match[2])))


def format_bytes(count: float) -> str:
    """An amount of memory as messages show it: `1.5 GB`."""
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.{1 if power else 0}f} {['bytes', 'KB', 'MB', 'GB', 'TB'][power]}"


@functools.cache
def cache_folder() -> Path:
    """A writable folder for compiled kernels and timings.

    It is `$VOLNET_CACHE`, or else in the user's cache folder. Where that is read-only it is a private
    folder under the temporary one.
    """
    home = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    with contextlib.suppress(OSError, RuntimeError):  # read-only, or a user with no home
        preferred = Path(os.environ.get("VOLNET_CACHE") or Path(home, "volnet")).expanduser()
        preferred.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=preferred).close()
        return preferred
    user = os.getuid() if hasattr(os, "getuid") else 0
    fallback = Path(tempfile.gettempdir(), f"volnet-cache-{user}")
    with contextlib.suppress(OSError):
        fallback.mkdir(mode=0o700, exist_ok=True)
        if fallback.lstat().st_uid == user:  # the cache holds code, so never take another user's
            return fallback
    return Path(tempfile.mkdtemp(prefix="volnet-cache-"))
