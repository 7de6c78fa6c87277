"""The time that a plan takes, and its memory beyond the fixed cost of the libraries and the weights."""

import functools
import math
import time
from collections.abc import Sequence

import numpy as np
import torch

from volnet.errors import InputError
from volnet.geometry import Box, format_shape
from volnet.inference.footprint import footprint
from volnet.inference.layout import Layout, hull
from volnet.inference.plan import MOST_VALUES, Plan, best_plan, block_work, largest_tensor
from volnet.inference.predictor import Predictor
from volnet.inference.sources import Mask
from volnet.jobs.cluster import ALONE, Cluster
from volnet.machine import usable_memory
from volnet.network.module import Network
from volnet.spec.costs import FLOAT

# One in use and one being read, as stored, scaled and mirrored.
_INPUT_COPIES = 4
# One being summed and one being written, as it came, converted and in the format's own buffer.
_OUTPUT_COPIES = 4
_TRIAL_MEMORY = 512 << 20
_SAMPLED_BLOCKS = 64


def default_memory(network: Network, cluster: Cluster = ALONE, device_name: str = "auto") -> int:
    """Half of a worker's share of the net's device. On a CPU, blocks over 4 GB gain little.

    That is also the limit for a scheduler's workers, whose GPUs cannot be seen from here.
    """
    device = network.device
    if device.type != "cuda":
        return min(usable_memory() // 2, 4 << 30)
    gpus = 1 if ":" in device_name else torch.cuda.device_count()
    share = torch.cuda.get_device_properties(device).total_memory // math.ceil((cluster.workers or 1) / gpus)
    return min(share, 8 << 30 if cluster.scheduler else share, usable_memory()) // 2


def check_tensors(network: Network, plan: Plan) -> None:
    """Refuse a block that a GPU cannot index."""
    if network.device.type != "cpu" and largest_tensor(network.graph, plan.patch) >= MOST_VALUES:
        raise InputError(
            f"A block of {format_shape(plan.tiling.block)} has a layer of 2^31 values or more, which is too "
            "many for a GPU. Give a smaller --block or none, or --device cpu."
        )


def plan_memory(network: Network, layout: Layout, outputs: Sequence[str], plan: Plan) -> int:
    """The most bytes in use at once."""
    graph = layout.graph
    block = Box.of(plan.tiling.block, plan.tiling.box.start)
    passes = [placed for _, placed in layout.passes(block, plan.patch)]
    read = sum(graph.nodes[node].channels * hull(each[node] for each in passes).size for node in graph.inputs)
    written = sum(graph.nodes[node].channels * graph.patches.on_grid(block, node).size for node in outputs)
    shapes = graph.shapes(graph.patches.input_sizes(plan.patch))
    returned = sum(math.prod(shapes[node]) for node in graph.outputs) * min(len(layout.turns), 2)
    return FLOAT * (_INPUT_COPIES * read + returned + _OUTPUT_COPIES * written) + footprint(network, shapes)


def estimate_seconds(predictor: Predictor, mask: Mask | None) -> float:
    """The net's time for all blocks, from a small patch. Reading and writing overlap it."""
    network, layout, plan = predictor.network, predictor.layout, predictor.plan
    needs = functools.partial(plan_memory, network, layout, predictor.outputs)
    trial = plan if needs(plan) <= _TRIAL_MEMORY else best_plan(layout, _TRIAL_MEMORY, needs, or_least=True)
    graph, device = layout.graph, network.device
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
    count = len(plan.tiling)
    picks = np.random.default_rng(0).choice(count, min(count, _SAMPLED_BLOCKS), replace=False).tolist()
    unmasked = float(np.mean([predictor.wants(plan.tiling[index], mask) for index in picks]))
    return seconds * len(layout.turns) * count * unmasked
