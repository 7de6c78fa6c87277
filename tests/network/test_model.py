"""The model folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from volnet import InputError, load_model
from volnet.network import folder as folders
from volnet.network.model import Model, pack_tensors, read_extra, read_model, write_model
from volnet.network.module import Network
from volnet.spec.load import parse_spec
from volnet.spec.normalization import Normalization


def make_model(width=2, seed=0):
    spec = parse_spec(f"network: {{unet: {{widths: [{width}, 4], padding: same}}}}")
    return Model(
        spec,
        Network(spec.graph, seed).state_dict(),
        {"input": Normalization(method="section", dtype="uint8")},
        (40.0, 4.0, 4.0),
        {"output": {"threshold": 0.25}},
        {"some layer": "fft"},
    )


@pytest.fixture
def stored(tmp_path):
    write_model(tmp_path / "model", make_model(), {"state.bin": b"old", "only-old.bin": b"old"})
    return tmp_path / "model"


def test_a_moved_model_gives_the_same_net(stored, tmp_path):
    model, moved = make_model(), shutil.move(stored, tmp_path / "elsewhere é")
    again = read_model(moved)
    for key in ("normalization", "voxel_size", "outputs", "engines", "edge"):
        assert getattr(again, key) == getattr(model, key)
    assert again.digest() == model.digest() != make_model(seed=1).digest()
    network, x = load_model(moved, engine="direct"), torch.randn(1, 1, 4, 6, 8)
    assert not network.training
    assert torch.equal(network(x), Network(model.spec.graph).eval()(x))


def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(stored, tmp_path, monkeypatch):
    """The folder is copied as it stands before each change to it, so that no clean-up runs."""
    snapshots = []

    def after_a_snapshot(function):
        def run(*args, **options):
            snapshots.append(shutil.copytree(stored, tmp_path / str(len(snapshots))))
            return function(*args, **options)

        return run

    old, new = make_model(), make_model(width=3)
    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "rmdir", "unlink", "write_bytes"):
            patch.setattr(Path, name, after_a_snapshot(getattr(Path, name)))
        write_model(stored, new, {"state.bin": b"new"})

    states = {old.digest(): (b"old", b"old"), new.digest(): (b"new", None)}
    seen = []
    for snapshot in [*snapshots, stored]:
        seen.append(read_model(snapshot).digest())
        assert (read_extra(snapshot, "state.bin"), read_extra(snapshot, "only-old.bin")) == states[seen[-1]]
        write_model(snapshot, old)
        assert read_model(snapshot).digest() == old.digest()
        assert not list(snapshot.glob(".*"))
    assert len(seen) > 8 and list(dict.fromkeys(seen)) == list(states)


def test_a_full_disk_keeps_the_old_model(stored, monkeypatch):
    def full(path):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(folders, "sync", full)
    with pytest.raises(OSError, match="No space"):
        write_model(stored, make_model(seed=1))
    assert read_model(stored).digest() == make_model().digest()
    assert not list(stored.glob(".*"))


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def poison(path):
    weights = make_model().weights
    for key in ("conv_down0_2/weight", "up0_1/norm.running_var"):
        weights[key].view(-1)[0] = torch.nan
    path.write_bytes(pack_tensors(weights))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("weights.safetensors", cut, "weights.safetensors is cut short or damaged"),
        ("weights.safetensors", Path.unlink, "Copy the whole model folder"),
        ("weights.safetensors", poison, "NaN or infinite values in conv_down0_2, up0_1"),
        ("model.json", cut, "model.json is damaged"),
        ("model.json", Path.unlink, "is not a model"),
        ("model.json", lambda path: edit(path, "40.0", "-1"), "voxel_size"),
        ("model.json", lambda path: edit(path, '"volnet_model": 2', '"volnet_model": 3'), "format version 3"),
        ("spec.yaml", lambda path: edit(path, "volnet: 1", "volnet: 3"), "format version 3"),
        (
            "spec.yaml",
            lambda path: edit(path, "channels: 4", "channels: 5"),
            "where the spec needs 5 x 2 x 3",
        ),
    ],
)
def test_a_damaged_model_gets_a_plain_error(stored, name, damage, message):
    damage(stored / name)
    with pytest.raises(InputError, match=message):
        load_model(stored)


def test_a_model_needs_none_of_its_training_state(stored):
    (stored / "state.bin").unlink()
    cut(stored / "only-old.bin")
    assert read_model(stored).digest() == make_model().digest()
    assert read_extra(stored, "state.bin") is None
    with pytest.raises(InputError, match="cut short"):
        read_extra(stored, "only-old.bin")


def test_describe_shows_what_the_model_stores(stored, cli):
    facts = json.loads(cli("describe", stored, "--json").stdout)
    assert (facts["kind"], facts["voxel_size"], facts["engines"]) == (
        "model",
        [40, 4, 4],
        {"some layer": "fft"},
    )
    text = cli("describe", stored).stdout
    assert all(part in text for part in ("40 x 4 x 4 nm", "1 fft", "threshold: 0.25", "section"))
    assert "Name its folder" in cli("describe", stored / "weights.safetensors", code=2).stderr
