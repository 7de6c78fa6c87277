"""Affinities whose values contradict what is assumed are refused, with advice that works."""

import re
import shlex

import h5py
import numpy as np
import pytest
from affinity_samples import LONG, NEAREST, balls, blurred, cells, save
from scipy import ndimage

from volnet import InputError, affinities_from_labels, evaluate, read_volume, segment, write_volume, zalis
from volnet.affinities.edges import from_array
from volnet.segmentation.methods import METHODS

SHAPE = (20, 60, 70)
FORWARD = [(1, 0, 0), (0, 1, 0), (0, 0, 1)]
STYLES = {
    "true": lambda true: true,
    "soft": lambda true: ndimage.gaussian_filter(true, (0, 0.6, 0.6, 0.6)),
    "noisy": lambda true: blurred(true, noise=0.15) / np.float32(255),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("offsets", "inverted"),
    [
        (NEAREST[::-1], False),
        ([NEAREST[axis] for axis in (0, 2, 1)], False),
        (FORWARD, False),
        (NEAREST, True),
        (FORWARD[::-1], True),
    ],
)
def test_the_advice_gives_the_true_objects(cli, style, offsets, inverted):
    truth = cells(SHAPE, 14)
    values = STYLES[style](affinities_from_labels(truth, offsets=offsets))
    write_volume("a.h5", 1 - values if inverted else values)
    said = cli("segment", "a.h5", "l.h5", code=2).stderr
    advice, insisting = re.search(r"Give (--.*)\. To read it as it is, give (.*)\.", said).groups()
    cli("segment", "a.h5", "l.h5", "--threshold", 0.75, *shlex.split(advice))
    assert evaluate(read_volume("l.h5"), truth)["voi"] < 0.3
    cli("convert", "a.h5", "b.h5", "--to-layout", "znn", *shlex.split(insisting))


def test_every_command_and_function_refuses(cli):
    truth = cells(SHAPE, 14)
    swapped = affinities_from_labels(truth)[::-1]
    write_volume("a.h5", swapped)
    write_volume("truth.h5", truth)
    for command in ("evaluate a.h5 truth.h5", "convert a.h5 b.h5 --to-layout elf"):
        assert "--layout znn" in cli(*command.split(), code=2).stderr
    for call in (lambda: segment(swapped), lambda: evaluate(swapped, truth), lambda: zalis(swapped, truth)):
        with pytest.raises(InputError, match="--layout znn"):
            call()


@pytest.mark.parametrize("truth", [cells(SHAPE, 14), balls(), cells((1, 150, 150), 90)])
def test_offsets_do_not_say_what_1_means(truth):
    values = affinities_from_labels(truth, offsets=LONG)
    from_array(values, None, LONG)
    with pytest.raises(InputError, match=r"1 means boundary\. Give --layout elf"):
        from_array(1 - values, None, LONG)


def test_the_offsets_in_another_programs_file_do_not_say_what_1_means(cli):
    truth = cells(SHAPE, 14)
    values = affinities_from_labels(truth)
    with h5py.File("a.h5", "w") as file:
        for key, array in {"plain": values, "inverted": 1 - values}.items():
            file.create_dataset(key, data=array).attrs["offsets"] = NEAREST
    assert "1 means boundary. Give --layout elf." in cli("segment", "a.h5:/inverted", "l.h5", code=2).stderr
    for given in (["a.h5:/plain"], ["a.h5:/inverted", "--layout", "elf"]):
        cli("segment", *given, "l.h5", "--overwrite")
        assert evaluate(read_volume("l.h5"), truth)["voi"] < 0.01


def test_a_boundary_map_in_three_equal_channels_has_to_be_picked(cli):
    membrane = 1 - ndimage.gaussian_filter(affinities_from_labels(cells(SHAPE, 14)).min(axis=0), 0.7)
    write_volume("a.h5", np.stack([membrane] * 3))
    assert "@c=0, and give --layout boundary" in cli("segment", "a.h5", "l.h5", code=2).stderr
    cli("segment", "a.h5@c=0", "l.h5", "--layout", "boundary", "--threshold", 0.8)
    expected = segment(membrane, layout="boundary", threshold=0.8)
    assert expected.max() > 5 and evaluate(read_volume("l.h5"), expected)["voi"] < 0.01


def test_percentages_are_refused():
    truth = cells(SHAPE, 14)
    percentages = np.rint(100 * STYLES["soft"](affinities_from_labels(truth))).astype(np.uint8)
    with pytest.raises(InputError, match="divide by 100"):
        segment(percentages)
    assert evaluate(segment(percentages / 100, threshold=0.75), truth)["voi"] < 0.3
    assert evaluate(segment(percentages, layout="volnet", threshold=0.3), truth)["voi"] < 0.3


def test_one_section_in_znns_order_is_refused():
    values = affinities_from_labels(cells((1, 90, 90), 14))
    from_array(values, None, None)
    with pytest.raises(InputError, match="--layout znn"):
        from_array(values[::-1], None, None)


def test_noise_and_masks_raise_no_alarm():
    rng = np.random.default_rng(0)
    true = affinities_from_labels(cells(SHAPE, 14))
    noisy = (true + rng.normal(0, 0.3, true.shape)).clip(0, 1)
    for values in (
        noisy,
        noisy * (np.arange(SHAPE[2]) < 20),
        true * (rng.random(true.shape) < 0.98),
        blurred(affinities_from_labels(balls())),
        np.stack([true.min(axis=0)] * 3),
        *(rng.random(true.shape) ** power for power in (0.2, 1, 5)),
        *(rng.random(true.shape) < share for share in (0.05, 0.3, 0.5, 0.9)),
    ):
        assert from_array(values, None, None).shape == values.shape[1:]


def test_real_affinities_pass_as_they_are_and_in_no_other_way(shared):
    values = read_volume(shared / "data/fib25_affinities.h5")[:3]
    from_array(values, None, None)
    forward = np.stack([np.roll(values[axis], -1, axis) for axis in range(3)])
    for wrong, advice in [(values[::-1], "znn"), (255 - values, "elf"), (forward, "1,0,0 0,1,0 0,0,1")]:
        with pytest.raises(InputError, match=f"Give --layout .*{advice}"):
            from_array(wrong, None, None)


@pytest.mark.parametrize("classes", [2, 3, 5])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.uint16])
def test_one_class_has_to_be_picked(cli, classes, dtype):
    truth = cells()
    membrane = 1 - ndimage.gaussian_filter(affinities_from_labels(truth).min(axis=0), 0.7)
    values = np.stack([membrane, *[(1 - membrane) / (classes - 1)] * (classes - 1)])
    write_volume(
        "p.h5", values if dtype == np.float32 else np.rint(values * np.iinfo(dtype).max).astype(dtype)
    )
    assert "@c=" in cli("segment", "p.h5", "l.h5", code=2).stderr
    cli("segment", "p.h5@c=0", "l.h5", "--layout", "boundary", "--threshold", 0.8, "--block", "7,30,34")
    expected = segment(membrane, layout="boundary", threshold=0.8)
    assert expected.max() > 5 and evaluate(read_volume("l.h5"), expected)["voi"] < 0.01


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(17, 17, 1), (17, 1, 17), (1, 17, 17), (40, 1, 1), (1, 40, 1), (1, 1, 40)])
def test_a_volume_may_be_one_voxel_wide(cli, method, shape):
    truth = cells(shape, 3)
    write_volume("a.h5", affinities_from_labels(truth))
    cli("segment", "a.h5", "l.h5", "--method", method)
    assert evaluate(read_volume("l.h5"), truth)["voi"] == 0


@pytest.mark.parametrize("options", [("--layout", "volnet"), ("--axes", "czyx")])
def test_a_last_axis_of_size_1_is_x(cli, options):
    truth = cells((17, 19, 1), 3)
    save("a.h5", affinities_from_labels(truth))
    assert "--axes czyx" in cli("segment", "a.h5", "l.h5", code=2).stderr
    cli("segment", "a.h5", "l.h5", "--block", "9,7,1", *options)
    assert evaluate(read_volume("l.h5"), truth)["voi"] == 0
