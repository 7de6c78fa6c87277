"""Affinities are checked from a bounded part of them."""

import numpy as np
import pytest

import volnet
from volnet.volumes import ArrayVolume, cutting


def test_a_volume_of_0_and_1_is_judged_by_a_part_and_a_byte_found_later_is_refused(tmp_path, monkeypatch):
    values = np.ones((3, 60, 8, 9), np.uint8)
    monkeypatch.setattr(cutting, "SHOWN_VOXELS", 100)
    monkeypatch.setattr(cutting.piece_shape, "__defaults__", (3 * 8 * 9,))
    parts = list(cutting.read_until_shown(ArrayVolume(values), thorough=True))
    assert len(parts) == len(cutting.samples(ArrayVolume(values).info)) + 2
    values[:, 7, 4, 4] = 200
    volnet.write_volume(tmp_path / "in.npy", values, offsets=-np.eye(3, dtype=int))
    with pytest.raises(volnet.InputError, match="only 0 and 1 in most of it, but 200"):
        volnet.segment(tmp_path / "in.npy", tmp_path / "out.h5", block=(10, 8, 9))
