"""What the ranks above 0 do. Rank 0 broadcasts all that they need, so they never open the model's folder."""

import contextlib
import json
import logging
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from volnet.errors import Interrupted, VolnetError
from volnet.network.manifest import SPEC
from volnet.network.model import unpack_tensors
from volnet.network.runtime import Runtime
from volnet.progress import silent
from volnet.spec.load import parse_spec
from volnet.training.dataset import open_dataset
from volnet.training.distributed.group import ProcessGroup
from volnet.training.distributed.launch import connect
from volnet.training.distributed.rendezvous import LOOPBACK, Rendezvous
from volnet.training.distributed.world import World
from volnet.training.job import check_machine, restore_learner
from volnet.training.loop import Trainer
from volnet.training.record import Record


def run_worker(group: ProcessGroup, runtime: Runtime) -> dict[str, Any]:
    """Take part in the run, if rank 0 has steps to take, and return its result."""
    while "result" not in (message := group.broadcast()):
        _train(group, runtime, message)
    return message["result"]


def _train(group: ProcessGroup, runtime: Runtime, run: dict[str, Any]) -> None:
    folder, record = Path(run["folder"]), Record.model_validate_json(run["record"])
    spec = parse_spec(run["spec"], folder / SPEC)
    check_machine(spec, group.world, runtime)
    with _without_notices(), open_dataset(spec) as dataset:
        learner = restore_learner(dataset, unpack_tensors(run.pop("state"), folder), record, group, runtime)
        if group.rank <= len(record.engines):
            learner.network.choices.update(record.engines[group.rank - 1])
        data = dataset.load(silent, workers=group.world.local_size, repair=record.repairs)
        Trainer(folder, record, learner, data.sampler).train(silent)


@contextlib.contextmanager
def _without_notices() -> Iterator[None]:
    """Rank 0 gives the same ones."""
    logger = logging.getLogger("volnet")
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)


def main() -> None:
    """A process that `launch.local_group` started. Rank 0 reports for it."""
    rank, size, key, port, options = json.loads(sys.argv[1])
    rendezvous, runtime = Rendezvous(World(rank, size, rank, size), Path(key)), Runtime(**options)
    logging.disable()
    threading.Thread(target=_end_with_stdin, daemon=True).start()
    with (
        contextlib.suppress(VolnetError, OSError, MemoryError, Interrupted),
        connect(rendezvous, lambda: rendezvous.join(LOOPBACK, lambda: port), runtime) as group,
    ):
        _train(group, runtime, group.broadcast())


def _end_with_stdin() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)
