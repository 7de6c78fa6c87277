"""Dropping objects in `segment` or `predict` is dropping them with `convert` afterwards."""

import numpy as np
import pytest
from cell_samples import cells

import volnet


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(rule):
    volnet.convert("all.h5", "expected.h5", **rule)
    expected = volnet.read_volume("expected.h5")
    assert 0 < np.count_nonzero(expected) < np.count_nonzero(volnet.read_volume("all.h5"))
    return expected


@pytest.mark.parametrize("rule", [{"drop_smaller": 150, "drop_side": True}, {"ids": [2, 5, 9999]}])
def test_segment(rule):
    affinities = volnet.affinities_from_labels(cells((14, 50, 60)))
    volnet.write_volume("in.h5", affinities)
    volnet.segment("in.h5", "all.h5", save_fragments="fragments.h5")
    expected = converted(rule)
    volnet.segment("in.h5", "out.h5", block=(8, 32, 40), save_fragments="again.h5", **rule)
    np.testing.assert_array_equal(volnet.read_volume("out.h5"), expected)
    np.testing.assert_array_equal(volnet.segment(affinities, **rule), expected)
    np.testing.assert_array_equal(volnet.read_volume("again.h5"), volnet.read_volume("fragments.h5"))
    with pytest.raises(volnet.InputError, match=f"another {next(iter(rule))}"):
        volnet.segment("in.h5", "all.h5", **rule)


@pytest.mark.parametrize("block", [None, (6, 12, 16)])
def test_predict_counts_the_voxels_of_the_image(block):
    from inference_samples import save_membrane_finder, tissue

    save_membrane_finder("model", voxel_size=(20, 10, 10))
    volnet.write_volume("in.h5", tissue((11, 40, 50)), voxel_size=(20, 6, 6))
    volnet.predict("model", "in.h5", "all.h5", engine="direct")
    volnet.predict("model", "in.h5", "out.h5", engine="direct", block=block, drop_smaller=900)
    np.testing.assert_array_equal(volnet.read_volume("out.h5"), converted({"drop_smaller": 900}))
