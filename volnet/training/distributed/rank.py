"""A process's place among the workers of a run, and its share of the machine."""

import dataclasses
import os
from dataclasses import dataclass

import torch

from volnet.errors import InputError
from volnet.machine import usable_cores
from volnet.network.build import find_device
from volnet.network.runtime import Runtime

_LAUNCHER_SETS = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Rank:
    """`local_rank` and `local_size` count the workers of this machine. A launcher is torchrun or its like."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    launched: bool = False

    def device(self, name: str) -> torch.device:
        device = find_device(name, self.local_rank if self.local_size > 1 else None)
        return torch.device("cuda", device.index or 0) if device.type == "cuda" else device

    def share(self, runtime: Runtime) -> Runtime:
        """This worker's device and, unless the user chose the threads, its part of the cores."""
        if self.size == 1:
            return runtime
        threads = runtime.threads or max(usable_cores() // self.local_size, 1)
        return dataclasses.replace(runtime, device=str(self.device(runtime.device)), threads=threads)


def find_rank(workers: int | None) -> Rank:
    """The seat that a launcher gave this process, or else the first of `workers` on this machine."""
    if workers is not None and (isinstance(workers, bool) or not isinstance(workers, int) or workers < 1):
        raise InputError(f"workers is {workers!r}. Give a whole number, 1 or more.")
    launched = all(name in os.environ for name in _LAUNCHER_SETS) and _number("WORLD_SIZE") > 1
    size = _number("WORLD_SIZE") if launched else workers or 1
    if not launched:
        return Rank(0, size, 0, size)
    if workers is not None:
        raise InputError(
            f"This is one of {size} workers that a launcher such as torchrun has started. Leave out "
            "--workers, and use torchrun's --nproc-per-node."
        )
    rank, local_rank = _number("RANK"), _number("LOCAL_RANK")
    if rank >= size or not 0 < _number("MASTER_PORT") < 2**16:
        raise InputError(
            f"RANK is {rank} and MASTER_PORT {_number('MASTER_PORT')}. The rank must be below WORLD_SIZE "
            f"({size}), and the port from 1 to 65535."
        )
    return Rank(rank, size, local_rank, max(_number("LOCAL_WORLD_SIZE"), local_rank + 1), launched=True)


def _number(variable: str) -> int:
    if not (text := os.environ.get(variable, "0").strip()).isdecimal():
        raise InputError(f'{variable} is "{text}". Set it to a whole number, or unset it to train alone.')
    return int(text)
