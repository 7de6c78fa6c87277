"""Move blocks to and from the net's device, from the threads that read and write them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


class Transfer:
    """On a GPU, copies go through pinned memory on streams of their own, so the net never waits for one."""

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
