"""A process's rank among the workers of a run, and its share of the machine."""

import dataclasses
import os
from dataclasses import dataclass

import torch

from volnet.errors import InputError
from volnet.machine import usable_cores
from volnet.network.build import find_device
from volnet.network.runtime import Runtime
from volnet.options import number

_LAUNCHER_SETS = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class World:
    """`local_rank` and `local_size` count the workers of this machine. A launcher is torchrun or its like."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    launched: bool = False
    timeout: float = 120
    """The seconds for which a worker may be silent."""

    def device(self, name: str) -> torch.device:
        device = find_device(name, self.local_rank if self.local_size > 1 else None)
        return torch.device("cuda", device.index or 0) if device.type == "cuda" else device

    def share(self, runtime: Runtime) -> Runtime:
        """This worker's device and, unless the user chose the threads, its part of the cores."""
        if self.size == 1:
            return runtime
        threads = runtime.threads or max(usable_cores() // self.local_size, 1)
        return dataclasses.replace(runtime, device=str(self.device(runtime.device)), threads=threads)


def find_world(workers: int | None) -> World:
    """The rank that a launcher gave this process, or else rank 0 of `workers` on this machine."""
    if not all(name in os.environ for name in _LAUNCHER_SETS) or (size := _number("WORLD_SIZE")) <= 1:
        return World(size=workers, local_size=workers, timeout=_timeout()) if workers else World()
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
    local_size = max(_number("LOCAL_WORLD_SIZE"), local_rank + 1)
    return World(rank, size, local_rank, local_size, launched=True, timeout=_timeout())


def _timeout() -> float:
    text = os.environ.get("VOLNET_WORKER_TIMEOUT") or World.timeout
    try:
        return min(number(float, 3)(text), 1e6)
    except InputError:
        raise InputError(f'VOLNET_WORKER_TIMEOUT is "{text}". Give a number of seconds, 3 or more.') from None


def _number(variable: str) -> int:
    if not (text := os.environ.get(variable, "0").strip()).isdecimal():
        raise InputError(f'{variable} is "{text}". Set it to a whole number, or unset it to train alone.')
    return int(text)
