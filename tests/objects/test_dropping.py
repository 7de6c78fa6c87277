"""`convert`, `segment` and `predict` drop objects by one rule, for any blocks."""

from pathlib import Path

import numpy as np
import pytest
from cell_samples import cells
from hypothesis import given
from hypothesis import strategies as st

import volnet
from volnet.segmentation.dropping import DropOptions, only
from volnet.volumes import ArrayVolume

RULES = [{"drop_smaller": 150, "drop_larger": 900}, {"drop_side": True}, {"ids": "2,5,9999"}]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def one_by_one(labels, drop_smaller=0, drop_larger=np.inf, drop_edge=False, drop_side=False, ids=None):
    labels = labels.copy()
    for id in np.unique(labels):
        where = np.argwhere(labels == id)
        on_face = ((where == 0) | (where + 1 == labels.shape)).any(axis=0) & (np.array(labels.shape) > 1)
        touches = (drop_edge and on_face.any()) or (drop_side and on_face[1:].any())
        if (
            touches
            or not drop_smaller <= len(where) <= drop_larger
            or (ids and str(id) not in ids.split(","))
        ):
            labels[labels == id] = 0
    return labels


@given(
    st.tuples(*[st.integers(1, 7)] * 3),
    st.tuples(*[st.integers(1, 7)] * 3),
    st.fixed_dictionaries(
        {},
        optional={
            "drop_smaller": st.integers(0, 3),
            "drop_larger": st.integers(3, 5),
            "drop_edge": st.booleans(),
            "drop_side": st.booleans(),
            "ids": st.just(f"{2**64 - 1},{2**64 - 3},{2**64 - 8},4,-1"),
        },
    ),
)
def test_any_blocks_keep_what_the_rule_says(shape, block, rule):
    labels = -np.random.default_rng(shape).integers(0, np.prod(shape) // 3 + 1, shape).astype(np.uint64)
    kept = DropOptions(**rule).kept(ArrayVolume(labels), block)
    np.testing.assert_array_equal(only(labels, kept), one_by_one(labels, **rule))


@pytest.mark.parametrize("rule", RULES)
def test_convert_drops_from_what_it_writes(rule):
    labels = cells((14, 50, 60), dtype=np.uint16)
    volnet.write_volume("in.h5", labels)
    volnet.convert("in.h5", "out.tif", region=":,2:,:", **rule)
    expected = one_by_one(labels[:, 2:], **rule)
    assert 0 < np.count_nonzero(expected) < np.count_nonzero(labels[:, 2:])
    np.testing.assert_array_equal(volnet.read_volume("out.tif"), expected, strict=True)
    with pytest.raises(volnet.InputError, match="other inputs or options"):
        volnet.convert("in.h5", "out.tif", region=":,2:,:", drop_smaller=7)


@pytest.mark.parametrize("per_section", [False, True])
def test_the_edge_is_that_of_the_table(per_section):
    volnet.write_volume("in.h5", cells((14, 50, 60)))
    volnet.convert("in.h5", "out.h5", drop_edge=True, per_section=per_section)
    before, after = (volnet.measure(name, per_section=per_section) for name in ("in.h5", "out.h5"))
    assert after["id"].tolist() == before["id"][~before["touches_edge"]].tolist() != []


def test_a_mask_loses_pieces_and_stays_a_mask():
    mask = np.zeros((5, 8, 9), np.uint8)
    mask[1:4, 1:4, 1:4] = mask[2, 6, 6] = 255
    volnet.write_volume("in.tif", mask)
    volnet.convert("in.tif", "out.tif", drop_smaller=2)
    mask[2, 6, 6] = 0
    np.testing.assert_array_equal(volnet.read_volume("out.tif"), mask, strict=True)
    with pytest.raises(volnet.InputError, match="pieces of 0"):
        volnet.convert("in.tif", "zeros.tif", foreground=0, drop_edge=True)


@pytest.mark.parametrize(
    "text",
    [
        "7\r\n18446744073709551615\r\n\r\n3\r\n",
        "3, 7, 18446744073709551615,",
        '\ufefffile,id,voxels\n"a,b.tif",3.0,5\n"a,b.tif",7,5\n"a,b.tif",18446744073709551615,1\n,,\n',
        "Chosen cells\nID;volume_um3\n3;0,5\n7;1,5\n18446744073709551615;2\n",
    ],
)
def test_ids_come_from_a_list_or_a_table(text):
    Path("ids.csv").write_text(text, encoding="utf-8", newline="")
    assert DropOptions(ids="ids.csv").ids == (3, 7, 2**64 - 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id\n3\n1.84467E+19\n", r"ids.csv:3: .* in full"),
        ("file,id\na,1\nb,2\n", "several files"),
        ("label,area\n1,20\n", 'no column "id"'),
        ("id,voxels\n", "names no object"),
    ],
)
def test_a_doubtful_list_is_refused(text, message):
    Path("ids.csv").write_text(text)
    with pytest.raises(volnet.InputError, match=message):
        DropOptions(ids="ids.csv")
