"""Rank 0's way through a run: claim the model's folder, bring the workers to its state, and train."""

import contextlib
import dataclasses
import logging
from pathlib import Path

from volnet.files.recipe import Stamp
from volnet.network.build import build_network, find_device
from volnet.network.model import pack_tensors
from volnet.network.runtime import Runtime
from volnet.progress import Progress
from volnet.spec.dump import dump_spec
from volnet.spec.load import Spec
from volnet.training.checkpoint import Checkpointer
from volnet.training.data.layout import check_memory
from volnet.training.dataset import Dataset, open_dataset
from volnet.training.distributed.group import ProcessGroup
from volnet.training.distributed.launch import local_group
from volnet.training.distributed.same_data import check_same_data
from volnet.training.distributed.state import State, split_state
from volnet.training.distributed.world import World, find_world
from volnet.training.learner import Learner
from volnet.training.loop import Trainer
from volnet.training.options import RunOptions
from volnet.training.output import RunOutput, write_untrained
from volnet.training.overrides import Origin
from volnet.training.record import Record
from volnet.training.schedule import share_done, step_limit
from volnet.training.start import fresh_start, saved_start, untrained_model

log = logging.getLogger(__name__)


def train_model(
    spec: Spec, origin: Origin, folder: Path, options: RunOptions, launched: ProcessGroup, progress: Progress
) -> Record:
    """`launched` has the workers that a launcher started, which wait in `worker.run_worker`."""
    if not spec.data.train:
        write_untrained(folder, untrained_model(spec, origin), origin, overwrite=options.overwrite)
        return Record(recipe=Stamp(""))
    world, runtime = find_world(options.workers), options.runtime
    check_machine(spec, world, runtime)
    with (
        open_dataset(spec) as dataset,
        RunOutput(folder, dataset, origin, overwrite=options.overwrite).hold() as output,
    ):
        spec, place, record = dataset.spec, output.place, output.open_record()
        if place != folder:
            log.info("%s stays until this run has finished. To resume it, leave out --overwrite.", folder)
        resumes = output.finished or output.resumed
        spent = share_done(spec.train, record.step, record.seconds) == 1
        if resumes and spent and record.validated_step == record.step:
            log.info(
                "%s has had %d steps already. Raise --steps or --minutes to train on.", folder, record.step
            )
        else:
            model, state = saved_start(place, record, world.size) if resumes else fresh_start(spec, origin)
            # Local workers start only now, so that a refusal or a finished run does not wait for them.
            with _all_workers(world, launched, runtime) as group:
                run = {"spec": dump_spec(spec), "folder": str(place), "record": record.model_dump_json()}
                group.broadcast(run | {"state": pack_tensors(state)})
                learner = restore_learner(dataset, state, record, group, runtime)
                learner.network.choices.update(model.engines)
                data = dataset.load(progress, workers=world.local_size, repair=record.repairs)
                output.check()
                checkpointer = Checkpointer(
                    place, dataclasses.replace(model, spec=spec), record, learner, data
                )
                Trainer(place, record, learner, data.sampler, checkpointer).train(progress)
        output.commit()
    return record


def check_machine(spec: Spec, world: World, runtime: Runtime) -> None:
    """Refuse a run whose steps, those of all this machine's workers, do not fit into its memory."""
    if find_device(runtime.device).type == "cpu" and step_limit(spec.train) != 0:
        check_memory(spec, world.local_size)


def restore_learner(
    dataset: Dataset, checkpoint: State, record: Record, group: ProcessGroup, runtime: Runtime
) -> Learner:
    """All workers call this. Each gets its own part of the checkpoint."""
    check_same_data(group, dataset.volumes)
    spec = dataset.spec
    network = build_network(spec.graph, group.world.share(runtime), seed=spec.train.seed)
    learner = Learner(network, dataset.objectives, spec.train, group)
    learner.restore(split_state(checkpoint, record.workers, group.size)[group.rank])
    return learner


def _all_workers(
    world: World, launched: ProcessGroup, runtime: Runtime
) -> contextlib.AbstractContextManager[ProcessGroup]:
    if world.size > 1:
        log.info(
            "Training on %d workers. Threads for each here: %d.", world.size, world.share(runtime).threads
        )
    return contextlib.nullcontext(launched) if launched.size == world.size else local_group(world, runtime)
