"""A run. Rank 0 claims the model's folder and broadcasts all that the others need, so they never open it."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from volnet.errors import InputError, Interrupted, VolnetError
from volnet.jobs.tiling import Tiling
from volnet.network.manifest import SPEC
from volnet.network.model import pack_tensors, read_extra, read_model, unpack_tensors
from volnet.network.runtime import Runtime
from volnet.progress import Progress, silent
from volnet.spec.dump import dump_spec
from volnet.spec.load import Spec, parse_spec
from volnet.training.checkpoint import State, first_checkpoint, load_checkpoint, untrained_model
from volnet.training.data.model_labels import MODEL_LABELS
from volnet.training.dataset import Dataset, open_dataset
from volnet.training.distributed.group import ProcessGroup
from volnet.training.distributed.launch import launched_group, local_group
from volnet.training.distributed.world import find_world
from volnet.training.loop import MainTrainer, Trainer
from volnet.training.options import RunOptions
from volnet.training.output import RunOutput, write_untrained
from volnet.training.overrides import Origin
from volnet.training.record import Record
from volnet.training.schedule import share_done
from volnet.training.sparse.labelling import label_stacks
from volnet.training.sparse.teacher import linked_outputs, teacher_spec
from volnet.volumes import Volume

_DIGESTED_BLOCK = (64, 512, 512)
_MOST_FOR_TEACHER = 0.5  # of the minutes. If it took longer, the run overstays rather than learn nothing

log = logging.getLogger(__name__)


def train_model(
    spec: Spec, origin: Origin, folder: Path, options: RunOptions, launched: ProcessGroup, progress: Progress
) -> Record:
    """`launched` has the workers that a launcher started, which wait in `run_worker`."""
    if not spec.data.train:
        write_untrained(folder, untrained_model(spec, origin), origin, overwrite=options.overwrite)
        return Record()
    with open_dataset(spec) as dataset:
        return _run(dataset, origin, folder, options, launched, progress)


def _run(
    dataset: Dataset,
    origin: Origin,
    folder: Path,
    options: RunOptions,
    launched: ProcessGroup,
    progress: Progress,
) -> Record:
    world, runtime = find_world(options.workers), options.runtime
    dataset.check_machine(runtime, world.local_size)
    with RunOutput(folder, dataset, origin, overwrite=options.overwrite).hold() as output:
        spec, place, record = dataset.spec, output.place, output.open_record()
        if place != folder:
            log.info("%s stays until this run has finished. To resume it, leave out --overwrite.", folder)
        resumes, step = output.has_checkpoint, record.step
        if resumes and record.validated_step == step and share_done(spec.train, step, record.seconds) == 1:
            log.info("%s has had %d steps already. Raise --steps or --minutes to train on.", folder, step)
        else:
            if resumes:
                model, state = load_checkpoint(spec, place, record, world.size)
            else:
                model, state = first_checkpoint(spec, origin)
            if linked_outputs(spec) and share_done(spec.train, 0, 0) < 1:
                labels = read_extra(place, MODEL_LABELS) if resumes else None
                labels = labels or _teach(
                    spec, record, output.open_teacher(record), options, launched, progress
                )
                dataset = dataclasses.replace(dataset, model_labels=labels)
            if world.size > 1:
                threads = world.share(runtime).threads
                log.info("Training on %d workers. Threads for each here: %d.", world.size, threads)
            # Local workers start only now, so that a refusal or a finished run does not wait for them.
            all_there = launched.size == world.size
            with contextlib.nullcontext(launched) if all_there else local_group(world, runtime) as group:
                _broadcast_run(group, place, dataset, record, state)
                trainer = MainTrainer(place, dataset, record, group, runtime, progress, model)
                output.check()
                trainer.train(state, model.engines)
        output.remove_teacher()
        if place != folder:
            output.commit()
    return record


def _teach(
    spec: Spec, record: Record, folder: Path, options: RunOptions, launched: ProcessGroup, progress: Progress
) -> bytes:
    """Train a 2D net on sparse labels, and return its model labels. The record is charged with the time."""
    log.info("First a 2D net learns the painted sections.")
    with open_dataset(teacher_spec(spec, folder)) as dataset:
        options = dataclasses.replace(options, overwrite=False)
        seconds = _run(
            dataset, Origin(folder, planned_minutes=0), folder, options, launched, progress
        ).seconds
        data, began = dataset.load(progress), time.monotonic()
        labels = label_stacks(read_model(folder), data, spec.train, options.runtime, progress)
    log.info("The 3D net learns from its labels, and is validated on them.")
    seconds = min(
        seconds + time.monotonic() - began, _MOST_FOR_TEACHER * 60 * (spec.train.minutes or math.inf)
    )
    record.model_labelled, record.seconds = True, record.seconds if record.step else seconds
    return labels


def _broadcast_run(group: ProcessGroup, folder: Path, dataset: Dataset, record: Record, state: State) -> None:
    """As rank 0, have the others join in a run."""
    if group.size > 1:
        run = {"spec": dump_spec(dataset.spec), "folder": str(folder), "record": record.model_dump_json()}
        group.broadcast(run | {"state": pack_tensors(state), "model_labels": dataset.model_labels})
        _check_same_data(group, dataset.volumes)


def run_worker(group: ProcessGroup, runtime: Runtime) -> dict[str, Any]:
    """Take part in the run, if rank 0 has steps to take, and return its result."""
    logger = logging.getLogger("volnet")
    with contextlib.ExitStack() as undoing:
        undoing.callback(logger.setLevel, logger.level)
        logger.setLevel(max(logger.level, logging.WARNING))  # rank 0 gives the same notices
        while "result" not in (message := group.broadcast()):
            _train(group, runtime, message)
    return message["result"]


def _train(group: ProcessGroup, runtime: Runtime, run: dict[str, Any]) -> None:
    folder, record = Path(run["folder"]), Record.model_validate_json(run["record"])
    with open_dataset(parse_spec(run["spec"], folder / SPEC)) as opened:
        dataset = dataclasses.replace(opened, model_labels=run["model_labels"])
        dataset.check_machine(runtime, group.world.local_size)
        _check_same_data(group, dataset.volumes)
        engines = record.engines[group.rank - 1] if group.rank <= len(record.engines) else {}
        trainer = Trainer(folder, dataset, record, group, runtime, silent)
        trainer.train(unpack_tensors(run.pop("state"), folder), engines)


def _check_same_data(group: ProcessGroup, volumes: Sequence[Volume]) -> None:
    """All workers call this. Copies of a large file have other identities, so then the voxels decide."""
    if any(group.all_gather(os.environ.get("VOLNET_DIFFERENT_DATA") == "1")):
        return
    if len(set(group.all_gather("".join(each.identity() for each in volumes)))) == 1:
        return
    for volume in volumes:
        for rank, digest in enumerate(group.gather(own := _digest(volume)), 1):
            if digest != own:
                raise InputError(
                    f"{volume.name} is not the same for {group.name(rank)} as for the first worker. "
                    "Copy it again, or set VOLNET_DIFFERENT_DATA=1 if each is meant to have data of its own."
                )


def _digest(volume: Volume) -> bytes:
    digest = hashlib.sha256(repr((volume.info.shape, volume.info.voxel_size)).encode())
    for box in Tiling(volume.info.box, _DIGESTED_BLOCK):
        digest.update(volume.read(box).tobytes())
    return digest.digest()


def local_worker() -> None:
    """A process that `launch.local_group` started. Rank 0 reports for it."""
    runtime = Runtime(**json.loads(sys.argv[1]))
    logging.disable()
    threading.Thread(target=_end_with_stdin, daemon=True).start()
    reported = contextlib.suppress(VolnetError, OSError, MemoryError, Interrupted)
    with reported, launched_group(find_world(None), runtime) as group:
        _train(group, runtime, group.broadcast())


def _end_with_stdin() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)
