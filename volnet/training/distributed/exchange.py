"""How workers that see different patches learn one net: all-reduce, averaging, or compression."""

import zlib
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from volnet.spec import training as spec
from volnet.training.distributed import bitmap
from volnet.training.distributed.group import ProcessGroup

RESIDUAL = "residual"


class Exchange:
    """That of one worker, which has nothing to exchange."""

    private: tuple[str, ...] = ()
    """The parts of a learner's state that differ from worker to worker."""
    pools_losses = False
    """Whether the workers' patches are one batch to the losses."""

    def __init__(self, group: ProcessGroup, every: int = 1) -> None:
        """The workers synchronize after `every` so many steps, and also to validate."""
        self.group, self.every = group, every
        self.residuals: dict[str, Tensor] = {}

    def combine(self, gradients: Sequence[Tensor]) -> None:
        """Turn this worker's gradients into those that it steps by."""

    def update(self, weights: Mapping[str, Tensor], step: Callable[[], object]) -> None:
        """Move the weights. `step` does so as this worker's optimiser would."""
        step()

    def synchronize(self, weights: Mapping[str, Tensor]) -> None:
        """Make the workers' weights the same."""


class AllReduce(Exchange):
    """The mean gradient, which is that of one worker with everyone's patches."""

    pools_losses = True

    def combine(self, gradients: Sequence[Tensor]) -> None:
        _take_mean(self.group, gradients)


class Average(Exchange):
    """Each worker steps alone, with an optimiser of its own, and now and then all take the mean weights."""

    private = ("optimizer",)

    def synchronize(self, weights: Mapping[str, Tensor]) -> None:
        _take_mean(self.group, list(weights.values()))


class Compress(Exchange):
    """The mean of the workers' steps, in two bits a value. What one could not send waits in its residual.

    Steps, and not gradients: Muon and AdamW magnify a gradient's weak directions, where rounding would drown
    them. Each tensor has a message and a threshold of its own, since steps differ between layers.
    """

    private = ("optimizer", RESIDUAL)

    @torch.no_grad()
    def update(self, weights: Mapping[str, Tensor], step: Callable[[], object]) -> None:
        before = {key: weight.clone() for key, weight in weights.items()}
        step()
        messages = []
        for key, weight in weights.items():
            if key not in self.residuals:
                self.residuals[key] = weight.new_zeros(weight.shape)
            residual = self.residuals[key].add_(weight - before[key]).view(-1)
            messages.append(bitmap.encode(residual, bitmap.fit_threshold(residual)))
        lengths = [len(message) for message in messages]
        by_worker = [words.split(lengths) for words in self._gather(torch.cat(messages))]
        for (key, weight), *received in zip(weights.items(), *by_worker, strict=True):
            total = bitmap.decode(received[0], weight.numel())
            for message in received[1:]:  # in the order of ranks, so that all workers round alike
                total += bitmap.decode(message, weight.numel())
            weight.copy_(before[key] + total.view(weight.shape) / self.group.size)

    def _gather(self, words: Tensor) -> list[Tensor]:
        """Everyone's words. Most bits are 0, so they travel in a Huffman code."""
        coder = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
        gathered = self.group.all_gather(coder.compress(words.cpu().numpy().tobytes()) + coder.flush())
        plain = (bytearray(zlib.decompressobj().decompress(content)) for content in gathered)
        return [torch.frombuffer(content, dtype=words.dtype).to(words.device) for content in plain]


def choose_exchange(settings: spec.Exchange, group: ProcessGroup) -> Exchange:
    if group.size == 1:
        return Exchange(group)
    if settings.type == "average":
        return Average(group, settings.every)
    return Compress(group) if settings.type == "compress" else AllReduce(group)


@torch.no_grad()
def _take_mean(group: ProcessGroup, tensors: Sequence[Tensor]) -> None:
    """In one message, and in the order of indices, since each worker's engine chooses its own strides."""
    flat = group.all_reduce(torch.cat([tensor.reshape(-1) for tensor in tensors])).div_(group.size)
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))
