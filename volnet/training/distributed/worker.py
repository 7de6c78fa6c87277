"""What the workers after the first do. They take their orders from it, and never open the model's folder."""

import contextlib
import hashlib
import json
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from volnet.errors import InputError, Interrupted, VolnetError
from volnet.jobs.tiling import Tiling
from volnet.network.build import build_network
from volnet.network.manifest import SPEC
from volnet.network.runtime import Runtime
from volnet.progress import silent
from volnet.spec.dump import dump_spec
from volnet.spec.load import Spec, parse_spec
from volnet.training.assemble import check_machine, load_data
from volnet.training.data.stacks import Stack, open_stacks
from volnet.training.distributed.connections import LOOPBACK, Connections
from volnet.training.distributed.group import ProcessGroup
from volnet.training.distributed.launch import connect
from volnet.training.distributed.rank import Rank
from volnet.training.distributed.state import take_state
from volnet.training.learner import Learner
from volnet.training.loop import Run
from volnet.training.objectives.objective import plan_objectives
from volnet.training.record import Record
from volnet.training.repeating import fingerprints
from volnet.volumes import Volume

_DIGESTED_BLOCK = (64, 512, 512)


def order_run(team: ProcessGroup, spec: Spec, folder: Path, record: Record) -> None:
    """Have the others join in a run."""
    _order(team, spec=dump_spec(spec), folder=str(folder), record=record.model_dump(mode="json"))
    with contextlib.ExitStack() as closer:
        _check_data(
            team, record.fingerprints["data"], lambda: open_stacks(spec, plan_objectives(spec), closer)
        )


def _check_data(team: ProcessGroup, identity: str, stacks: Callable[[], Sequence[Stack]]) -> None:
    """All workers call this. Copies of a large file have other identities, so then the voxels decide."""
    (allowed,) = team.highest(os.environ.get("VOLNET_DIFFERENT_DATA") == "1")
    if allowed or len(set(team.gather(identity.encode()))) == 1:
        return
    volumes = [each for stack in stacks() for each in (*stack.images.values(), *stack.codes.values())]
    digests = [json.loads(each) for each in team.gather(json.dumps(list(map(_digest, volumes))).encode())]
    for rank, theirs in enumerate(digests if team.leads else ()):
        for volume, first, other in zip(volumes, digests[0], theirs, strict=True):
            if first != other:
                raise InputError(
                    f"{volume.name} is not the same for {team.name(rank)} as for the first worker. Copy it "
                    "again, or set VOLNET_DIFFERENT_DATA=1 if each is meant to have data of its own."
                )
    team.highest()  # the others wait for that verdict


def _digest(volume: Volume) -> str:
    digest = hashlib.sha256(repr((volume.info.shape, volume.info.voxel_size)).encode())
    for box in Tiling(volume.info.box, _DIGESTED_BLOCK):
        digest.update(volume.read(box).tobytes())
    return digest.hexdigest()


def dismiss(team: ProcessGroup, result: dict[str, Any]) -> None:
    _order(team, result=result)


def _order(team: ProcessGroup, **orders: Any) -> None:
    if team.size > 1:
        team.deal([json.dumps(orders).encode()] * (team.size - 1))


def follow(team: ProcessGroup, seat: Rank, runtime: Runtime) -> dict[str, Any]:
    """Do as the first worker says, and return its result."""
    while "result" not in (orders := json.loads(team.deal())):
        with _without_notices():
            _take_part(team, seat, runtime, orders)
    return orders["result"]


def _take_part(team: ProcessGroup, seat: Rank, runtime: Runtime, orders: dict[str, Any]) -> None:
    folder, record = Path(orders["folder"]), Record.model_validate(orders["record"])
    spec, runtime = parse_spec(orders["spec"], folder / SPEC), seat.share(runtime)
    objectives = plan_objectives(spec)
    check_machine(spec, seat, runtime)
    with contextlib.ExitStack() as closer:
        stacks = open_stacks(spec, objectives, closer)
        _check_data(team, fingerprints(spec, stacks)["data"], lambda: stacks)
        learner = Learner(
            build_network(spec.graph, runtime, seed=spec.train.seed), objectives, spec.train, team
        )
        take_state(learner, record)
        Run(
            folder,
            record,
            learner,
            load_data(spec, objectives, stacks, seat, silent, repair=record.repairs).sampler,
        ).train(silent)


@contextlib.contextmanager
def _without_notices() -> Iterator[None]:
    """The first worker gives the same ones."""
    logger = logging.getLogger("volnet")
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)


def main() -> None:
    """A process that `launch.local_team` started. The first worker reports for it."""
    key, port, rank, size, options = json.loads(sys.argv[1])
    seat, runtime = Rank(rank, size, rank, size), Runtime(**options)
    logging.disable()
    threading.Thread(target=_end_with_stdin, daemon=True).start()
    with (
        contextlib.suppress(VolnetError, OSError, MemoryError, Interrupted),
        connect(
            Connections(rank, size, Path(key)), lambda own: own.follow(LOOPBACK, lambda: port), seat, runtime
        ) as team,
    ):
        _take_part(team, seat, runtime, json.loads(team.deal()))


def _end_with_stdin() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)
