import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from volnet.training.distributed.bitmap import decode, encode, fit_threshold


def encode_by_hand(values, t):
    words, sent = [0] * -(-len(values) // 16), []
    for index, value in enumerate(values):
        reached, negative = abs(value) >= t, value <= -t / 2
        words[index // 16] |= reached << index % 16 | negative << 16 + index % 16
        sent.append((-t if reached else -t / 2) if negative else t * reached)
    return struct.pack(f"=iifi{len(words)}I", len(values), len(words), t, 1, *words), sent


def test_each_range_has_its_bits():
    residual = torch.tensor([5, 2, 1.5, 0, -0.5, -1, -1.5, -2, -7])
    message = encode(residual, torch.tensor(2.0))
    assert message.dtype == torch.int32
    assert message.tolist() == [9, 1, 0x40000000, 1, 0b111100000 << 16 | 0b110000011]
    assert decode(message, 9).tolist() == [2, 2, 0, 0, 0, -1, -1, -2, -2]
    assert residual.tolist() == [3, 0, 1.5, 0, -0.5, 0, -0.5, 0, -5]


@given(st.lists(st.integers(-12, 12), min_size=1, max_size=70), st.integers(1, 8))
def test_messages_equal_those_made_value_by_value(values, threshold):
    residual, (content, sent) = torch.tensor(values, dtype=torch.float32), encode_by_hand(values, threshold)
    message = encode(residual, torch.tensor(float(threshold)))
    assert message.numpy().tobytes() == content
    assert decode(message, len(values)).tolist() == sent
    assert np.add(sent, residual.tolist()).tolist() == values


@pytest.mark.parametrize("scale", [1e-25, 1e-3, 1e15])
def test_the_threshold_follows_the_gradients_so_that_little_is_late(scale):
    random = torch.Generator().manual_seed(0)
    residual, went_in, sent = torch.zeros(1003), *torch.zeros(2, 1003, dtype=torch.float64)
    drift = torch.randn(1003, generator=random) ** 3  # a few values are far larger than the rest
    for step in range(300):
        gradient = (drift + torch.randn(1003, generator=random)) * scale * 0.98**step
        went_in += gradient
        residual += gradient
        sent += decode(encode(residual, fit_threshold(residual)), 1003)
    torch.testing.assert_close(sent + residual, went_in, rtol=1e-5, atol=1e-4 * scale)
    assert residual.double().norm() < 10 * gradient.double().norm()


def test_a_lone_value_is_sent_at_once_and_zeros_send_nothing():
    for peak in (3.0, -3.0, 0.0):
        residual = torch.zeros(500)
        residual[77] = peak
        sent = decode(encode(residual, fit_threshold(residual)), 500)
        assert sent[77] == sent.sum() == peak
        assert not residual.any()
