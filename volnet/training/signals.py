"""Hold back Ctrl-C and SIGTERM, so that a step can end and be saved."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

from volnet.errors import Interrupted

# `timeout` and launchers pass one signal on twice: to the process, and to its group.
_ECHO_SECONDS = 1.0


@contextlib.contextmanager
def signals_held() -> Iterator[list[int]]:
    """A list that notes the first signal. Another, a moment later, stops at once."""
    received: list[int] = []
    first = 0.0

    def handle(number: int, frame: object) -> None:
        nonlocal first
        if not received:
            first = time.monotonic()
            received.append(number)
        elif time.monotonic() - first >= _ECHO_SECONDS:
            raise Interrupted(number, "Interrupted. Repeat the command to resume from the last save.")

    in_main_thread = threading.current_thread() is threading.main_thread()  # no other may set handlers
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
