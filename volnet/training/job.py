"""Rank 0's way through a run: claim the model's folder, bring the workers to its state, and train."""

import contextlib
import logging
from pathlib import Path

from volnet.progress import Progress
from volnet.spec.load import Spec
from volnet.training.checkpoint import first_checkpoint, load_checkpoint, untrained_model
from volnet.training.dataset import open_dataset
from volnet.training.distributed.group import ProcessGroup
from volnet.training.distributed.launch import local_group
from volnet.training.distributed.worker import broadcast_run
from volnet.training.distributed.world import find_world
from volnet.training.loop import MainTrainer
from volnet.training.options import RunOptions
from volnet.training.output import RunOutput, write_untrained
from volnet.training.overrides import Origin
from volnet.training.record import Record
from volnet.training.schedule import share_done

log = logging.getLogger(__name__)


def train_model(
    spec: Spec, origin: Origin, folder: Path, options: RunOptions, launched: ProcessGroup, progress: Progress
) -> Record:
    """`launched` has the workers that a launcher started, which wait in `worker.run_worker`."""
    if not spec.data.train:
        write_untrained(folder, untrained_model(spec, origin), origin, overwrite=options.overwrite)
        return Record()
    world, runtime = find_world(options.workers), options.runtime
    with contextlib.ExitStack() as closer:
        dataset = closer.enter_context(open_dataset(spec))
        dataset.check_machine(runtime, world.local_size)
        output = closer.enter_context(RunOutput(folder, dataset, origin, overwrite=options.overwrite).hold())
        spec, place, record = dataset.spec, output.place, output.open_record()
        if place != folder:
            log.info("%s stays until this run has finished. To resume it, leave out --overwrite.", folder)
        resumes, step = output.finished or output.resumed, record.step
        if resumes and record.validated_step == step and share_done(spec.train, step, record.seconds) == 1:
            log.info("%s has had %d steps already. Raise --steps or --minutes to train on.", folder, step)
        else:
            if resumes:
                model, state = load_checkpoint(spec, place, record, world.size)
            else:
                model, state = first_checkpoint(spec, origin)
            if world.size > 1:
                threads = world.share(runtime).threads
                log.info("Training on %d workers. Threads for each here: %d.", world.size, threads)
            # Local workers start only now, so that a refusal or a finished run does not wait for them.
            all_there = launched.size == world.size
            with contextlib.nullcontext(launched) if all_there else local_group(world, runtime) as group:
                broadcast_run(group, place, dataset, record, state)
                trainer = MainTrainer(place, dataset, record, group, runtime, progress, model)
                output.check()
                trainer.train(state, model.engines)
        if place != folder:
            output.commit()
    return record
