"""Run a net block by block, each read with its context."""

import copy
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from volnet.affinities.symmetry import Symmetry
from volnet.geometry import Box
from volnet.inference.images.scaling import Scaling, read_normalized
from volnet.inference.layout import Layout, regrid
from volnet.inference.memory import default_memory, plan_memory
from volnet.inference.plan import Plan, best_plan, block_work
from volnet.inference.stated_patch import PatchLayout
from volnet.inference.unpadded import unpadded
from volnet.jobs.executors.local import run_stage
from volnet.jobs.stages import block_stage
from volnet.network.module import Network
from volnet.volumes import Volume

Context = dict[str, tuple[Box, Tensor]]
"""For each input, a box and its normalised `(c, z, y, x)` values."""
Computed = Mapping[str, Callable[[], np.ndarray]]
"""For each output, a function that gives a block's share of it, as float32 `(c, z, y, x)`."""

_TRIAL_MEMORY = 512 << 20
_SAMPLED_BLOCKS = 64


class Transfer:
    """Moves blocks to and from the net's device, from the threads that read and write them.

    On a GPU, copies go through pinned memory on streams of their own, so the net never waits for one.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._streams = [torch.cuda.Stream(device) for _ in range(2)] if device.type == "cuda" else None

    def upload(self, array: np.ndarray) -> Tensor:
        """Blocks the calling thread until the values are on the device."""
        host = torch.from_numpy(array)
        if self._streams is None:
            return host.to(self.device)
        with torch.cuda.stream(self._streams[0]):
            tensor = host.pin_memory().to(self.device, non_blocking=True)
        self._streams[0].synchronize()
        # Its memory is not to be reused while the net reads it.
        tensor.record_stream(torch.cuda.default_stream(self.device))
        return tensor

    def download(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """Call this where the tensor is computed. It returns at once, with a function that awaits it."""
        if self._streams is None:
            return lambda: tensor.cpu().numpy()
        stream, computed = self._streams[1], torch.cuda.current_stream(self.device).record_event()

        def fetch() -> np.ndarray:
            host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            with torch.cuda.stream(stream):
                stream.wait_event(computed)
                host.copy_(tensor, non_blocking=True)
            stream.synchronize()
            return host.numpy()

        return fetch


@dataclass
class Predictor:
    """Computes the blocks of a plan. One that is cut short gets a whole patch too.

    So the engine meets one shape, which it tunes and lays out memory for once.
    """

    network: Network
    layout: Layout
    volumes: Mapping[str, Volume]
    scalings: Mapping[str, Scaling]
    outputs: Sequence[str]
    plan: Plan
    is_empty: bool = False
    """Whether the image shows nothing, so that no block is wanted."""
    passed: Callable[[float], None] = lambda share: None
    """Told the share of a block that is done, between its passes."""

    def __post_init__(self) -> None:
        self.transfer = Transfer(self.network.device)

    def shares(self, box: Box) -> dict[str, Box]:
        return {node: self.layout.share(box, node) for node in self.outputs}

    def wants(self, box: Box, mask: Volume | None) -> bool:
        """Whether a block has a voxel to write. Those outside the mask stay 0."""
        return not self.is_empty and any(
            share.size and (not mask or self.layout.read_mask(mask, node, share).any())
            for node, share in self.shares(box).items()
        )

    def read(self, box: Box) -> Context:
        """All that the passes over a block will need."""
        layout, plan, context = self.layout, self.plan, {}
        for node, needed in layout.context(Box.of(plan.tiling.block, box.start), plan.patch).items():
            within = needed.relative_to(layout.volumes[node])
            values = read_normalized(self.volumes[node], self.scalings[node], within)
            context[node] = needed, self.transfer.upload(values)
        return context

    @torch.no_grad()
    def compute(self, box: Box, context: Context) -> Computed:
        layout, plan, shares = self.layout, self.plan, self.shares(box)
        totals: dict[str, Tensor] = {}
        # They are changed in place, and a net's output may be a view of its input or of another output.
        may_share = len(layout.turns) > 1 or len(self.outputs) > 1
        passes = layout.passes(Box.of(plan.tiling.block, box.start), plan.patch)
        for done, (turn, placed) in enumerate(passes):
            self.passed(done / len(layout.turns))
            for node, predicted in self._run(turn.symmetry, context, placed).items():
                kept = shares[node].relative_to(placed[node])
                if not done:  # the first turn moves nothing, and the others are added to it
                    total = predicted[:, *kept.slices].float().contiguous()
                    totals[node] = total.clone() if may_share else total
                elif node in turn.channels:
                    for channel, (source, shift) in enumerate(turn.channels[node]):
                        totals[node][channel] += predicted[source, *kept.shift(shift).slices]
                else:
                    totals[node] += predicted[:, *kept.slices]
            del predicted
        if len(layout.turns) > 1:
            for total in totals.values():
                total /= len(layout.turns)
        return {node: self.transfer.download(total) for node, total in totals.items()}

    @torch.no_grad()
    def estimate_seconds(self, mask: Volume | None) -> float:
        """The net's time for all blocks, from a small patch. Reading and writing overlap it."""
        layout, graph, device = self.layout, self.layout.graph, self.transfer.device
        needs = functools.partial(plan_memory, self.network, layout, self.outputs)
        trial = plan = self.plan
        if needs(plan) > _TRIAL_MEMORY and not graph.patch:
            trial = best_plan(layout, _TRIAL_MEMORY, needs, or_least=True)
        inputs = {
            node: _batch(torch.ones(graph.nodes[node].channels, *size, device=device))
            for node, size in graph.patches.input_sizes(trial.patch).items()
        }
        for _ in range(2):  # the first pass compiles and tunes
            started = time.perf_counter()
            self.network(inputs)
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        seconds = time.perf_counter() - started
        seconds *= block_work(graph, plan.patch) / block_work(graph, trial.patch)
        count = len(plan.tiling)
        picks = np.random.default_rng(0).choice(count, min(count, _SAMPLED_BLOCKS), replace=False).tolist()
        unmasked = float(np.mean([self.wants(plan.tiling[index], mask) for index in picks]))
        return seconds * len(layout.turns) * count * unmasked

    def _run(self, symmetry: Symmetry, context: Context, placed: Mapping[str, Box]) -> dict[str, Tensor]:
        inputs = {
            node: _batch(_turned(values[:, *placed[node].relative_to(box).slices], symmetry))
            for node, (box, values) in context.items()
        }
        predicted = self.network(inputs)
        named = predicted if isinstance(predicted, dict) else {self.layout.graph.outputs[0]: predicted}
        return {node: _turned(named[node][0], symmetry.inverse) for node in self.outputs}


def _turned(values: Tensor, symmetry: Symmetry) -> Tensor:
    moved = values.permute(0, *(1 + axis for axis in symmetry.order))
    flips = [1 + axis for axis in range(3) if symmetry.flips[axis]]
    return moved.flip(flips) if flips else moved


def _batch(values: Tensor) -> Tensor:
    return values[None].contiguous(memory_format=torch.channels_last_3d)


def predict(
    network: Network,
    volumes: Mapping[str, Volume],
    scalings: Mapping[str, Scaling],
    *,
    region: Box | None = None,
    memory: int | None = None,
) -> dict[str, np.ndarray]:
    """Each output as float32 `(c, z, y, x)`, over the voxels that `region` of the first input touches.

    All volumes start at one point. Context comes from outside the region, and is mirrored beyond a volume.
    Affinities that leave the volume are not zeroed.
    """
    network = copy.copy(network)  # with the same weights, engines and memory
    network.graph = graph = unpadded(network.graph)
    boxes = {node: Box.of(volumes[node].info.shape) for node in graph.inputs}
    first = graph.inputs[0]
    layout = Layout(graph, boxes, regrid(graph, region or boxes[first], first, graph.outputs[0]))
    layout = PatchLayout.of(layout)
    needs = functools.partial(plan_memory, network, layout, graph.outputs)
    memory = memory or default_memory(network)
    plan = layout.plan() if isinstance(layout, PatchLayout) else best_plan(layout, memory, needs)
    predictor = Predictor(network, layout, volumes, scalings, graph.outputs, plan)
    whole = {node: layout.share(layout.region, node) for node in graph.outputs}
    results = {
        node: np.empty((graph.nodes[node].channels, *box.shape), np.float32) for node, box in whole.items()
    }

    def write(box: Box, computed: Computed) -> None:
        for node, fetch in computed.items():
            results[node][:, *layout.share(box, node).relative_to(whole[node]).slices] = fetch()

    stage = block_stage(
        "predict", "Predicting", plan.tiling, read=predictor.read, compute=predictor.compute, write=write
    )
    training = network.training
    try:
        network.eval()
        run_stage(stage)
    finally:
        network.train(training)
    return results
