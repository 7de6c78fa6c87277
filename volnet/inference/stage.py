"""The stage that predicts: each block is read with its context, computed, and stored."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch

from volnet.errors import VolnetError
from volnet.geometry import Box
from volnet.inference.memory import plan_memory
from volnet.inference.plan import block_work
from volnet.inference.predict import Computed, Context, Predictor
from volnet.inference.results import Result
from volnet.inference.sources import Sources
from volnet.jobs.job import Job
from volnet.jobs.stages import Cost, Stage, block_stage
from volnet.volumes import (
    View,
    Volume,
    VolumeInfo,
)

Wanted = Mapping[Result, np.ndarray]
Write = Callable[[Box, np.ndarray], None]

_WORK_PER_SECOND = 5e10  # on one core, roughly


def _compute_first(predictor: Predictor, box: Box, context: Context, engine: str, job: Job) -> Computed:
    """A process's first block, on the engines of the job's first, so that the job repeats bit for bit.

    A net chooses each layer's engine by timing, during its first pass. The ledger keeps one choice.
    """
    choices = predictor.network.choices
    choices.update(known := job.notes().get(engine, {}))
    computed = predictor.compute(box, context)
    theirs = job.notes({engine: choices}).get(engine, choices)
    # Where the choice was known and still not followed, this machine lacks one of its engines.
    if known or theirs.items() <= choices.items():
        return computed
    del computed  # another process was quicker, and timed the layers differently
    choices.update(theirs)
    return predictor.compute(box, context)


@contextlib.contextmanager
def _noticing_a_full_gpu() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise VolnetError(
            "The GPU ran out of memory. End what else runs on it and repeat the command, or delete any "
            "unfinished output and give a smaller --memory or --block."
        ) from None


def predict_stage(
    sources: Sources,
    predictor: Predictor,
    outputs: Mapping[Result, Sequence[Write]],
    job: Job,
    skip: Callable[[Box], None] | None = None,
) -> Stage:
    """Each block of a result goes to all its `outputs`, or to `skip` if it is all 0 and was not predicted."""
    layout, plan = predictor.layout, predictor.plan
    agreed = not job.outputs  # a temporary job has no other process to agree with
    mask = _without_blank(sources, predictor)
    if sources.options.tta:  # a block then takes minutes
        predictor.passed = job.partway

    @_noticing_a_full_gpu()
    def read(box: Box) -> tuple[Context | None, Wanted]:
        if not predictor.wants(box, sources.mask) or not predictor.wants(box, mask):
            return None, {}
        shares = predictor.shares(box)
        return predictor.read(box), {
            result: layout.read_mask(mask, result.node, result.around(shares[result.node]))
            for result in outputs
            if mask and shares[result.node].size
        }

    @_noticing_a_full_gpu()
    def compute(box: Box, data: tuple[Context | None, Wanted]) -> tuple[Computed, Wanted]:
        nonlocal agreed
        context, wanted = data
        if context is None:
            return {}, wanted
        if agreed:
            return predictor.compute(box, context), wanted
        computed = _compute_first(predictor, box, context, sources.options.runtime.engine, job)
        agreed = True
        return computed, wanted

    def write(box: Box, data: tuple[Computed, Wanted]) -> None:
        computed, wanted = data
        for result, writes in outputs.items():
            share = layout.share(box, result.node)
            if not (share.size and (computed or result.nothing.any())):
                if share.size and skip:
                    skip(share.relative_to(result.box))
                continue
            if computed:
                values = result.finish(share, computed[result.node](), wanted.get(result))
            else:
                values = result.empty(share)
            for store in writes:
                store(share.relative_to(result.box), values)

    @_noticing_a_full_gpu()
    def cost() -> Cost:
        memory = plan_memory(predictor.network, layout, predictor.outputs, plan)
        return Cost(predictor.estimate_seconds(sources.mask), memory)

    seconds = len(plan.tiling) * len(layout.turns) * block_work(layout.graph, plan.patch) / _WORK_PER_SECOND
    return block_stage(
        "predict",
        "Predicting",
        plan.tiling,
        read=read,
        write=write,
        compute=compute,
        cost=cost,
        seconds=seconds,
    )


def _without_blank(sources: Sources, predictor: Predictor) -> Volume | None:
    """The job's mask, less the blank parts of the first input."""
    scaling = predictor.scalings.get(sources.layout.graph.inputs[0])
    if not (scaling and (repairs := scaling.repairs) and repairs.any_blank):
        return sources.mask

    def read(box: Box) -> np.ndarray:
        inside = ~repairs.outside(sources.first, box)
        return inside & sources.mask.read(box) if sources.mask else inside

    return View(sources.first, VolumeInfo(sources.first.info.shape, np.dtype(bool)), read)
