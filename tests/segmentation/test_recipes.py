"""What version 1 finished is current only where today's rules give the same labels."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from affinity_samples import NEAREST, blurred, cells

from volnet import affinities_from_labels
from volnet.affinities.layouts import Layout
from volnet.segmentation import recipes
from volnet.segmentation.methods import METHODS
from volnet.segmentation.source import Source
from volnet.volumes import ArrayVolume


def is_current(levels, method, **given):
    source = Source(ArrayVolume(levels), Layout(tuple(map(tuple, NEAREST))), METHODS[method](**given))
    return recipes.Recipes(source, given, None, None, np.dtype("u4")).labels(0.5).version_1_is_current()


@pytest.mark.parametrize("sample_bytes", [2**26, 2**16])
@pytest.mark.parametrize("method", METHODS)
def test_a_blank_part_makes_it_stale(monkeypatch, method, sample_bytes):
    monkeypatch.setattr(recipes, "_SAMPLE_BYTES", sample_bytes)
    levels = np.maximum(blurred(affinities_from_labels(cells((20, 40, 40)))), 1)
    given = {"favour_small": 10} if method == "agglomerate" else {}
    assert is_current(levels, method, **given)
    levels[:, :, :16] = 0
    assert not is_current(levels, method, **given)


def test_small_objects_make_it_stale():
    faint = blurred(0.15 + 0.85 * affinities_from_labels(cells((24, 60, 60), 30)), noise=0.1)
    assert is_current(faint, "agglomerate", favour_small=4000)
    assert not is_current(faint, "agglomerate")


def test_its_stored_fragments_are_kept_and_its_segments_refused(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "compatibility/version_1", tmp_path / "1"))
    command = "segment", "affinities.h5", "--threshold", 0.97, "--save-fragments", "fragments.npy"
    assert "fragments.npy is already finished" in cli(*command, "new.npy").stderr
    assert (np.load("new.npy") != np.load("segments.npy")).any()
    assert "by volnet 1" in cli(*command, "segments.npy", code=2).stderr
