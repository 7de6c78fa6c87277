"""Make the process group: of the workers that a launcher started, or of new processes on this machine."""

import contextlib
import json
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
from volnet.training.distributed.group import ALONE, ProcessGroup
from volnet.training.distributed.rendezvous import LOOPBACK, Rendezvous, Ring, WorkerLost, listen
from volnet.training.distributed.world import World

_HAS_STORE, _POSTED_PORT = "TORCHELASTIC_USE_AGENT_STORE", "volnet/port"
# Ctrl-C reaches every process of the terminal's group, and it is for rank 0 to answer.
_WORKER = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from volnet.training.job import local_worker; local_worker()"
)


def launched_group(world: World, runtime: Runtime) -> contextlib.AbstractContextManager[ProcessGroup]:
    """All workers that a launcher started. Without a launcher, this process alone."""
    if not world.launched:
        return contextlib.nullcontext(ALONE)
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = _launchers_store(host, port)
    rendezvous = Rendezvous(world, ensure_key(key_path()))

    def meet() -> Ring:
        if world.rank:
            return rendezvous.join(host, lambda: _posted_port(store) if store else port)
        server = listen(0 if store else port, local=host == LOOPBACK)
        if store:
            store.set(_POSTED_PORT, str(server.getsockname()[1]))
        return rendezvous.host(server)

    return connect(rendezvous, meet, runtime)


def _launchers_store(host: str, port: int) -> "distributed.Store | None":
    """The store that has taken MASTER_PORT, if any. Anyone can use it, so it carries only another port."""
    ours = distributed.is_available() and distributed.is_initialized()
    if not ours and os.environ.get(_HAS_STORE) != "True":
        return None
    try:
        return distributed.TCPStore(host, port, timeout=timedelta(minutes=15))
    except RuntimeError as error:
        raise WorkerLost(f"The launcher does not answer at {host}:{port}: {_gist(error)}.") from None


def _posted_port(store: "distributed.Store") -> int:
    posted = store.get(_POSTED_PORT) if store.check([_POSTED_PORT]) else b""
    if not re.fullmatch(rb"[0-9]{1,5}", posted) or int(posted) >= 2**16:
        raise ConnectionRefusedError("the first worker has not started")
    return int(posted)


@contextlib.contextmanager
def local_group(world: World, runtime: Runtime) -> Iterator[ProcessGroup]:
    """Start the other ranks on this machine, as a launcher would. None outlives the block."""
    workers: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="volnet-workers-") as folder, contextlib.ExitStack() as closer:
        key, server = ensure_key(Path(folder, "key.pem")), closer.enter_context(listen(local=True))
        variables = os.environ | {"VOLNET_KEY": str(key), "PYTHONPATH": os.pathsep.join(sys.path)}
        variables |= {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(server.getsockname()[1]), _HAS_STORE: ""}
        variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world.size))
        # Not multiprocessing, which would run the caller's script again. A worker ends with its stdin.
        command = [sys.executable, "-P", "-c", _WORKER, json.dumps(runtime.given())]
        for rank in map(str, range(1, world.size)):
            own = variables | {"RANK": rank, "LOCAL_RANK": rank}
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=own)
            workers.append(closer.enter_context(worker))
            closer.callback(worker.kill)
        rendezvous = Rendezvous(world, key, lambda: _exit_reason(workers))
        yield closer.enter_context(connect(rendezvous, lambda: rendezvous.host(server), runtime))


@contextlib.contextmanager
def connect(rendezvous: Rendezvous, meet: Callable[[], Ring], runtime: Runtime) -> Iterator[ProcessGroup]:
    """The group on the ring that `meet` forms."""
    group = ProcessGroup(rendezvous.world)
    try:
        ring = meet()
    except (OSError, RuntimeError) as error:
        raise WorkerLost(
            rendezvous.exit_reason()
            or f"Worker {group.rank} cannot meet the others: {_gist(error)}. See that all are started, "
            "and that no other program has MASTER_PORT."
        ) from None
    with group.connected(ring):
        device = group.world.device(runtime.device)
        if len(set(group.all_gather(device.type))) > 1:
            raise InputError("Some workers have a GPU and some have none. Give all the same --device.")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        yield group


def _exit_reason(workers: Sequence[subprocess.Popen[bytes]]) -> str | None:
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
