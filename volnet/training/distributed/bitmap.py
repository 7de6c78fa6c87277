"""Threshold compression with a residual: two bits for each value (after Strom, 2015).

A message is `int32` words: a header of four, then one word for every sixteen values.

    header   the count of values | the count of words that follow | the threshold t, a float | the version

    bit i    bit i + 16    value i is sent as    when it lies in
      1          0                t              [t, inf)
      0          0                0              (-t/2, t)
      0          1               -t/2            (-t, -t/2]
      1          1               -t              (-inf, -t]
"""

import torch
from torch import Tensor
from torch.nn import functional

VERSION = 1
_HEADER, _PER_WORD = 4, 16


def fit_threshold(values: Tensor) -> Tensor:
    """The mean size of the values, each weighted by its size.

    That is 1.25 standard deviations of Gaussian values, which is about where most of their energy is sent.
    Where a few values dwarf the rest it rises to meet them, so that they do not take many steps to drain.
    """
    sizes = values.abs()
    weights = sizes / sizes.sum().clamp_min(torch.finfo(values.dtype).tiny)
    return torch.dot(sizes, weights)


def encode(residual: Tensor, threshold: Tensor) -> Tensor:
    """The message for a flat float32 residual. What it says is taken off the residual."""
    reached, negative = residual.abs() >= threshold, residual <= threshold / -2
    residual -= _values(reached, negative, threshold)
    low, high = _pack(reached), _pack(negative)
    header = low.new_tensor([len(residual), len(low), 0, VERSION])
    header[2] = threshold.view(torch.int32)
    return torch.cat([header, low | high << _PER_WORD])


def decode(message: Tensor, count: int) -> Tensor:
    """The `count` values of a message. Reading the count from the header would make a GPU wait."""
    words, places = message[_HEADER:, None], _places(message.device)
    reached, negative = ((half & places).view(-1)[:count].bool() for half in (words, words >> _PER_WORD))
    return _values(reached, negative, message[2].view(torch.float32))


def _values(reached: Tensor, negative: Tensor, threshold: Tensor) -> Tensor:
    whole = reached.float()
    # Arithmetic, since choosing by random bits is several times slower on a CPU.
    return whole.addcmul_(negative.float(), whole.mul(-1.5).sub_(0.5)).mul_(threshold)


def _pack(bits: Tensor) -> Tensor:
    rows = functional.pad(bits, (0, -len(bits) % _PER_WORD)).view(-1, _PER_WORD)
    return (rows * _places(bits.device)).sum(1, dtype=torch.int32)


def _places(device: torch.device) -> Tensor:
    return 1 << torch.arange(_PER_WORD, dtype=torch.int32, device=device)
