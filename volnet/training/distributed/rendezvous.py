"""Connect the workers in a ring: over TLS under one key, with no port left open once all have joined.

Each worker listens on a free port and tells rank 0, which answers with everyone's address. Each then connects
to the next. torch.distributed's transports would admit anyone who can reach them.

    0 -> 1 -> 2 -> 3 -> 0
"""

import contextlib
import ipaddress
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack

from volnet.errors import InputError, VolnetError
from volnet.files.keys import tls_context
from volnet.training.distributed.world import World

LOOPBACK = "127.0.0.1"
_SECONDS_TO_JOIN, _SECONDS_TO_CONNECT, _SECONDS_BETWEEN_TRIES = 900, 20, 0.05


class WorkerLost(VolnetError):
    """A worker ended or fell silent."""


@dataclass(frozen=True)
class Ring:
    """One worker's connections from the previous rank and to the next, and the host of every rank."""

    incoming: socket.socket
    outgoing: socket.socket
    hosts: list[str]
    exit_reason: Callable[[], str | None]


def messages(connection: socket.socket) -> Iterator[Any]:
    """The msgpack objects that arrive. The end of the connection is an error."""
    unpacker = msgpack.Unpacker(max_buffer_size=0, unicode_errors="surrogateescape")
    while received := connection.recv(1 << 14):  # the most that a TLS record holds
        unpacker.feed(received)
        yield from unpacker
    raise ConnectionResetError("the connection was closed")


def listen(port: int = 0, *, local: bool) -> socket.socket:
    dual = not local and socket.has_dualstack_ipv6()
    address, family = (LOOPBACK if local else "", port), socket.AF_INET6 if dual else socket.AF_INET
    return socket.create_server(address, family=family, dualstack_ipv6=dual, backlog=socket.SOMAXCONN)


@dataclass(frozen=True)
class Rendezvous:
    """`exit_reason` tells how a worker's process has ended, where this one started it."""

    world: World
    key: Path
    exit_reason: Callable[[], str | None] = lambda: None

    def host(self, server: socket.socket) -> Ring:
        """As rank 0, wait for the others at `server`, and close it."""
        deadline, joined = time.monotonic() + _SECONDS_TO_JOIN, []
        addresses: dict[int, Any] = {0: (socket.gethostname(), None, server.getsockname()[1])}
        with server, contextlib.ExitStack() as closer:
            while absent := [rank for rank in range(self.world.size) if rank not in addresses]:
                joined.append(connection := closer.enter_context(self._accept(server, deadline, absent)))
                rank, size, name, port = next(messages(connection))
                if size != self.world.size or rank not in absent:
                    raise InputError(
                        f"{name} joins as worker {rank} of {size}, which does not fit this run of "
                        f"{self.world.size}. Give each worker its own RANK, and each run its own MASTER_PORT."
                    )
                addresses[rank] = name, _other_machine(connection), port
            table = [addresses[rank] for rank in range(self.world.size)]
            for connection in joined:
                connection.sendall(msgpack.packb(table))
            return self._form_ring(server, table, LOOPBACK)

    def join(self, master: str, port: Callable[[], int]) -> Ring:
        """As any other rank. `port` is asked again until rank 0 answers there."""
        with listen(local=master == LOOPBACK) as server:
            own = self.world.rank, self.world.size, socket.gethostname(), server.getsockname()[1]
            with self._connect(0, master, port, _SECONDS_TO_JOIN) as first:
                first.sendall(msgpack.packb(own))
                return self._form_ring(server, next(messages(first)), master)

    def _form_ring(self, server: socket.socket, table: list[Any], master: str) -> Ring:
        previous, following = ((self.world.rank + step) % self.world.size for step in (-1, 1))
        _, address, port = table[following]
        deadline = time.monotonic() + _SECONDS_TO_JOIN
        # A handshake needs both ends, so rank 0 connects first and the others accept first.
        incoming = self._accept(server, deadline, [previous]) if self.world.rank else None
        outgoing = self._connect(following, address or master, lambda: port, 3 * _SECONDS_TO_CONNECT)
        incoming = incoming or self._accept(server, deadline, [previous])
        return Ring(incoming, outgoing, [name for name, _, _ in table], self.exit_reason)

    def _accept(self, server: socket.socket, deadline: float, awaited: list[int]) -> socket.socket:
        """The next to connect who has the key."""
        context = tls_context(self.key, server=True)
        server.settimeout(_SECONDS_BETWEEN_TRIES)
        while True:
            with contextlib.suppress(OSError), server.accept()[0] as plain:
                plain.settimeout(_SECONDS_TO_CONNECT)
                return context.wrap_socket(plain, server_side=True)
            self._check(deadline, awaited)

    def _connect(self, rank: int, host: str, port: Callable[[], int], seconds: float) -> socket.socket:
        context, deadline = tls_context(self.key, server=False), time.monotonic() + seconds
        while True:
            try:
                with socket.create_connection((host, port()), _SECONDS_TO_CONNECT) as plain:
                    plain.settimeout(seconds)
                    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                    return context.wrap_socket(plain)
            except ssl.SSLCertVerificationError:
                raise InputError(
                    f"Worker {rank} at {host} has another key than {self.key}. Copy that file to every "
                    "machine, or set VOLNET_KEY to a new file in a folder that all of them see."
                ) from None
            except OSError as error:
                self._check(deadline, [rank], f" ({host}: {error.strerror or error})")
                time.sleep(_SECONDS_BETWEEN_TRIES)

    def _check(self, deadline: float, awaited: list[int], why: str = "") -> None:
        if reason := self.exit_reason():
            raise WorkerLost(reason)
        if time.monotonic() > deadline:
            ranks = ", ".join(map(str, awaited))
            raise WorkerLost(
                f"Of {self.world.size} workers, these did not join in time: {ranks}{why}. "
                "Start the same command on every machine, with the same key and no firewall between them."
            )


def _other_machine(connection: socket.socket) -> str | None:
    """The address of the far end, unless that is on this machine, which each worker knows its own way to."""
    ends = connection.getsockname(), connection.getpeername()
    own, far = (end[0].removeprefix("::ffff:") for end in ends)
    return None if far == own or ipaddress.ip_address(far).is_loopback else far
