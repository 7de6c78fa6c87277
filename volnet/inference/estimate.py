"""How long a plan will take here, from timing a small patch."""

import functools
import time

import numpy as np
import torch

from volnet.inference.memory import plan_memory
from volnet.inference.plan import best_plan, block_work
from volnet.inference.predictor import Predictor, device_of
from volnet.inference.sources import Sources

_TRIAL_MEMORY = 512 << 20
_SAMPLED_BLOCKS = 64


def estimate_seconds(predictor: Predictor, sources: Sources) -> float:
    """The net's time for all blocks. Reading and writing overlap it, and are left out."""
    network, layout, plan = predictor.network, predictor.layout, predictor.plan
    needs = functools.partial(plan_memory, network, layout, predictor.outputs)
    trial = plan if needs(plan) <= _TRIAL_MEMORY else best_plan(layout, _TRIAL_MEMORY, needs, or_least=True)
    graph, device = layout.graph, device_of(network)
    inputs = {
        node: torch.ones((1, graph.nodes[node].channels, *size), device=device).contiguous(
            memory_format=torch.channels_last_3d
        )
        for node, size in graph.patches.input_sizes(trial.patch).items()
    }
    with torch.no_grad():
        for _ in range(2):  # the first pass compiles and tunes
            started = time.perf_counter()
            network(inputs)
            if device.type == "cuda":
                torch.cuda.synchronize(device)
    seconds = (time.perf_counter() - started) * block_work(graph, plan.patch) / block_work(graph, trial.patch)
    return seconds * len(layout.turns) * len(plan.tiling) * _share_unmasked(predictor, sources)


def _share_unmasked(predictor: Predictor, sources: Sources) -> float:
    tiling = predictor.plan.tiling
    picks = np.random.default_rng(0).choice(len(tiling), min(len(tiling), _SAMPLED_BLOCKS), replace=False)
    return float(np.mean([predictor.wants(tiling[index], sources.mask) for index in picks.tolist()]))
