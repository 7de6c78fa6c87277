"""The memory that a plan takes, beyond the fixed cost of the libraries and the weights."""

import math
from collections.abc import Sequence

import torch

from volnet.geometry import Box
from volnet.inference.footprint import footprint
from volnet.inference.layout import Layout, hull
from volnet.inference.plan import Plan
from volnet.inference.predictor import device_of
from volnet.machine import usable_memory
from volnet.network.module import Network
from volnet.spec.costs import FLOAT

# One in use and one being read, as stored, scaled and mirrored.
_INPUT_COPIES = 4
# One being summed and one being written, as it came, converted and in the format's own buffer.
_OUTPUT_COPIES = 4


def default_memory(network: Network) -> int:
    """Half of what the net's device has, up to 4 GB on a CPU, where larger blocks gain little."""
    device = device_of(network)
    if device.type == "cuda":
        return min(torch.cuda.get_device_properties(device).total_memory, usable_memory()) // 2
    return min(usable_memory() // 2, 4 << 30)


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
