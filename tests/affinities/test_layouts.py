import numpy as np
import pytest
from affinity_samples import LONG, NEAREST, cells

from volnet import InputError, affinities_from_labels, read_volume, segment, write_volume
from volnet.affinities.layouts import check_offsets, resolve_layout, stored_order
from volnet.affinities.stored import translated
from volnet.geometry import Box
from volnet.volumes import ArrayVolume

FORWARD = [(0, 0, 1), (1, 0, 0), (0, -1, 0), (0, 0, 5)]


@pytest.mark.parametrize(
    "text",
    ["-1,0,0 0,2,-3", "-1,0,0;0,2,-3", "[[-1, 0, 0], [0, 2, -3]]", "(-1,0,0),(0,2,-3)", "-1, 0, 0; 0, 2, -3"],
)
def test_offsets_as_people_type_them(text):
    assert check_offsets(text) == ((-1, 0, 0), (0, 2, -3))


@pytest.mark.parametrize(
    "rows", ["", "1", "1,2,3,4", "0,0,0", "1,0,0 1,0,0", "1,0,nan", "1,0,0 1,0", [1, 0, 0], {}]
)
def test_bad_offsets_are_refused(rows):
    with pytest.raises(InputError, match="offsets"):
        check_offsets(rows)


def test_options_win_over_the_file_and_the_file_over_the_default(caplog):
    def offsets(channels=3, **given):
        return list(resolve_layout("a", (channels, 4, 5, 6), **given).offsets)

    assert offsets() == offsets(raw=True, layout="waterz") == NEAREST
    assert offsets(raw=True) == offsets(attrs={"offsets": NEAREST[::-1]}) == NEAREST[::-1]
    assert (
        offsets(6, attrs={"offsets": LONG}, layout="elf")
        == offsets(6, attrs={"offsets": LONG}, layout="volnet")
        == LONG
    )
    assert offsets(attrs={"offsets": NEAREST}, offsets=FORWARD[:3]) == FORWARD[:3]
    assert not caplog.text
    assert offsets(attrs={"offsets": NEAREST}, layout="znn") == NEAREST[::-1]
    assert "--layout wins" in caplog.text


def test_only_three_channels_in_a_raw_tensor_are_reordered():
    order, attrs = stored_order({"offsets": NEAREST, "threshold": 0.4}, raw=True)
    assert (order, attrs) == ([2, 1, 0], {"offsets": [[0, 0, -1], [0, -1, 0], [-1, 0, 0]], "threshold": 0.4})
    for attrs, raw in (({"offsets": NEAREST}, False), ({"offsets": LONG}, True), ({}, True)):
        assert stored_order(attrs, raw=raw) == (None, attrs)


def test_edges_kept_at_their_other_voxel_are_moved_in_any_box():
    labels = cells()
    elf = ArrayVolume(1 - affinities_from_labels(labels, offsets=FORWARD))
    view = translated(elf, layout="elf", offsets=FORWARD, to_layout="znn")
    for box in (view.info.box, Box((0, 3, 0), (5, 9, 7)), Box((4, 0, 11), (12, 30, 34))):
        np.testing.assert_array_equal(view.read(box), affinities_from_labels(labels)[::-1, *box.slices])


def test_convert_translates_between_every_layout(cli, tmp_path):
    labels = cells()
    true = (255 * affinities_from_labels(labels)).astype(np.uint8)
    forms = {"volnet": true, "waterz": true, "znn": true[::-1], "elf": 255 - true}
    for source, array in forms.items():
        write_volume(tmp_path / f"{source}.npy", array)
        for target, expected in forms.items():
            out = tmp_path / f"{source}_{target}.h5"
            cli("convert", tmp_path / f"{source}.npy", out, "--layout", source, "--to-layout", target)
            np.testing.assert_array_equal(read_volume(out), expected)
    cli("convert", tmp_path / "znn_elf.h5", tmp_path / "elf.raw")
    cli("segment", tmp_path / "elf.raw", tmp_path / "labels.h5")
    np.testing.assert_array_equal(read_volume(tmp_path / "elf.raw"), 255 - true[::-1])
    np.testing.assert_array_equal(read_volume(tmp_path / "labels.h5"), segment(true))
