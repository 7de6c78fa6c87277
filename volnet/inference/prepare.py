"""Settle a job's blocks, scalings and engines: as the ledger has them, or afresh."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from volnet.blocks.ledger import Ledger
from volnet.errors import InputError
from volnet.geometry import Box, format_shape
from volnet.inference.layout import Layout, hull
from volnet.inference.memory import default_memory, plan_memory
from volnet.inference.normalize import Scaling, measure_scaling
from volnet.inference.plan import Plan, best_plan, given_plan
from volnet.inference.predictor import Predictor
from volnet.inference.settings import Settings
from volnet.inference.sources import Sources
from volnet.inference.unpadded import unpadded
from volnet.machine import format_bytes, usable_memory
from volnet.network.model import Model
from volnet.network.runtime import Runtime
from volnet.progress import Progress
from volnet.spec.normalization import Normalization

log = logging.getLogger(__name__)


def prepare(
    model: Model,
    sources: Sources,
    outputs: Sequence[str],
    settings: Settings,
    runtime: Runtime,
    ledger: Ledger,
    progress: Progress,
) -> Predictor:
    """A predictor that computes each block exactly as any earlier run of this job would have."""
    graph = unpadded(model.spec.graph)
    network = replace(model, spec=replace(model.spec, graph=graph)).network(runtime)
    sources = replace(sources, layout=replace(sources.layout, graph=graph))
    needs = functools.partial(plan_memory, network, sources.layout, outputs)
    memory = min(settings.memory or default_memory(network), usable_memory())

    def decide() -> dict[str, Any]:
        layout = _within_mask(sources)
        plan = (
            _checked(given_plan(layout, settings.block), needs, settings)
            if settings.block
            else best_plan(layout, memory, needs)
        )
        scalings = {
            node: _scaling(model, sources, node, plan, settings, progress) for node in sources.volumes
        }
        stored = {node: scaling.to_json() for node, scaling in scalings.items()}
        return {"blocks": plan.to_json(), "scalings": stored, "engine": runtime.engine}

    stored = ledger.plan(decide)
    plan = Plan.from_json(stored["blocks"])
    if stored["engine"] == runtime.engine:
        network.choices.update(ledger.notes)
    if ledger.done and needs(plan) > memory and not settings.block:
        log.warning(
            f"The unfinished output keeps its blocks, which need {format_bytes(needs(plan))}. "
            f"To start again with smaller ones, delete {ledger.folders[0].parent}."
        )
    _announce(sources.layout, plan, needs(plan))
    layout = replace(sources.layout, region=sources.layout.region.intersect(plan.tiling.box))
    scalings = {node: Scaling.from_json(each) for node, each in stored["scalings"].items()}
    return Predictor(network, layout, sources.volumes, scalings, outputs, plan)


def _within_mask(sources: Sources) -> Layout:
    """The layout, with its region drawn in to the mask, so that no block is planned around emptiness."""
    layout = sources.layout
    if sources.mask is None:
        return layout
    if (bounds := sources.mask.bounds()) is None:
        log.warning(f"The mask {sources.mask.volume.name} is 0 throughout the region, so the output is too.")
    return replace(layout, region=bounds or Box.of((1, 1, 1), layout.region.start))


def _checked(plan: Plan, needs: Callable[[Plan], int], settings: Settings) -> Plan:
    limit = min(settings.memory or usable_memory(), usable_memory())
    if (needed := needs(plan)) > limit:
        raise InputError(
            f"A block of {format_shape(plan.tiling.block)} needs {format_bytes(needed)} of memory, and "
            f"there is {format_bytes(limit)}. Give a smaller --block, or leave it out to have one planned."
        )
    return plan


def _scaling(
    model: Model, sources: Sources, node: str, plan: Plan, settings: Settings, progress: Progress
) -> Scaling:
    layout, tiling = sources.layout, plan.tiling
    corners = [Box.of(tiling.block, tiling[index].start) for index in (0, len(tiling) - 1)]
    needed = hull(placed[node] for block in corners for _, placed in layout.passes(block, plan.patch))
    return measure_scaling(
        sources.volumes[node],
        model.normalization[node] if settings.normalize == "model" else Normalization(method="none"),
        mask=sources.mask.of_input(node) if sources.mask else None,
        needed=needed.relative_to(layout.volumes[node]),
        progress=progress,
    )


def _announce(layout: Layout, plan: Plan, needed: int) -> None:
    count, turns = len(plan.tiling), len(layout.turns)
    block = format_shape(map(min, plan.tiling.block, layout.region.shape))
    averaged = f", each averaged over {turns} flips and transposes" if turns > 1 else ""
    log.info(f"{count} block{'s' * (count > 1)} of {block}, in about {format_bytes(needed)}{averaged}.")
    sizes = layout.graph.patches.input_sizes(plan.patch)
    log.debug(
        "Each pass reads %s.", ", ".join(f'{format_shape(size)} of "{node}"' for node, size in sizes.items())
    )
