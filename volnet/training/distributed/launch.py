"""Bring workers together: those that a launcher started, or new processes on this machine."""

import contextlib
import dataclasses
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed

from volnet.errors import InputError
from volnet.files.keys import ensure_key, key_path
from volnet.network.runtime import Runtime
from volnet.training.distributed.connections import LOOPBACK, Connections, Lost, listen
from volnet.training.distributed.group import ALONE, Connected, ProcessGroup
from volnet.training.distributed.rank import Rank

_SECONDS_OF_SILENCE, _LEAST_SILENCE = 120, 3
_POSTED_PORT = "volnet/port"
# Ctrl-C reaches every process of the terminal's group, and it is the first worker's to answer.
_WORKER = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from volnet.training.distributed.worker import main; main()"
)


@contextlib.contextmanager
def launched_team(seat: Rank, runtime: Runtime) -> Iterator[ProcessGroup]:
    """The team of all that a launcher started. Without a launcher, this process alone."""
    if not seat.launched:
        yield ALONE
        return
    _silence_allowed()  # a bad value is refused before any waiting
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = _launchers_store(host, port)

    def first_port() -> int:
        if store is None:
            return port
        posted = store.get(_POSTED_PORT) if store.check([_POSTED_PORT]) else b""
        if not re.fullmatch(rb"[0-9]{1,5}", posted) or int(posted) >= 2**16:
            raise ConnectionRefusedError("the first worker has not started")
        return int(posted)

    def join(connections: Connections) -> None:
        if seat.rank:
            return connections.follow(host, first_port)
        server = listen(0 if store else port, local=host == LOOPBACK)
        if store:
            store.set(_POSTED_PORT, str(server.getsockname()[1]))
        return connections.lead(server)

    with connect(Connections(seat.rank, seat.size, ensure_key(key_path())), join, seat, runtime) as team:
        yield team


def _launchers_store(host: str, port: int) -> "distributed.Store | None":
    """The store that has taken MASTER_PORT, if any. Anyone can use it, so it carries only another port."""
    ours = distributed.is_available() and distributed.is_initialized()
    if not ours and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    try:
        return distributed.TCPStore(host, port, timeout=timedelta(minutes=15))
    except RuntimeError as error:
        raise Lost(f"The launcher does not answer at {host}:{port}: {_gist(error)}.") from None


@contextlib.contextmanager
def local_team(seat: Rank, runtime: Runtime) -> Iterator[ProcessGroup]:
    """Start the other workers on this machine, and lead them. None outlives the block."""
    _silence_allowed()  # a bad value is refused before any process starts
    workers: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="volnet-workers-") as folder, contextlib.ExitStack() as closer:
        key, server = ensure_key(Path(folder, "key.pem")), closer.enter_context(listen(local=True))
        place = [str(key), server.getsockname()[1]]
        for rank in range(1, seat.size):
            orders = json.dumps([*place, rank, seat.size, dataclasses.asdict(runtime)])
            # Not multiprocessing, which would run the caller's script again. A worker ends with its stdin.
            worker = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER, orders],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
            workers.append(closer.enter_context(worker))
            closer.callback(worker.kill)
        connections = Connections(0, seat.size, key, lambda: _obituary(workers))
        with connect(connections, lambda _: connections.lead(server), seat, runtime) as team:
            yield team


@contextlib.contextmanager
def connect(
    connections: Connections, join: Callable[[Connections], None], seat: Rank, runtime: Runtime
) -> Iterator[ProcessGroup]:
    """The team that `join` makes these connections to."""
    with contextlib.closing(connections):
        try:
            join(connections)
        except (OSError, RuntimeError) as error:
            raise Lost(
                connections.obituary()
                or f"Worker {seat.rank} cannot meet the others: {_gist(error)}. See that all are started, "
                "and that no other program has MASTER_PORT."
            ) from None
        connections.wait_at_most(_silence_allowed())
        with Connected(connections) as team:
            device = seat.device(runtime.device)
            if all(team.highest(device.type == "cuda", device.type == "cpu")):
                raise InputError("Some workers have a GPU and some have none. Give all the same --device.")
            if device.type == "cuda":
                torch.cuda.set_device(device)
            yield team


def _silence_allowed() -> float:
    text = os.environ.get("VOLNET_WORKER_TIMEOUT") or str(_SECONDS_OF_SILENCE)
    with contextlib.suppress(ValueError):
        if _LEAST_SILENCE <= float(text) < math.inf:
            return min(float(text), 1e6)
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
