"""The memory that a plan takes, beyond the fixed cost of the libraries and the weights."""

import math
from collections.abc import Sequence

import torch

from volnet.errors import InputError
from volnet.geometry import Box, format_shape
from volnet.inference.footprint import footprint
from volnet.inference.layout import Layout, hull
from volnet.inference.plan import MOST_VALUES, Plan, largest_tensor
from volnet.inference.predictor import device_of
from volnet.jobs.cluster import ALONE, Cluster
from volnet.machine import usable_memory
from volnet.network.module import Network
from volnet.spec.costs import FLOAT

# One in use and one being read, as stored, scaled and mirrored.
_INPUT_COPIES = 4
# One being summed and one being written, as it came, converted and in the format's own buffer.
_OUTPUT_COPIES = 4


def default_memory(network: Network, cluster: Cluster = ALONE, device_name: str = "auto") -> int:
    """Half of a worker's share of the net's device. On a CPU, blocks over 4 GB gain little.

    That is also the limit for a scheduler's workers, whose GPUs cannot be seen from here.
    """
    device = device_of(network)
    if device.type != "cuda":
        return min(usable_memory() // 2, 4 << 30)
    gpus = 1 if ":" in device_name else torch.cuda.device_count()
    share = torch.cuda.get_device_properties(device).total_memory // math.ceil((cluster.workers or 1) / gpus)
    return min(share, 8 << 30 if cluster.scheduler else share, usable_memory()) // 2


def check_tensors(network: Network, plan: Plan) -> None:
    """Refuse a block that a GPU cannot index."""
    if device_of(network).type != "cpu" and largest_tensor(network.graph, plan.patch) >= MOST_VALUES:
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
