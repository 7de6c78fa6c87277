import numpy as np
import pytest
from lsd_lite import get_lsds

import volnet
from volnet.targets.codes import OTHER, UNKNOWN
from volnet.targets.shapes import ShapeTarget


@pytest.fixture
def codes():
    ids = np.random.default_rng(0).integers(1, 9, (4, 5, 6), np.int32)
    ids = ids.repeat(3, 0).repeat(4, 1).repeat(4, 2)[:11, :17, :23]
    return ids * 1000 * (ids % 4 != 1)


@pytest.mark.parametrize("sigma", [(1.2, 3, 2), (9, 0.5, 4)])
def test_descriptors_equal_the_peers(codes, sigma):
    values, known = ShapeTarget(sigma=sigma).derive(codes, 10)
    assert known.all() and len(np.unique(codes)) > 4
    theirs = get_lsds(codes, sigma)
    # The peer subtracts large squares in float32, which shows where it divides by a small variance.
    np.testing.assert_allclose(np.delete(values, [6, 7, 8], 0), np.delete(theirs, [6, 7, 8], 0), atol=1e-3)
    np.testing.assert_allclose(values[6:9], theirs[6:9], atol=0.03)
    assert np.abs(values - theirs).mean() < 1e-4


def test_flat_descriptors_are_those_of_each_section(codes):
    target = ShapeTarget(**{"sigma": (1, 3, 2)} | ShapeTarget(sigma=(1, 3, 2)).within_sections())
    theirs = np.stack([get_lsds(section, (3, 2)) for section in codes], axis=1)
    np.testing.assert_allclose(target.derive(codes, target.channels)[0], theirs, atol=0.01)


def test_only_painted_voxels_are_known():
    values, known = ShapeTarget().derive(np.array([[[UNKNOWN, OTHER, 0]]]), 10)
    assert not values.any() and (known == [False, False, True]).all()


def two_heads(level, **keys):
    unet = {"widths": [4, 6], "convs": 1, "padding": "same", "heads": {"shapes": level}}
    return {"network": {"unet": unet}, "target": {"outputs": {"shapes": {"type": "shapes"} | keys}}}


def test_a_patch_has_the_descriptors_of_the_volume(write_spec, make_sampler, codes):
    heads = two_heads(0, sigma=[1, 1, 1])
    spec = write_spec(
        raw=codes / 9e3,
        labels=codes,
        source={"trust_labels": True},
        **heads,
        train={"augment": False, "patch": 8},
    )
    batch = make_sampler(spec)[0].draw(0)
    truth, whole = batch.truths["shapes"], ShapeTarget(sigma=(1, 1, 1)).derive(codes, 10)[0]
    windows = np.lib.stride_tricks.sliding_window_view(codes > 0, (8, 8, 8))
    ((z, y, x),) = np.argwhere((windows == (truth.codes[0] > 0)).all(axis=(3, 4, 5)))
    np.testing.assert_allclose(truth.target[0], whole[:, z : z + 8, y : y + 8, x : x + 8], atol=1e-4)


def test_the_head_is_learnt_and_then_ignored(write_spec, train, read_log, tmp_path):
    train(write_spec(**two_heads(1, sigma=[2, 2, 2], margin=0), data={"holdout": 0.2}, train={"steps": 30}))
    losses = [entry["losses"]["shapes/square"] for entry in read_log()]
    assert np.mean(losses[-5:]) < np.mean(losses[:5])

    model, image = tmp_path / "run", f"{tmp_path}/raw.npy"
    options = {"engine": "direct", "threads": 1, "region": "0:8,0:8,0:12", "voxel_size": 10}
    volnet.infer(model, image, tmp_path / "plain.h5", **options)
    volnet.infer(model, image, {"shapes": tmp_path / "shapes.h5"}, **options)
    volnet.infer(model, image, tmp_path / "turned.h5", tta=True, **options)
    volnet.predict(model, image, tmp_path / "labels.h5", **options)
    plain, shapes, turned, labels = (
        volnet.read_volume(tmp_path / f"{name}.h5") for name in ("plain", "shapes", "turned", "labels")
    )
    assert (plain.shape, shapes.shape, labels.shape) == ((3, 8, 8, 12), (10, 4, 4, 6), (8, 8, 12))
    assert not np.allclose(plain, turned)  # descriptors cannot be turned, which must not stop the others
    with pytest.raises(volnet.InputError, match="--tta would mix them up"):
        volnet.infer(model, image, {"shapes": tmp_path / "mixed.h5"}, tta=True, **options)


@pytest.mark.parametrize(("heads", "message"), [({"a": 2}, "levels 0 to 1"), ({"output": 0}, "another name")])
def test_a_head_needs_a_level_and_a_name_of_its_own(write_spec, heads, message):
    with pytest.raises(volnet.InputError, match=message):
        volnet.describe(write_spec(network={"unet": {"widths": [4, 6], "heads": heads}}))
