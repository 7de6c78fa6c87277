"""Training on images that are not clean."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import volnet
from volnet.network.model import read_model
from volnet.targets.codes import UNKNOWN

Z, Y, X = np.ogrid[:24, :40, :56]
TWO_INPUTS = {
    "nodes": {"image": {}, "prior": {}, "output": {"channels": 3, "activation": "sigmoid"}},
    "edges": {
        name[0]: {"type": "conv", "from": name, "to": "output", "size": 3} for name in ("image", "prior")
    },
}


def stack_of(sampler):
    return sampler[0].data[0].stack


def test_the_net_sees_the_clean_image_and_no_label_on_a_blank_voxel(write_spec, make_sampler, tissue):
    clean = stack_of(make_sampler(write_spec()))
    blank = np.broadcast_to((X < 6) | (Z == 11), tissue[0].shape)
    hot = (Y % 20 == 9) & (X % 20 == 10)
    spoilt = stack_of(
        make_sampler(write_spec(raw=np.where(blank, 0, np.where(hot, 1e5, tissue[0] * (1 - Z / 40)))))
    )
    found, expected = (each.read_image("input", clean.box)[0][~blank] for each in (spoilt, clean))
    assert np.abs(found - expected).mean() < 0.15  # in deviations, of which the dimming alone is two
    expected = np.where(blank, UNKNOWN, clean.read_codes("output", clean.box))
    np.testing.assert_array_equal(spoilt.read_codes("output", clean.box), expected)


def test_a_model_remembers_its_contrast(write_spec, train, tissue, tmp_path):
    train(write_spec(), steps=0)
    assert json.loads((tmp_path / "run/model.json").read_text())["volnet_model"] == 2
    np.save(tmp_path / "negative.npy", 255 - tissue[0])
    with pytest.raises(volnet.InputError, match="inverted"):
        volnet.infer(tmp_path / "run", tmp_path / "negative.npy", tmp_path / "out.h5", engine="direct")


def test_repairs_can_be_turned_off(write_spec, train, make_sampler, tissue, tmp_path):
    raw = np.where(X < 6, 0, tissue[0])
    spec = write_spec(raw=raw, data={"normalize": {"repair": False}})
    stack = stack_of(make_sampler(spec))
    np.testing.assert_allclose(
        stack.read_image("input", stack.box)[0], (raw - raw.mean()) / raw.std(), atol=1e-5
    )
    train(spec, steps=0)
    volnet.infer(tmp_path / "run", tmp_path / "raw.npy", tmp_path / "out.h5", engine="direct")
    assert volnet.read_volume(tmp_path / "out.h5")[:, 1:, 1:, 1:].all()


def test_a_blank_image_is_refused(write_spec, train, tissue):
    with pytest.raises(volnet.InputError, match=r"blank in every section.*--set data.normalize.repair=false"):
        train(spec := write_spec(raw=np.zeros_like(tissue[0])))
    assert train(spec, overrides=["data.normalize.repair=false"], steps=1)["steps"] == 1


@pytest.mark.parametrize(("prior", "repaired"), [("map", ["image"]), ("image", ["image", "prior"])])
def test_a_probability_map_is_not_repaired(write_spec, train, tissue, tmp_path, prior, repaired):
    membranes = ((150.0 - tissue[0]) / 40).clip(0, 1)
    np.save(tmp_path / "prior.npy", membranes if prior == "map" else tissue[0])
    train(write_spec(network=TWO_INPUTS, source={"raw": {"image": "raw.npy", "prior": "prior.npy"}}), steps=0)
    assert list(read_model(tmp_path / "run").images) == repaired


def test_a_run_of_version_1_resumes_without_repairs_and_a_new_one_from_it_has_them(train, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "compatibility/version_1", tmp_path / "old")
    train(folder / "spec.yaml", folder / "half_trained")
    assert not read_model(folder / "half_trained").images
    train(folder / "model", raw=str(folder / "raw.npy"), labels=str(folder / "labels.npy"), steps=1)
    assert list(read_model(tmp_path / "run").images) == ["input"]
