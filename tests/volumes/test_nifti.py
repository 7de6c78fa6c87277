"""NIfTI against nibabel, and its orientation from an image to what is made of it."""

import gzip
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
from inference_samples import save_membrane_finder, tissue
from nibabel.testing import data_path
from scipy.spatial.transform import Rotation

import volnet
from volnet import InputError, read_volume
from volnet.volumes import align, open_volume

OBLIQUE = np.eye(4)
OBLIQUE[:3, :3] = Rotation.from_euler("zx", [20, -100], degrees=True).as_matrix() * [-0.5, 0.25, 2]
OBLIQUE[:3, 3] = [12.5, -70, 3]


def save(name, array, affine=OBLIQUE, unit="micron", kind=nibabel.Nifti1Image):
    image = kind(array.T, affine, dtype=array.dtype)
    image.header.set_xyzt_units(unit)
    image.to_filename(name)
    return image


def assert_same_image(name, expected):
    found = nibabel.load(name)
    np.testing.assert_array_equal(found.get_fdata(), expected.get_fdata())
    np.testing.assert_allclose(found.affine, expected.affine, atol=1e-5)
    assert found.header.get_xyzt_units()[0] == expected.header.get_xyzt_units()[0]


@pytest.mark.parametrize(
    "name", ["anatomical.nii", "functional.nii@t=3", "example4d.nii.gz@t=1", "example_nifti2.nii.gz@t=1"]
)
def test_real_scans_read_as_in_nibabel_and_are_written_back(name, describe):
    """Among them are a big-endian file, a scaled one, and one with extensions."""
    file, _, time = name.partition("@t=")
    image = nibabel.load(data_path / file)
    values = image.get_fdata()[..., int(time)] if time else image.get_fdata()
    np.testing.assert_allclose(read_volume(f"{data_path}/{name}"), values.T, rtol=1e-6)
    size = describe(f"{data_path}/{name}")["voxel_size"]
    np.testing.assert_allclose(size, np.multiply(image.header.get_zooms()[2::-1], 1e6), rtol=1e-5)
    volnet.convert(f"{data_path}/{name}", "copy.nii.gz")
    copy = nibabel.load("copy.nii.gz")
    np.testing.assert_array_equal(copy.affine, image.affine)
    np.testing.assert_allclose(copy.get_fdata(), values, rtol=1e-6)
    assert all(copy.header[key] == image.header[key] for key in ("qform_code", "sform_code"))


@pytest.mark.parametrize("between", ["b.nii", "b.h5", "b.zarr", "b.tif"])
def test_a_part_keeps_its_place_through_any_format(between, ramp):
    image = save("a.nii.gz", ramp())
    volnet.convert("a.nii.gz", between, region="1:5,2:6,:")
    volnet.convert(between, "c.nii", region="1:3,:,3:7")
    assert_same_image("c.nii", image.slicer[3:7, 2:6, 2:4])
    for sidecar in Path().glob("*.json"):
        sidecar.unlink()
    with open_volume("a.nii.gz") as whole, open_volume("c.nii") as part:
        assert str(align(whole, part)[1]) == "2:4,2:6,3:7"


def test_a_resampled_volume_covers_the_same_space(ramp):
    save("a.nii", ramp((4, 6, 8), "float32"))
    volnet.convert("a.nii", "b.nii", resample=(1000, 500, 1000), kind="image")
    found = nibabel.load("b.nii")
    assert found.shape == (4, 3, 8)
    for ours, theirs in (((0, 0, 0), (0, 0, 0)), ((4, 3, 8), (8, 6, 4))):
        corners = (found.affine @ [*np.subtract(ours, 0.5), 1], OBLIQUE @ [*np.subtract(theirs, 0.5), 1])
        np.testing.assert_allclose(*corners, atol=1e-5)


def test_given_axes_and_voxel_size_reach_the_affine(ramp):
    save("a.nii", ramp())
    volnet.convert("a.nii", "turned.nii", axes="xyz")
    assert_same_image("turned.nii", save("expected.nii", ramp().T, OBLIQUE[:, [2, 1, 0, 3]]))
    volnet.convert("a.nii", "thick.nii", voxel_size=(4000, 250, 500))
    assert_same_image("thick.nii", save("expected.nii", ramp(), OBLIQUE * [1, 1, 2, 1]))


def test_no_voxel_size_is_made_up(describe, ramp):
    unitless = save("unitless.nii", ramp(), unit="unknown")
    bare = save("bare.nii", ramp(), np.diag([-1, -1, 1, 1]), "mm")
    for name, image in (("unitless.nii", unitless), ("bare.nii", bare)):
        assert describe(name)["voxel_size"] is None
        volnet.convert(name, "copy.nii", overwrite=True)
        assert_same_image("copy.nii", image)
    volnet.convert("unitless.nii", "told.nii", voxel_size=(2000, 250, 500))
    assert_same_image("told.nii", save("expected.nii", ramp()))


def test_another_formats_geometry_becomes_an_affine(ramp):
    volnet.write_volume("a.nii", ramp(), voxel_size=(40, 4, 8), offset=(400, 0, 16))
    image = nibabel.load("a.nii")
    assert image.header.get_xyzt_units()[0] == "micron"
    np.testing.assert_allclose(image.affine @ [1, 0, 2, 1], [0.028, 0.002, 0.5, 1], rtol=1e-6)


def test_labels_lie_over_their_image(cli):
    save_membrane_finder("model")
    save("scan_0000.nii.gz", tissue((9, 30, 34)))
    cli("predict", "model", "*.nii.gz", "out/{name}.nii.gz", "--engine", "direct")
    cli("infer", "model", "scan_0000.nii.gz", "a.h5", "--engine", "direct", "--region", "2:9,:,4:30")
    cli("segment", "a.h5", "part.nii")
    np.testing.assert_allclose(nibabel.load("out/scan_0000.nii.gz").affine, OBLIQUE, atol=1e-5)
    np.testing.assert_allclose(nibabel.load("part.nii").affine[:, 3], OBLIQUE @ [4, 0, 2, 1], atol=1e-5)
    assert len(np.unique(nibabel.load("part.nii").dataobj)) > 3


def test_a_changed_orientation_makes_an_output_stale(refused, ramp):
    save("a.nii", ramp())
    volnet.convert("a.nii", "b.nii")
    save("a.nii", ramp(), OBLIQUE * [-1, 1, 1, 1])
    assert "--overwrite" in refused("convert", "a.nii", "b.nii")


def test_flipped_labels_are_refused_and_each_remedy_works(ramp):
    labels = ramp() // 35 + 1
    flipped = save("a.nii", labels).slicer[:, :, ::-1]
    flipped.to_filename("b.nii")
    with pytest.raises(InputError, match="flipped or turned"):
        volnet.evaluate("a.nii", "b.nii")
    with pytest.raises(InputError, match="flipped or turned"):
        volnet.convert(["a.nii", "b.nii"], "both.nii", concat="c")
    for name in "ab":
        nibabel.as_closest_canonical(nibabel.load(f"{name}.nii")).to_filename(f"{name}_ras.nii")
    save("wrong.nii", labels, flipped.affine)
    save("made_up.nii", labels, np.eye(4))
    for pair in (("a_ras.nii", "b_ras.nii"), ("a.nii", "wrong.nii@unoriented"), ("a.nii", "made_up.nii")):
        with open_volume(pair[0]) as first, open_volume(pair[1]) as second:
            np.testing.assert_array_equal(align(first, second)[0].read(), first.read())


def test_channels_colour_and_long_axes(ramp):
    array = ramp((3, 5, 6, 7), "uint8")
    save("fourth.nii", array)
    save("fifth.nii", array[:, None])
    save("rgb.nii", np.moveaxis(array, 0, -1).copy().view([(c, "u1") for c in "RGB"])[..., 0])
    for name in ("fourth.nii", "fifth.nii", "rgb.nii"):
        np.testing.assert_array_equal(read_volume(name), array)
    volnet.write_volume("long.nii", ramp((1, 2, 40000)))
    assert nibabel.load("long.nii").shape == (40000, 2, 1)


def test_any_region_of_a_packed_file(ramp):
    array = np.random.default_rng(0).integers(0, 50, (9, 300, 310), "uint16")
    save("a.nii.gz", array)
    np.testing.assert_array_equal(read_volume("a.nii.gz", region="6:8,290:,3:9"), array[6:8, 290:, 3:9])
    Path("unpacked.nii.gz").write_bytes(gzip.decompress(Path("a.nii.gz").read_bytes()))  # as browsers do
    shutil.copy("a.nii.gz", "renamed.nii")
    for name in ("unpacked.nii.gz", "renamed.nii"):
        np.testing.assert_array_equal(read_volume(name), array)


def test_a_damaged_packed_file_is_refused(refused, ramp):
    save("a.nii", ramp())
    content = bytearray(gzip.compress(Path("a.nii").read_bytes(), 0))
    content[-20] ^= 1
    Path("a.nii.gz").write_bytes(content)
    assert "copy it again" in refused("describe", "a.nii.gz")
    Path("text.nii.gz").write_bytes(gzip.compress(b"no image" * 100))
    assert "header of a NIfTI image" in refused("describe", "text.nii.gz")
