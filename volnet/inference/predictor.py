"""Read one block with its context, and run the net on it."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from volnet.affinities.symmetry import Symmetry
from volnet.geometry import Box
from volnet.inference.images.scaling import Scaling, read_normalized
from volnet.inference.layout import Layout, hull
from volnet.inference.plan import Plan
from volnet.inference.sources import Mask
from volnet.inference.turns import Turn
from volnet.network.module import Network
from volnet.targets.base import Shifted
from volnet.volumes import Volume

Context = dict[str, tuple[Box, Tensor]]
"""For each input, a box and its normalised `(c, z, y, x)` values."""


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
    passed: Callable[[float], None] = lambda share: None
    """Told the share of a block that is done, between its passes."""

    def __post_init__(self) -> None:
        self.transfer = Transfer(self.network.device)

    def wants(self, box: Box, mask: Mask | None) -> bool:
        """Whether a block has a voxel to write. Those outside the mask stay 0."""
        shares = {node: self.layout.share(box, node) for node in self.outputs}
        return any(
            share.size and (not mask or mask.read(node, share).any()) for node, share in shares.items()
        )

    def read(self, box: Box) -> Context:
        """All that the passes over a block will need."""
        passes = [placed for _, placed in self._passes(box)]
        context = {}
        for node, volume in self.volumes.items():
            needed = hull([placed[node] for placed in passes])
            values = read_normalized(
                volume, self.scalings[node], needed.relative_to(self.layout.volumes[node])
            )
            context[node] = needed, self.transfer.upload(values)
        return context

    @torch.no_grad()
    def compute(self, box: Box, context: Context) -> dict[str, Callable[[], np.ndarray]]:
        """For each output, a function that gives the block's share of it, as float32 `(c, z, y, x)`."""
        layout = self.layout
        shares = {node: layout.share(box, node) for node in self.outputs}
        shapes = {node: (layout.graph.nodes[node].channels, *share.shape) for node, share in shares.items()}
        zeros = functools.partial(torch.zeros, dtype=torch.float32, device=self.transfer.device)
        totals = {node: zeros(shape) for node, shape in shapes.items()}
        for done, (turn, placed) in enumerate(self._passes(box)):
            self.passed(done / len(layout.turns))
            predicted = self._run(turn.symmetry, context, placed)
            for node, total in totals.items():
                _add(total, predicted[node], shares[node].relative_to(placed[node]), turn.channels.get(node))
            del predicted
        if len(layout.turns) > 1:
            for total in totals.values():
                total /= len(layout.turns)
        return {node: self.transfer.download(total) for node, total in totals.items()}

    def _passes(self, box: Box) -> Iterator[tuple[Turn, dict[str, Box]]]:
        return self.layout.passes(Box.of(self.plan.tiling.block, box.start), self.plan.patch)

    def _run(self, symmetry: Symmetry, context: Context, placed: Mapping[str, Box]) -> dict[str, Tensor]:
        inputs = {}
        for node, (box, values) in context.items():
            turned = _turned(values[:, *placed[node].relative_to(box).slices], symmetry)
            inputs[node] = turned[None].contiguous(memory_format=torch.channels_last_3d)
        predicted = self.network(inputs)
        named = predicted if isinstance(predicted, dict) else {self.layout.graph.outputs[0]: predicted}
        return {node: _turned(named[node][0], symmetry.inverse) for node in self.outputs}


def _turned(values: Tensor, symmetry: Symmetry) -> Tensor:
    moved = values.permute(0, *(1 + axis for axis in symmetry.order))
    flips = [1 + axis for axis in range(3) if symmetry.flips[axis]]
    return moved.flip(flips) if flips else moved


def _add(total: Tensor, predicted: Tensor, box: Box, channels: Sequence[Shifted] | None) -> None:
    if channels is None:
        total += predicted[:, *box.slices]
        return
    for channel, (source, shift) in enumerate(channels):
        total[channel] += predicted[source, *box.shift(shift).slices]
