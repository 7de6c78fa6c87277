"""Keep a process that writes many chunks at the size that it needs.

Each of tensorstore's threads has a heap of its own, in which glibc leaves what was freed: hundreds of MB.
"""

from collections.abc import Callable
from typing import ParamSpec

import psutil

from volnet.machine import release_memory

P = ParamSpec("P")


def trimming(work: Callable[P, object], slack: int) -> Callable[P, None]:
    """`work`, after which freed memory is handed back if the process has grown by `slack` bytes.

    Doing that every time would cost as much as the work, since the pages are needed again.
    """
    least = psutil.Process().memory_info().rss

    def trimmed(*args: P.args, **kwargs: P.kwargs) -> None:
        nonlocal least
        work(*args, **kwargs)
        if psutil.Process().memory_info().rss > least + slack:
            release_memory()
            least = psutil.Process().memory_info().rss

    return trimmed
