import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from volnet.geometry import Box
from volnet.jobs.tiling import Tiling

sizes = st.tuples(*[st.integers(1, 9)] * 3)


@given(sizes, sizes, sizes)
def test_blocks_cover_the_box_once(shape, block, start):
    box = Box.of(shape, start)
    covered = np.zeros(box.stop, int)
    for piece in Tiling(box, block):
        covered[piece.slices] += 1
    assert covered.sum() == box.size
    assert (covered[box.slices] == 1).all()


def test_x_runs_fastest_and_the_last_block_is_short():
    blocks = Tiling(Box.of((1, 2, 6)), (1, 1, 4))
    assert [str(box) for box in blocks] == ["0:1,0:1,0:4", "0:1,0:1,4:6", "0:1,1:2,0:4", "0:1,1:2,4:6"]


def test_a_block_of_a_huge_tiling_needs_no_list():
    tiling = Tiling(Box.of((10**5,) * 3), (10, 10, 10))
    assert tiling[10**12 - 1].stop == (10**5,) * 3
