"""torch.distributed's collectives, on the ring of `rendezvous`. All workers make the same calls in one order.

A worker sends an empty message after each idle second. So a validation may take an hour, and yet a frozen
worker is found within the timeout, which TCP's keepalive cannot do. An error travels round the ring.
"""

import contextlib
import queue
import threading
from collections.abc import Iterator
from typing import Any

import msgpack
import numpy as np
from torch import Tensor

from volnet.errors import VolnetError
from volnet.training.distributed.rendezvous import Ring, WorkerLost, messages
from volnet.training.distributed.world import World

_SECONDS_IDLE, _SECONDS_TO_FLUSH = 1.0, 10.0


class ProcessGroup:
    """Values are whatever msgpack can hold. A group of one needs no ring."""

    def __init__(self, world: World) -> None:
        self.world, self.rank, self.size = world, world.rank, world.size
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._failure: VolnetError | None = None

    @contextlib.contextmanager
    def connected(self, ring: Ring) -> Iterator[None]:
        """An error that leaves the block is passed on to the others, and nobody succeeds unless all do."""
        self._ring, self._incoming = ring, filter(None, messages(ring.incoming))
        ring.incoming.settimeout(self.world.timeout)
        # In a thread, so that all workers can send before any receives.
        sender = threading.Thread(target=self._keep_sending, name="volnet-send", daemon=True)
        sender.start()
        try:
            yield
            self.barrier()
        except Exception as error:
            if not self._failure:
                text = str(error) if isinstance(error, VolnetError) else repr(error)
                self._send(f"In {self.name(self.rank)}: {text}", "error")
                with contextlib.suppress(VolnetError):
                    while True:  # until it has come round
                        self._receive()
            raise
        finally:
            self._outbox.put(b"")
            ring.incoming.close()
            sender.join(_SECONDS_TO_FLUSH)

    def name(self, rank: int) -> str:
        hosts = self._ring.hosts
        return f"worker {rank % self.size}" + (f" on {hosts[rank]}" if len(set(hosts)) > 1 else "")

    def broadcast(self, value: Any = None) -> Any:
        """The value of rank 0."""
        if self.rank:
            value = self._receive()
        if self.rank < self.size - 1:
            self._send(value)
        return value

    def gather(self, value: Any) -> list[Any]:
        """On rank 0, the values of the other ranks. On those, nothing."""
        if self.rank == 0:
            return [self._receive() for _ in range(1, self.size)]
        for _ in range(1, self.rank):
            self._send(self._receive())
        self._send(value)
        return []

    def all_gather(self, value: Any) -> list[Any]:
        """The value of every rank."""
        values = [value] * self.size
        for rank in range(self.rank, self.rank - self.size + 1, -1):
            self._send(values[rank])
            values[rank - 1] = self._receive()
        return values

    def barrier(self) -> None:
        self.all_gather(None)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Replace a contiguous tensor by its sum over the workers. All get the same bits.

        Each part goes round the ring once to be summed, and once more to reach everyone.
        """
        if self.size == 1:
            return tensor
        host = tensor.detach().cpu()
        parts = np.array_split(host.view(-1).numpy(), self.size)
        for step in range(2 * self.size - 2):
            sent, own = (parts[(self.rank - step - back) % self.size] for back in (0, 1))
            self._send(sent.data)
            received = np.frombuffer(self._receive(), own.dtype)
            with np.errstate(all="ignore"):  # the learner names what is not finite
                own[:] = own + received if step < self.size - 1 else received
        return tensor if tensor.is_cpu else tensor.copy_(host)

    def _send(self, value: Any, kind: str = "value") -> None:
        self._outbox.put(msgpack.packb([kind, value], unicode_errors="surrogateescape"))

    def _receive(self) -> Any:
        if self._failure:
            raise self._failure
        try:
            kind, value = next(self._incoming)
        except OSError as error:
            silent = isinstance(error, TimeoutError)
            why = "did not answer within VOLNET_WORKER_TIMEOUT" if silent else "has ended or was cut off"
            kind, value = "lost", f"Lost contact with {self.name(self.rank - 1)}, which {why}."
        if kind == "value":
            return value
        self._send(value, kind)
        self._failure = (
            WorkerLost(self._ring.exit_reason() or value) if kind == "lost" else VolnetError(value)
        )
        raise self._failure from None

    def _keep_sending(self) -> None:
        # A broken connection is for its receiver to report.
        with contextlib.suppress(OSError), self._ring.outgoing as connection:
            connection.settimeout(None)
            while True:
                try:
                    message = self._outbox.get(timeout=_SECONDS_IDLE)
                except queue.Empty:
                    message = msgpack.packb(None)
                if not message:
                    return
                connection.sendall(message)


ALONE = ProcessGroup(World())
