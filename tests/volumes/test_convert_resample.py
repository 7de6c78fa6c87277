"""`volnet convert --resample`, and how it tells an image from labels."""

from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import volnet
from volnet import read_volume, write_volume
from volnet.jobs import copying
from volnet.volumes import ArrayVolume, open_volume
from volnet.volumes.kinds import are_labels
from volnet.volumes.resampling import resampled

SIZE, NEW = (40, 6, 5), (25, 14, 3.5)
FIELD = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(9, 50, 61)), 2)
FIELD = (FIELD - FIELD.min()) / np.ptp(FIELD)
IDS = ndimage.label(FIELD > 0.6)[0]
CAMERA = np.random.default_rng(1).poisson(100 + 900 * FIELD)


def expected(array, labels):
    return resampled(ArrayVolume(array, voxel_size=SIZE), NEW, labels=labels).read()


@pytest.mark.parametrize(
    "array, labels",
    [
        (IDS.astype(np.uint8), True),
        (IDS.astype(np.uint16) * 300, True),
        (IDS.astype(np.float32), True),
        (IDS.astype(np.uint64) + np.uint64(2**63 + 1), True),
        ((IDS > 0).astype(np.uint8) * 255, True),
        (IDS > 0, True),
        (np.digitize(FIELD, (0.4, 0.6)).astype(np.uint8), True),
        (CAMERA.astype(np.uint16), False),
        (CAMERA.astype(np.uint32) * 70, False),
        (CAMERA * (IDS > 0), False),
        ((FIELD * 30).astype(np.uint8), False),
        (FIELD.astype(np.float32), False),
        (np.stack([CAMERA, 0 * CAMERA]).astype(np.uint16), False),
    ],
)
def test_the_method_follows_the_values(array, labels):
    write_volume("in.npy", array, voxel_size=SIZE)
    volnet.convert("in.npy", "out.npy", resample=NEW)
    np.testing.assert_array_equal(np.load("out.npy"), expected(array, labels), strict=True)


@pytest.mark.parametrize(
    "name, labels",
    [
        ("nuclei.h5:/plant_a/labels", True),
        ("nuclei.h5:/lightsheet/labels", True),
        ("snemi_mini.h5:/fragments", True),
        ("isbi2012.h5:/labels", True),
        ("nuclei.h5:/plant_a/raw", False),
        ("nuclei.h5:/embryo_8/raw", False),
        ("snemi_mini.h5:/probabilities", False),
    ],
)
def test_real_volumes_are_told_apart(shared, name, labels):
    array = read_volume(f"{shared}/data/{name}", region="15:27,:100,:100")
    for each in (array, array[:, ::2, ::2], array.astype(np.uint32)):
        assert are_labels([each]) is labels


def test_it_follows_the_region_and_resumes(cli, refused, describe, monkeypatch):
    write_volume("in.h5", CAMERA.astype(np.uint16), voxel_size=SIZE, offset=(400, 0, 10))
    monkeypatch.setattr(copying, "BLOCK_BYTES", 2000)
    options = {"region": "1:8,5:,:40", "dtype": "float32", "chunks": 8}

    def interrupt(update):
        if update.done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        volnet.convert("in.h5", "out.zarr", resample=NEW, progress=interrupt, **options)
    flags = [f"--{key}={value}" for key, value in options.items()]
    for other in (["--resample", "25,14,4"], ["--resample", "25,14,3.5", "--kind", "labels"]):
        assert "unfinished" in refused("convert", "in.h5", "out.zarr", *other, *flags)
    cli("convert", "in.h5", "out.zarr", "--resample", "25,14,3.5", *flags)
    part = CAMERA[1:8, 5:, :40].astype(np.float32)
    np.testing.assert_array_equal(read_volume("out.zarr"), expected(part, False), strict=True)
    found = describe("out.zarr")
    assert (found["shape"], found["voxel_size"], found["offset"]) == ([11, 19, 57], [*NEW], [440, 30, 10])


@pytest.mark.parametrize("array", [CAMERA.repeat(3, 1).repeat(3, 2) // 8, np.stack([CAMERA, IDS])])
def test_what_is_unclear_needs_its_kind(cli, refused, array):
    np.save("in.npy", array)
    command = ["convert", "in.npy", "out.npy", "--resample", "25,14,3.5", "--overwrite"]
    assert "--voxel-size" in refused(*command)
    command += ["--voxel-size", "40,6,5"]
    assert "--kind labels" in refused(*command) and not Path("out.npy").exists()
    for kind in ("image", "labels"):
        cli(*command, "--kind", kind)
        np.testing.assert_array_equal(np.load("out.npy"), expected(array, kind == "labels"))


def test_affinities_and_micrometres_are_refused(refused):
    edges = np.stack([IDS > 0] * 3).astype(np.float32)
    write_volume("stated.h5", edges, voxel_size=SIZE, offsets=-np.eye(3, dtype=int))
    write_volume("bare.h5", edges, voxel_size=SIZE)
    write_volume("ids.h5", IDS, voxel_size=(500, 200, 200))
    assert "affinities" in refused("convert", "stated.h5", "out.h5", "--resample", 9, "--kind", "image")
    assert "affinities" in refused("convert", "bare.h5", "out.h5", "--resample", 9)
    assert "in nm" in refused("convert", "ids.h5", "out.zarr", "--resample", "1,0.4,0.4")
    assert "--resample" in refused("convert", "ids.h5", "out.h5", "--kind", "labels")


def test_a_predictions_least_size_keeps_its_volume():
    attrs = {"layout": "interior", "min_size": 80}
    copying.copy_volume(ArrayVolume((IDS > 0).astype(np.float32), voxel_size=SIZE, attrs=attrs), "in.h5")
    volnet.convert("in.h5", "out.h5", resample=(40, 12, 10))
    with open_volume("out.h5") as volume:
        assert volume.info.attrs["min_size"] == 20 and len(np.unique(volume.read())) > 2
