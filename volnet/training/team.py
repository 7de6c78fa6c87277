"""The workers of one run, as one of them sees them: what they send each other, and how they notice a loss.

Every exchange begins with a roll call. Each worker tells the first that it is ready, busy or failed, and the
first answers with the worst that it heard. While a worker computes, a thread answers "busy" for it every
second. So a validation may take an hour, and yet a worker that falls silent is found within the timeout.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from volnet.errors import VolnetError

_READY, _FAILED, _BUSY = range(3)
_WISHES = 2
_SECONDS_BETWEEN_ANSWERS = 1.0


Obituary = Callable[[], str | None]
"""Tells how a worker died, where that is known."""


def unknown() -> None:
    """The obituary of workers that another program started."""


class Lost(VolnetError):
    """A worker ended or fell silent."""


class Team:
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
        """What every worker gave, by rank, padded with zeros to one length."""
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


ALONE = Team()


class Connected(Team):
    """Several workers, within a `with` block. An error that leaves the block is passed on to the others.

    `groups` are torch.distributed's by type of device, and have one for "cpu".
    """

    def __init__(self, groups: dict[str, Any], hosts: Sequence[str], obituary: Obituary) -> None:
        self.rank, self.size = groups["cpu"].rank(), groups["cpu"].size()
        self._groups, self._hosts, self._obituary = groups, hosts, obituary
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
            nccl = self._groups.get("cuda")
            self._groups.clear()  # closes the sockets, which is how the others learn that this one has left
            if nccl is not None:
                nccl.abort()  # a shutdown would wait for a lost worker, and PyTorch warns if it gets neither

    def name(self, rank: int) -> str:
        return f"worker {rank}" + (f" on {self._hosts[rank]}" if len(set(self._hosts)) > 1 else "")

    def highest(self, *wishes: int) -> list[int]:
        with self._meeting(wishes) as agreed:
            return agreed[: len(wishes)]

    def mean(self, tensor: Tensor) -> Tensor:
        return self._sum(tensor).div_(self.size)

    def gather(self, content: bytes) -> list[bytes]:
        with self._meeting([len(content)]) as (longest, _), self._reaching():
            own = torch.frombuffer(bytearray(content.ljust(longest, b"\0")), dtype=torch.uint8)
            gathered = [torch.empty_like(own) for _ in range(self.size)]
            self._groups["cpu"].allgather([gathered], [own]).wait()
        return [each.numpy().tobytes() for each in gathered]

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
        kind = tensor.device.type
        with self._meeting(), self._reaching() if kind == "cpu" else _on_gpus():
            self._groups[kind].allreduce([tensor]).wait()
        return tensor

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
        words = torch.tensor([state, *wishes] + [0] * (_WISHES - len(wishes)), dtype=torch.int32)
        if self.leads:
            for rank in range(1, self.size):
                words = torch.maximum(words, self._receive(torch.empty_like(words), rank))
            for rank in range(1, self.size):
                self._send(words, rank)
        else:
            self._send(words, 0)
            self._receive(words, 0)
        self._answered = time.monotonic()
        return words.tolist()

    def _collect(self, content: bytes) -> list[bytes]:
        if self.leads:
            return [self._receive_bytes(rank) for rank in range(1, self.size)]
        self._send_bytes(content, 0)
        return []

    def _deal(self, contents: Sequence[bytes]) -> bytes:
        if not self.leads:
            return self._receive_bytes(0)
        for rank, content in zip(range(1, self.size), contents, strict=True):
            self._send_bytes(content, rank)
        return b""

    def _send_bytes(self, content: bytes, rank: int) -> None:
        self._send(torch.tensor([len(content)]), rank)
        if content:
            self._send(torch.from_numpy(np.frombuffer(content, np.uint8).copy()), rank)

    def _receive_bytes(self, rank: int) -> bytes:
        length = int(self._receive(torch.tensor([0]), rank))
        return (
            self._receive(torch.empty(length, dtype=torch.uint8), rank).numpy().tobytes() if length else b""
        )

    def _send(self, tensor: Tensor, rank: int) -> None:
        with self._reaching(rank):
            self._groups["cpu"].send([tensor], rank, 0).wait()

    def _receive(self, tensor: Tensor, rank: int) -> Tensor:
        with self._reaching(rank):
            self._groups["cpu"].recv([tensor], rank, 0).wait()
        return tensor

    @contextlib.contextmanager
    def _reaching(self, rank: int | None = None) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # gloo has no exception types of its own
            who = "another worker" if rank is None else self.name(rank)
            if "timed out" in str(error).lower():
                cause = f"Lost contact with {who}, which did not answer within VOLNET_WORKER_TIMEOUT."
            else:
                cause = self._obituary() or f"Lost contact with {who}, which has ended or was cut off."
            self._ended = Lost(cause)
            raise self._ended from None


@contextlib.contextmanager
def _on_gpus() -> Iterator[None]:
    """All have just answered a roll call, so a failure is NCCL's own, and only its words tell the cause."""
    try:
        yield
    except RuntimeError as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise VolnetError(f"The GPUs cannot exchange values: {cause}. NCCL_DEBUG=INFO tells more.") from None
