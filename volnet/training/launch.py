"""Bring workers together: those that torchrun started, or new processes on this machine."""

import contextlib
import dataclasses
import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from volnet.errors import InputError
from volnet.network.runtime import Runtime
from volnet.training.seat import Seat
from volnet.training.team import ALONE, Connected, Lost, Obituary, Team, unknown

_LOOPBACK = "127.0.0.1"
_SECONDS_TO_JOIN, _SECONDS_OF_SILENCE, _LEAST_SILENCE = 900, 120, 3
# Ctrl-C reaches every process of the terminal's group, and it is the first worker's to answer.
_WORKER = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from volnet.training.follower import main; main()"
)


@contextlib.contextmanager
def launched_team(seat: Seat, runtime: Runtime) -> Iterator[Team]:
    """The team of all that a launcher started. Without a launcher, this process alone."""
    if not seat.launched:
        yield ALONE
        return
    _silence_allowed()  # a bad value is refused before any waiting
    master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    try:
        store = next(distributed.rendezvous("env://", timeout=timedelta(seconds=_SECONDS_TO_JOIN)))[0]
        address = None if "GLOO_SOCKET_IFNAME" in os.environ else _address_towards(master)
    except (RuntimeError, OSError) as error:
        raise Lost(
            f"Worker {seat.rank} cannot meet the others at {master[0]}:{master[1]}: {_gist(error)}"
        ) from None
    with _connect(distributed.PrefixStore("volnet", store), seat, runtime, address) as team:
        yield team


@contextlib.contextmanager
def local_team(seat: Seat, runtime: Runtime) -> Iterator[Team]:
    """Start the other workers on this machine, and lead them. None outlives the block."""
    _silence_allowed()  # a bad value is refused before any process starts
    workers: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="volnet-workers-") as folder, contextlib.ExitStack() as closer:
        path = str(Path(folder, "store"))
        for rank in range(1, seat.size):
            orders = json.dumps([path, rank, seat.size, dataclasses.asdict(runtime)])
            # Not multiprocessing, which would run the caller's script again. A worker ends with its stdin.
            worker = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER, orders],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
            workers.append(closer.enter_context(worker))
            closer.callback(worker.kill)
        with join_local(path, seat, runtime, lambda: _obituary(workers)) as team:
            yield team


def join_local(
    path: str, seat: Seat, runtime: Runtime, obituary: Obituary = unknown
) -> contextlib.AbstractContextManager[Team]:
    """Meet through a file, and talk over loopback, so that no port is open to other machines."""
    return _connect(distributed.FileStore(path, -1), seat, runtime, _LOOPBACK, obituary)


@contextlib.contextmanager
def _connect(
    store: distributed.Store, seat: Seat, runtime: Runtime, address: str | None, obituary: Obituary = unknown
) -> Iterator[Team]:
    silence = _silence_allowed()
    try:
        store, hosts = _introduce(store, seat, obituary)
        groups = {"cpu": _gloo(distributed.PrefixStore("gloo", store), seat, address, silence)}
    except RuntimeError as error:
        raise Lost(
            obituary()
            or f"The workers cannot reach each other: {_gist(error)}. On each machine, set "
            "GLOO_SOCKET_IFNAME to the network interface that leads to the others."
        ) from None
    with Connected(groups, hosts, obituary) as team:
        device = seat.device(runtime.device)
        if all(team.highest(device.type == "cuda", device.type == "cpu")):
            raise InputError("Some workers have a GPU and some have none. Give all the same --device.")
        if device.type == "cuda":  # gloo still carries the roll calls, since NCCL does not notice a loss
            groups["cuda"] = _nccl(distributed.PrefixStore("nccl", store), seat, device, silence)
        yield team


def _introduce(
    store: distributed.Store, seat: Seat, obituary: Obituary
) -> tuple[distributed.Store, list[str]]:
    """A new part of the store, and the workers' host names, once all are there.

    torchrun's store outlives a restart, and each machine counts restarts differently. So the first worker
    names the part, and the others trust that name only once its roll has the card that they just made up.
    """
    card, keys = [uuid.uuid4().hex, socket.gethostname()], [f"worker/{rank}" for rank in range(seat.size)]
    deadline = time.monotonic() + _SECONDS_TO_JOIN  # starting may take far longer than any later silence
    if seat.rank == 0:
        store.set("team", uuid.uuid4().hex)
    part = store
    while time.monotonic() < deadline:
        if store.check(["team"]):
            part = distributed.PrefixStore(store.get("team").decode(), store)
            part.set(keys[seat.rank], json.dumps(card))
            if seat.rank == 0 and part.check(keys):
                part.set("roll", json.dumps([json.loads(part.get(key)) for key in keys]))
            if part.check(["roll"]) and card in (roll := json.loads(part.get("roll"))):
                return part, [host for _, host in roll]
        if cause := obituary():
            raise Lost(cause)
        time.sleep(0.02)
    absent = [rank for rank, key in enumerate(keys) if rank != seat.rank and not part.check([key])]
    raise Lost(
        f"Of {seat.size} workers, these did not join within {_SECONDS_TO_JOIN // 60} minutes: "
        f"{', '.join(map(str, absent or [0]))}. Start the same command on every machine."
    )


def _gloo(store: distributed.Store, seat: Seat, address: str | None, silence: timedelta) -> Any:
    """A group of its own, which leaves the caller's default process group alone."""
    gloo: Any = distributed.ProcessGroupGloo
    if address is None:
        return gloo(store, seat.rank, seat.size, silence)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], silence
    return gloo(store, seat.rank, seat.size, options)


def _nccl(store: distributed.Store, seat: Seat, device: torch.device, silence: timedelta) -> Any:
    if not distributed.is_nccl_available():
        raise InputError("This PyTorch has no NCCL, so it cannot train on several GPUs. Use one worker.")
    torch.cuda.set_device(device)
    nccl: Any = distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = silence
    return nccl(store, seat.rank, seat.size, options)


def _address_towards(master: tuple[str, int]) -> str | None:
    """This machine's address on the route to the first. Its host name's is often a loopback address."""
    family, kind, _, _, target = socket.getaddrinfo(*master, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # only looks the route up, and sends nothing
        return probe.getsockname()[0]


def _silence_allowed() -> timedelta:
    text = os.environ.get("VOLNET_WORKER_TIMEOUT") or str(_SECONDS_OF_SILENCE)
    with contextlib.suppress(ValueError):
        if _LEAST_SILENCE <= float(text) < math.inf:
            return timedelta(seconds=min(float(text), 1e6))
    raise InputError(
        f'VOLNET_WORKER_TIMEOUT is "{text}". Give a number of seconds, {_LEAST_SILENCE} or more.'
    )


def _obituary(workers: Sequence[subprocess.Popen[bytes]]) -> str | None:
    """How a worker died. One that only heard of another's end exits with 0."""
    for _ in range(10):  # a process's sockets close a moment before its status can be had
        for rank, worker in enumerate(workers, 1):
            if (code := worker.poll()) and code > 0:
                return f"Worker {rank} ended with exit code {code}."
            if code:
                name = signal.strsignal(-code)
                hint = " The system does that when memory runs out." * (name == "Killed")
                return f"Worker {rank} was ended by signal {-code} ({name}).{hint}"
        time.sleep(0.02)
    return None


def _gist(error: Exception) -> str:
    """PyTorch's message, without the place in its source and the C++ stack."""
    return str(error).strip().partition("\n")[0].rpartition("] ")[2].rstrip(".") or type(error).__name__
