"""The sockets between workers: TLS under one key, with no port left open once all have joined.

Each worker is connected to the first, for roll calls and checkpoints, and to the next in a ring, for sums.
torch.distributed's transports would admit anyone who can reach them.

    0 <- 1, 2, 3        0 -> 1 -> 2 -> 3 -> 0
"""

import contextlib
import ipaddress
import json
import socket
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from volnet.errors import InputError, VolnetError
from volnet.files.keys import tls_context

LOOPBACK = "127.0.0.1"
_SECONDS_TO_JOIN, _SECONDS_TO_GREET, _SECONDS_BETWEEN_TRIES = 900, 20, 0.05

Obituary = Callable[[], str | None]
"""Tells how a worker died, where that is known."""


def unknown() -> None:
    """The obituary of workers that another program started."""


class Lost(VolnetError):
    """A worker ended or fell silent."""


def send(connection: socket.socket, content: Any) -> None:
    """Send any contiguous buffer as one message."""
    rest = memoryview(b"".join([memoryview(content).nbytes.to_bytes(8), content]))
    while rest:  # in pieces, so that the timeout is for silence and not for a long message
        rest = rest[connection.send(rest[: 1 << 18]) :]


def receive(connection: socket.socket) -> bytearray:
    def read(count: int) -> bytearray:
        rest = memoryview(content := bytearray(count))
        while rest:
            if not (got := connection.recv_into(rest)):
                raise ConnectionResetError("the connection was closed")
            rest = rest[got:]
        return content

    return read(int.from_bytes(read(8)))


def listen(port: int = 0, *, local: bool) -> socket.socket:
    if local or not socket.has_dualstack_ipv6():
        return socket.create_server((LOOPBACK if local else "", port), backlog=socket.SOMAXCONN)
    return socket.create_server(
        ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN
    )


@dataclass
class Connections:
    """Those of one worker. `star` is by rank: the first has all the others, and they have the first."""

    rank: int
    size: int
    key: Path
    obituary: Obituary = unknown
    hosts: list[str] = field(default_factory=list)
    star: dict[int, socket.socket] = field(default_factory=dict)
    ring: dict[str, socket.socket] = field(default_factory=dict)

    def lead(self, server: socket.socket) -> None:
        """Admit the others, tell each where the next one listens, and close `server`."""
        with server:
            self._join_ring(server, self._admit(server), LOOPBACK)

    def _admit(self, server: socket.socket) -> list[Any]:
        deadline, places = time.monotonic() + _SECONDS_TO_JOIN, {}
        while absent := [rank for rank in range(1, self.size) if rank not in self.star]:
            connection, (rank, size, name, port) = self._accept(server, deadline, absent)
            if size != self.size or rank not in absent:
                connection.close()
                raise InputError(
                    f"{name} joins as worker {rank} of {size}, which does not fit this run of {self.size}. "
                    "Give each worker its own RANK, and each run its own MASTER_PORT."
                )
            self.star[rank], places[rank] = connection, (name, _other_machine(connection), port)
        places[0] = socket.gethostname(), None, server.getsockname()[1]
        roll = [places[rank] for rank in range(self.size)]
        for connection in self.star.values():
            send(connection, json.dumps(roll).encode())
        return roll

    def follow(self, host: str, port: Callable[[], int]) -> None:
        """Join the first worker. `port` is asked again until somebody answers there."""
        with listen(local=host == LOOPBACK) as server:
            greeting = [self.rank, self.size, socket.gethostname(), server.getsockname()[1]]
            self.star[0] = self._dial(0, host, port, greeting, _SECONDS_TO_JOIN)
            self._join_ring(server, json.loads(receive(self.star[0])), host)

    def _join_ring(self, server: socket.socket, roll: list[Any], first: str) -> None:
        self.hosts, following = [name for name, _, _ in roll], (self.rank + 1) % self.size
        _, host, port = roll[following]
        for side in ("previous", "next") if self.rank else ("next", "previous"):
            self.ring[side] = (
                self._dial(following, host or first, lambda: port, [], 3 * _SECONDS_TO_GREET)
                if side == "next"
                else self._accept(server, time.monotonic() + _SECONDS_TO_JOIN, [(self.rank - 1) % self.size])[
                    0
                ]
            )

    def _accept(self, server: socket.socket, deadline: float, ranks: list[int]) -> tuple[socket.socket, Any]:
        """The next to connect who has the key, and its greeting."""
        context = tls_context(self.key, server=True)
        server.settimeout(_SECONDS_BETWEEN_TRIES)
        while True:
            with contextlib.suppress(OSError), contextlib.ExitStack() as undoing:
                plain = undoing.enter_context(server.accept()[0])
                connection = undoing.enter_context(context.wrap_socket(_set(plain, _SECONDS_TO_GREET), True))
                greeting = json.loads(receive(connection))
                undoing.pop_all()
                return connection, greeting
            self._check(deadline, ranks)

    def _dial(self, rank: int, host: str, port: Callable[[], int], greeting: Any, seconds: float) -> Any:
        context, deadline = tls_context(self.key, server=False), time.monotonic() + seconds
        while True:
            try:
                with socket.create_connection((host, port()), _SECONDS_TO_GREET) as plain:
                    connection = context.wrap_socket(_set(plain, seconds))
                send(connection, json.dumps(greeting).encode())
                return connection
            except ssl.SSLCertVerificationError:
                raise InputError(
                    f"Worker {rank} at {host} has another key than {self.key}. Copy that file to every "
                    "machine, or set VOLNET_KEY to a new file in a folder that all of them see."
                ) from None
            except OSError as error:
                self._check(deadline, [rank], f" ({host}: {error.strerror or error})")
                time.sleep(_SECONDS_BETWEEN_TRIES)

    def _check(self, deadline: float, ranks: list[int], why: str = "") -> None:
        if cause := self.obituary():
            raise Lost(cause)
        if time.monotonic() > deadline:
            raise Lost(
                f"Of {self.size} workers, these did not join in time: {', '.join(map(str, ranks))}{why}. "
                "Start the same command on every machine, with the same key and no firewall between them."
            )

    def wait_at_most(self, seconds: float) -> None:
        for connection in (*self.star.values(), *self.ring.values()):
            connection.settimeout(seconds)

    def close(self) -> None:
        """This is how the others learn that a worker has left."""
        for connection in (*self.star.values(), *self.ring.values()):
            connection.close()


def _set(connection: socket.socket, seconds: float) -> socket.socket:
    connection.settimeout(seconds)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return connection


def _other_machine(connection: socket.socket) -> str | None:
    """The address of the far end, unless that is on this machine, which each worker knows its own way to."""
    own, far = (
        end[0].removeprefix("::ffff:") for end in (connection.getsockname(), connection.getpeername())
    )
    return None if far == own or ipaddress.ip_address(far).is_loopback else far
