"""The workers of one run, as one of them sees them: what they send each other, and how they notice a loss.

Every exchange begins with a roll call. Each worker tells the first that it is ready, busy or failed, and the
first answers with the worst that it heard. While a worker computes, a thread answers "busy" for it every
second. So a validation may take an hour, and yet a worker that falls silent is found within the timeout.
"""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from volnet.errors import VolnetError
from volnet.training.distributed.connections import Connections, Lost, receive, send

_READY, _FAILED, _BUSY = range(3)
_WISHES = 2
_SECONDS_BETWEEN_ANSWERS = 1.0


class ProcessGroup:
    """A team of one, which has nobody to wait for. All workers must make the same calls in the same order."""

    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        """Whether this is the first worker, which validates, logs and saves."""
        return self.rank == 0

    def name(self, rank: int) -> str:
        return f"worker {rank}"

    def highest(self, *wishes: int) -> list[int]:
        """The largest that any worker gave, for each of up to two small numbers."""
        return list(wishes)

    def mean(self, tensor: Tensor) -> Tensor:
        """Replace a contiguous tensor by its mean over the workers. All get the same bits."""
        return tensor

    def gather(self, content: bytes) -> list[bytes]:
        """What every worker gave, by rank."""
        return [content]

    def collect(self, content: bytes) -> list[bytes]:
        """For the first worker, what each of the others gave. For them, nothing."""
        return []

    def deal(self, contents: Sequence[bytes] = ()) -> bytes:
        """The first worker gives one for each of the others, and they return theirs."""
        return b""

    def total(self, count: int) -> int:
        """The sum of a count over the workers."""
        return count

    def pooled(self, tensor: Tensor) -> Tensor:
        """The sum over the workers, such that the mean of their gradients is the sum's gradient."""
        return tensor


ALONE = ProcessGroup()


class Connected(ProcessGroup):
    """Several workers, within a `with` block. An error that leaves the block is passed on to the others."""

    def __init__(self, connections: Connections) -> None:
        self.rank, self.size = connections.rank, connections.size
        self._connections, self._hosts = connections, connections.hosts
        self._sender = ThreadPoolExecutor(1, "volnet-send")
        self._turn, self._closed = threading.Lock(), threading.Event()
        self._answered = time.monotonic()
        self._ended: VolnetError | None = None
        self._stand_in = threading.Thread(target=self._answer_while_busy, name="volnet-team", daemon=True)

    def __enter__(self) -> "Connected":
        self._stand_in.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self.highest()  # nobody succeeds unless all do
            elif isinstance(error, Exception):
                known = isinstance(error, VolnetError)
                with (
                    contextlib.suppress(VolnetError),
                    self._meeting(failure=str(error) if known else repr(error)),
                ):
                    pass
        finally:
            self._closed.set()
            self._stand_in.join()
            self._sender.shutdown()

    def name(self, rank: int) -> str:
        return f"worker {rank}" + (f" on {self._hosts[rank]}" if len(set(self._hosts)) > 1 else "")

    def highest(self, *wishes: int) -> list[int]:
        with self._meeting(wishes) as agreed:
            return agreed[: len(wishes)]

    def mean(self, tensor: Tensor) -> Tensor:
        return self._sum(tensor).div_(self.size)

    def gather(self, content: bytes) -> list[bytes]:
        parts = [content] * self.size
        with self._meeting():
            for at in range(self.rank, self.rank - self.size + 1, -1):
                parts[at - 1] = bytes(self._pass_on(parts[at]))
        return parts

    def collect(self, content: bytes) -> list[bytes]:
        with self._meeting():
            return self._collect(content)

    def deal(self, contents: Sequence[bytes] = ()) -> bytes:
        with self._meeting():
            return self._deal(contents)

    def total(self, count: int) -> int:
        return int(self._sum(torch.tensor([count])))

    def pooled(self, tensor: Tensor) -> Tensor:
        own = tensor.detach()
        return self._sum(own.clone()) + self.size * (tensor - own)

    def _sum(self, tensor: Tensor) -> Tensor:
        """Each part goes round the ring once to be summed, and once more to reach everyone."""
        host = tensor.detach().cpu()
        parts = np.array_split(host.view(-1).numpy(), self.size)
        with self._meeting():
            for step in range(2 * self.size - 2):
                sent, own = (parts[(self.rank - step - back) % self.size] for back in (0, 1))
                received = np.frombuffer(self._pass_on(sent), own.dtype)
                with np.errstate(all="ignore"):  # the learner names what is not finite
                    own[:] = own + received if step < self.size - 1 else received
        return tensor if tensor.is_cpu else tensor.copy_(host)

    def _pass_on(self, content: Any) -> bytearray:
        """Send to the next worker while the previous one's message arrives."""
        sending = self._sender.submit(send, self._connections.ring["next"], content)
        with self._reaching((self.rank - 1) % self.size):
            received = receive(self._connections.ring["previous"])
        with self._reaching((self.rank + 1) % self.size):
            sending.result()
        return received

    @contextlib.contextmanager
    def _meeting(self, wishes: Sequence[int] = (), failure: str | None = None) -> Iterator[list[int]]:
        """Wait until no worker is busy, and keep the connections for the length of the block."""
        with self._turn:
            if self._ended:
                raise self._ended
            state = _BUSY
            while state == _BUSY:
                state, *agreed = self._roll_call(_READY if failure is None else _FAILED, wishes)
            if state == _FAILED:
                own = (
                    b""
                    if failure is None
                    else f"In {self.name(self.rank)}: {failure}".encode(errors="replace")
                )
                first = next(filter(None, [own, *self._collect(own)]), b"")
                self._ended = VolnetError((self._deal([first] * (self.size - 1)) or first).decode())
                raise self._ended
            yield agreed

    def _answer_while_busy(self) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_ANSWERS / 2):
            # A loss is kept in `_ended`, and raised at the next meeting.
            with self._turn, contextlib.suppress(Lost):
                overdue = time.monotonic() - self._answered > _SECONDS_BETWEEN_ANSWERS
                if overdue and not self._ended and not self._closed.is_set():
                    self._roll_call(_BUSY)

    def _roll_call(self, state: int, wishes: Sequence[int] = ()) -> list[int]:
        words = np.array([state, *wishes] + [0] * (_WISHES - len(wishes)), np.int32)
        for heard in self._collect(words.tobytes()):
            words = np.maximum(words, np.frombuffer(heard, np.int32))
        words = np.frombuffer(self._deal([words.tobytes()] * (self.size - 1)) or words.tobytes(), np.int32)
        self._answered = time.monotonic()
        return words.tolist()

    def _collect(self, content: bytes) -> list[bytes]:
        if self.leads:
            return [self._receive(rank) for rank in range(1, self.size)]
        self._send(content, 0)
        return []

    def _deal(self, contents: Sequence[bytes]) -> bytes:
        if not self.leads:
            return self._receive(0)
        for rank, content in zip(range(1, self.size), contents, strict=True):
            self._send(content, rank)
        return b""

    def _send(self, content: bytes, rank: int) -> None:
        with self._reaching(rank):
            send(self._connections.star[rank], content)

    def _receive(self, rank: int) -> bytes:
        with self._reaching(rank):
            return bytes(receive(self._connections.star[rank]))

    @contextlib.contextmanager
    def _reaching(self, rank: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            lost = f"Lost contact with {self.name(rank)}, which"
            if isinstance(error, TimeoutError):
                self._ended = Lost(f"{lost} did not answer within VOLNET_WORKER_TIMEOUT.")
            else:
                self._ended = Lost(self._connections.obituary() or f"{lost} has ended or was cut off.")
            raise self._ended from None
