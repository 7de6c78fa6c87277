"""What this process may use of the machine: cores, their caches, memory and a cache folder."""

import contextlib
import ctypes
import functools
import itertools
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil

from volnet.errors import InputError

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


@functools.cache
def _limits(controller: str, *names: str) -> list[list[int]]:
    """The numbers in these files, for each control group that holds this process and sets them.

    Version 1 of control groups has a tree for each controller. Version 2 has one, whose name is "".
    """
    limits = []
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            group = Path(own.lstrip("/"))
            for folder in (group, *group.parents) if controller in controllers.split(",") else ():
                with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                    texts = [(_CGROUP / controller / folder / name).read_text() for name in names]
                    limits.append([int(word) for word in " ".join(texts).split()])
    return [numbers for numbers in limits if min(numbers, default=0) > 0]


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None


def local_rank() -> int | None:
    """This process's number among the workers of its machine, if it was started as one."""
    return next((rank for rank in map(_number, ("LOCAL_RANK", "SLURM_LOCALID")) if rank is not None), None)


def _slurm_share() -> tuple[int, int]:
    """The cores and bytes of this task, or 0. By default Slurm states them, and does not enforce them."""
    # Such as "4(x2),3". It is set by srun, whose tasks on a node divide what was asked for the node.
    counts = re.findall(r"(?:^|,)([0-9]+)", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = max([1, *map(int, counts)])
    cores = _number("SLURM_CPUS_PER_TASK") or -(-(_number("SLURM_CPUS_ON_NODE") or 0) // tasks)
    for_gpus = (_number("SLURM_MEM_PER_GPU") or 0) * (_number("SLURM_GPUS_ON_NODE") or 0)
    for_cores = (_number("SLURM_MEM_PER_CPU") or 0) * (cores or 1)
    return cores, (for_cores or (_number("SLURM_MEM_PER_NODE") or for_gpus) // tasks) << 20


def usable_cores() -> int:
    """The cores that the scheduler and any container quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _limits("", "cpu.max") + _limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([cores, _slurm_share()[0] or cores, *(-(-quota // period) for quota, period in quotas)])


class CacheSizes(NamedTuple):
    """The bytes of each level of data cache that a thread can count on while every core is busy."""

    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 2 << 20


def _linux_caches() -> dict[str, int]:
    shares = {}
    for folder in _CACHES.glob("index*"):
        with contextlib.suppress(OSError, ValueError, InputError):  # some Arm boards state no sizes
            names = "level", "type", "size", "shared_cpu_map"
            level, kind, size, sharers = ((folder / name).read_text().strip() for name in names)
            if kind != "Instruction":
                shares[f"l{level}"] = parse_bytes(size) // (
                    int(sharers.replace(",", ""), 16).bit_count() or 1
                )
    return shares


def _sysctl(name: str) -> int:
    """One of macOS's numbers, or 0."""
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    read = ctypes.CDLL(None).sysctlbyname
    read(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def _macos_caches() -> dict[str, int]:
    """Those of the fastest kind of core."""
    stem = "hw.perflevel0."
    shared = {n: _sysctl(f"{stem}{n}cachesize") // (_sysctl(f"{stem}cpusper{n}") or 1) for n in ("l2", "l3")}
    return {"l1": _sysctl(f"{stem}l1dcachesize"), **shared}


@functools.cache
def cache_sizes() -> CacheSizes:
    """This processor's caches, or common sizes where it states none. No level is below the one before."""
    found = _macos_caches() if sys.platform == "darwin" else _linux_caches()
    sizes = [found.get(level, 0) for level in CacheSizes._fields]
    return CacheSizes(*itertools.accumulate(sizes, max)) if all(sizes[:2]) else CacheSizes()


def usable_memory() -> int:
    """The bytes of memory that this process could have at most."""
    limits = _limits("", "memory.max") + _limits("memory", "memory.limit_in_bytes")
    total = psutil.virtual_memory().total
    return min([total, _slurm_share()[1] or total, *(limit[0] for limit in limits)])


def release_memory() -> None:
    """Hand freed memory back to the system. glibc keeps it for small requests, and maps large ones anew."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def parse_bytes(text: str | int) -> int:
    """Read an amount of memory such as `4G`, `512M` or `1.5GiB`. Units are powers of 1024."""
    if isinstance(text, int) and text > 0:
        return text
    match = re.fullmatch(r"\s*([0-9]{1,15}\.?[0-9]*|\.[0-9]+)\s*([KMGT])(?:I?B)?\s*", str(text).upper())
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
        preferred.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code
        tempfile.TemporaryFile(dir=preferred).close()
        return preferred
    user = os.getuid() if hasattr(os, "getuid") else 0
    fallback = Path(tempfile.gettempdir(), f"volnet-cache-{user}")
    with contextlib.suppress(OSError):
        fallback.mkdir(mode=0o700, exist_ok=True)
        if fallback.lstat().st_uid == user:  # the cache holds code, so never take another user's
            return fallback
    return Path(tempfile.mkdtemp(prefix="volnet-cache-"))
