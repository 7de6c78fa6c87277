"""The processor that kernels are compiled for, and the folder where their machine code is kept."""

import functools
import hashlib
import logging
import os
import sys
from pathlib import Path

import llvmlite
from llvmlite import binding as llvm

from volnet.machine import cache_folder

log = logging.getLogger(__name__)


def cpu_name() -> str:
    return os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()


@functools.cache
def host_features() -> dict[str, bool]:
    try:
        return dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot list them on some Arm systems
        return {}


@functools.cache
def cpu_features() -> frozenset[str]:
    """The instruction sets that kernels may use. numba's variables narrow them for all kernels alike."""
    if (listed := os.environ.get("NUMBA_CPU_FEATURES", "" if cpu_name() == "generic" else None)) is None:
        return frozenset(name for name, present in host_features().items() if present)
    return frozenset(name[1:] for name in listed.split(",") if name.startswith("+"))


@functools.cache
def family_folder(source: Path, compiler: str = "") -> Path:
    """The cache folder of the kernels in the folder `source`, which may call those of any other."""
    versions = compiler, llvmlite.__version__, sys.version
    digest = hashlib.sha256(repr((versions, cpu_name(), sorted(cpu_features()))).encode())
    for path in sorted({*Path(__file__).parent.rglob("*.py"), *source.glob("*.py")}):
        digest.update(path.read_bytes())
    return cache_folder() / f"{source.name}-{digest.hexdigest()[:16]}"


@functools.cache
def announce() -> None:
    log.info("Compiling kernels for this processor. Later runs reuse them.")
