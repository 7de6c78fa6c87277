"""Segmentation in blocks against the same in memory."""

import contextvars
import json
import re

import h5py
import numpy as np
import pytest
from affinity_samples import LONG, NEAREST, blurred, cells, seeds
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from volnet import InputError, affinities_from_labels, evaluate, read_volume, segment, write_volume
from volnet.geometry import Box
from volnet.kernels.graph import running
from volnet.segmentation.budget import LIBRARY_BYTES, fit_block
from volnet.segmentation.joining import Joined
from volnet.segmentation.source import Source

EXACT = ["agglomerate", "watershed", "components"]
FORWARD = [(0, 0, 1), (1, 0, 0), (0, -1, 0), (2, -3, 0)]


@pytest.fixture
def levels(tmp_path, monkeypatch):
    """Six channels of noisy affinities, also saved as a.h5 in the working folder."""
    monkeypatch.chdir(tmp_path)
    levels = blurred(affinities_from_labels(cells((12, 40, 50), 14), offsets=LONG), noise=0.5)
    write_volume("a.h5", levels, offsets=LONG)
    return levels


def in_blocks(folder, block, affinities, **options):
    """`segment` with every array in a file."""
    arrays = {
        "affinities": affinities,
        **{key: options[key] for key in ("mask", "fragments") if key in options},
    }
    for key, array in arrays.items():
        write_volume(folder / f"{key}.h5", array)
    segment(**options | {key: folder / f"{key}.h5" for key in arrays}, output=folder / "l.npy", block=block)
    return read_volume(folder / "l.npy")


@st.composite
def jobs(draw):
    """Affinities that are longer than a block's context on one axis, a block, and any options."""
    rng = np.random.default_rng(draw(seeds))
    shape = rng.permutation([rng.integers(1, 8), rng.integers(2, 14), rng.integers(45, 70)])
    block = [-(-size // rng.integers(1, 4)) for size in shape]
    block[shape.argmax()] = rng.integers(9, 30)
    offsets = [NEAREST, LONG, FORWARD, NEAREST[1:]][rng.integers(4)]
    levels = blurred(
        affinities_from_labels(cells(shape, rng.integers(6, 16), rng.integers(99)), offsets=offsets),
        noise=rng.choice([0.05, 0.5]),
    )
    method = rng.choice([*EXACT, "agglomerate"]).item()
    options = {"offsets": offsets, "method": method, "threshold": rng.choice([0.6, 0.8, 0.9]).item()}
    extras = {
        "mask": cells(shape, 5, rng.integers(99)) > 2,
        "min_size": int(rng.integers(2, 30)),
        "singletons": "background",
        "voxel_size": rng.permutation([4, 5, 30]).tolist(),
    }
    if method == "agglomerate":
        options["favour_small"] = [None, 0, 5][rng.integers(3)]
        extras |= {"quantile": 0.4, "long_range": True}
    if method == "agglomerate" and rng.random() < 0.3:
        options["fragments"] = (cells(shape, 40, 1) % 30).astype(np.uint64) * np.uint64(2**59 + 1)
    elif method != "components":
        extras["fragments_per_section"] = True
    options |= {key: value for key, value in extras.items() if rng.random() < 0.4}
    return levels / np.float32(255) if rng.random() < 0.3 else levels, block, options


@settings(max_examples=24)
@given(jobs())
def test_any_blocks_give_the_labels_of_the_whole_with_any_options(tmp_path_factory, job):
    affinities, block, options = job
    labels = in_blocks(tmp_path_factory.mktemp("job"), block, affinities, **options)
    np.testing.assert_array_equal(labels, segment(affinities, **options))


@pytest.mark.parametrize("axis", range(3))
def test_the_context_covers_the_farthest_boundary_that_counts(tmp_path, monkeypatch, axis):
    """Specks of boundary in flat affinities, so that only distances shape the fragments."""
    shape, block = np.roll((3, 4, 400), axis), np.roll((3, 4, 23), axis)
    levels = np.full((3, *shape), 250, np.uint8)
    np.moveaxis(levels, 1 + shape.argmax(), 0)[np.cumsum(np.arange(27, 39))] = 0
    options = {"method": "watershed", "threshold": 1}
    whole = segment(levels, **options)
    np.testing.assert_array_equal(in_blocks(tmp_path, block, levels, **options), whole)
    monkeypatch.setattr(Source, "context", (12, 12, 12))
    assert (in_blocks(tmp_path, block, levels, overwrite=True, **options, min_size=1) != whole).any()


def spiral(shape):
    """One path that winds through every section, with another object in the gaps."""
    labels = np.full(shape, 2, np.uint8)
    labels[::2, ::2] = 1
    labels[::2, 1::4, -1] = labels[::2, 3::4, 0] = 1
    labels[1::4, (shape[1] - 1) // 2 * 2, 0] = labels[3::4, 0, 0] = 1
    return labels


@pytest.mark.parametrize(("shape", "block"), [((7, 9, 8), 4), ((3, 5, 1), 4), ((1, 3, 5), 4), ((2, 3, 3), 1)])
@pytest.mark.parametrize("method", EXACT)
def test_a_spiral_through_every_face_stays_whole(tmp_path, method, shape, block):
    truth = spiral(shape)
    affinities = affinities_from_labels(truth)
    labels = in_blocks(tmp_path, block, affinities, method=method)
    np.testing.assert_array_equal(labels, segment(affinities, method=method))
    assert ndimage.label(truth == 1)[1] == 1
    np.testing.assert_array_equal(labels == 1, truth == 1)


def test_a_boundary_map_in_blocks(tmp_path, levels):
    options = {"layout": "boundary", "offsets": LONG, "long_range": True, "threshold": 0.8}
    boundary = 255 - levels[:3].min(axis=0)
    np.testing.assert_array_equal(
        in_blocks(tmp_path, (7, 21, 17), boundary, **options), segment(boundary, **options)
    )


@pytest.mark.parametrize("highest", [1, 2])
def test_bytes_of_0_and_1_are_judged_over_the_whole_volume(tmp_path, highest):
    affinities = affinities_from_labels(cells((6, 8, 9), 4)).astype(np.uint8)
    affinities[2, 5, 1, 8] = highest
    labels = in_blocks(tmp_path, 5, affinities, method="components")
    assert labels.max() == (4 if highest == 1 else labels.size)


def test_nan_is_named_by_its_block_and_its_place_in_the_volume(cli, levels):
    floats = levels / np.float32(255)
    floats[1, 10, 33, 47] = np.nan
    write_volume("nan.h5", floats, offsets=LONG)
    said = cli("segment", "nan.h5", "l.h5", "--block", "12,20,25", "--method", "components", code=2).stderr
    assert "block 3" in said and "z,y,x = 10,33,47" in said


def test_masked_blocks_are_not_read(tmp_path, levels):
    floats, mask = levels / np.float32(255), np.zeros(levels.shape[1:], bool)
    mask[..., :10] = True
    whole = segment(floats, offsets=LONG, mask=mask)
    floats[..., 40:] = np.nan
    np.testing.assert_array_equal(in_blocks(tmp_path, (12, 40, 10), floats, offsets=LONG, mask=mask), whole)


def test_the_saved_graph_and_fragments_do_not_depend_on_the_blocks(cli, levels, tmp_path):
    for name, block in (("one", 50), ("many", "5,17,26")):
        saving = "--save-fragments", f"{name}.h5:/fragments", "--save-graph", f"{name}.csv", "--long-range"
        cli(
            "segment",
            "a.h5",
            f"{name}.h5:/{{threshold}}",
            "--threshold",
            "0.5,0.9",
            "--block",
            block,
            *saving,
        )
    assert (tmp_path / "one.csv").read_text() == (tmp_path / "many.csv").read_text()
    for dataset in ("fragments", "0.5", "0.9"):
        np.testing.assert_array_equal(read_volume(f"one.h5:/{dataset}"), read_volume(f"many.h5:/{dataset}"))
    again = "--fragments", "many.h5:/fragments", "--graph", "many.csv", "--block", "7,30,11"
    cli("segment", *again, "--threshold", 0.95, "--min-size", 50, "r.h5")
    np.testing.assert_array_equal(
        read_volume("r.h5"), segment(levels, offsets=LONG, long_range=True, threshold=0.95, min_size=50)
    )


def test_a_graph_that_is_asked_for_late_is_written(cli, levels, tmp_path):
    for stage in ("fragments", "graph"):
        cli("segment", "a.h5", "l.h5", "--stage", stage)
    cli("segment", "a.h5", "l.h5", "--save-graph", "g.csv")
    cli("segment", "a.h5", "l.h5", "--save-graph", "alone.csv")
    assert (tmp_path / "g.csv").read_text() == (tmp_path / "alone.csv").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.h5", "alone.csv", "g.csv", "l.h5"]


def test_shards_of_each_stage_give_the_same_labels(cli, levels):
    command = "segment", "a.h5", "l_{threshold}.zarr", "--method", "watershed", "--threshold", "0.9,1"
    for stage in ("fragments", "graph", "labels"):
        for shard in (2, 0, 1):
            cli(*command, "--block", "6,20,25", "--shard", f"{shard}/3", "--stage", stage)
    for threshold in (0.9, 1):
        whole = segment(levels, offsets=LONG, method="watershed", threshold=threshold)
        np.testing.assert_array_equal(read_volume(f"l_{threshold}.zarr"), whole)


def test_workers_give_the_same_labels(levels):
    report = segment("a.h5", "l.h5", block=(7, 22, 19), workers=2, min_size=30, threshold=0.9)
    assert report["finished"]
    np.testing.assert_array_equal(
        read_volume("l.h5"), segment(levels, offsets=LONG, min_size=30, threshold=0.9)
    )


@pytest.mark.parametrize("weight", [2**24 - 1, 2**25, 2**32])
def test_sums_beyond_32_bits_stay_exact(tmp_path, monkeypatch, weight):
    """Each edge is made to stand for many: too many once pooled, in one contact, or even to count."""
    fragments = np.array([[[1, 2], [3, 3]]])
    levels = np.zeros((3, 1, 2, 2), np.uint8)
    levels[2, 0, 0, 1], levels[1, 0, 1] = 255, 200
    stored = Joined._renamed

    def weighty(self, task):
        for record, rows, remain in stored(self, task):
            yield record, rows * [1, 1, weight, 1, weight], remain

    monkeypatch.setattr(Joined, "_renamed", weighty)
    assert in_blocks(tmp_path, 1, levels, fragments=fragments, threshold=0.7, favour_small=0).max() == 1


def test_memory_chooses_the_blocks_and_a_graph_beyond_it_is_refused_with_what_it_takes(cli, levels):
    command = "segment", "a.h5", "l.h5", "--method", "components", "--threshold", 1
    said = cli(*command, "--memory", "600K", code=2).stderr
    assert "Segmenting" not in said
    assert re.search(r"in \d+ blocks", cli(*command, *re.search(r"--memory \w+", said)[0].split()).stderr)
    assert read_volume("l.h5").max() == levels[0].size
    assert "at least --memory" in cli("segment", "a.h5", "m.h5", "--memory", "20K", code=2).stderr


def test_a_saved_graph_beyond_the_memory_is_foreseen_and_refused_with_what_it_takes(cli, levels):
    write_volume("f.h5", np.arange(levels[0].size).reshape(levels.shape[1:]) // 5)
    cli("segment", "a.h5", "l.h5", "--fragments", "f.h5", "--save-graph", "g.csv")
    command = "segment", "--fragments", "f.h5", "--graph", "g.csv", "r.h5"
    foreseen = json.loads(cli(*command, "--dry-run", "--json").stdout)["stages"][1]["memory"]
    said = cli(*command, "--memory", "3M", code=2).stderr
    assert foreseen > LIBRARY_BYTES + 100 * int(re.search(r"(\d+) contacts in g.csv", said)[1])
    assert json.loads(cli(*command, "--dry-run", "--json").stdout)["next_stage"] == "graph"
    cli(*command, *re.search(r"--memory \w+", said)[0].split())
    np.testing.assert_array_equal(read_volume("r.h5"), read_volume("l.h5"))


def test_dropping_singletons_keeps_them_out_of_the_graph(cli, levels):
    options = "--method", "components", "--threshold", 1, "--singletons", "background", "--memory", "1400K"
    cli("segment", "a.h5", "l.h5", *options)
    assert not read_volume("l.h5").any()


@given(
    st.tuples(*[st.integers(1, 10**5)] * 3),
    st.tuples(*[st.sampled_from([1, 64, 4096])] * 3),
    st.integers(1, 9),
)
def test_planned_blocks_fit_and_keep_to_the_grain(shape, grain, workers):
    def needs(block):
        return 20 * Box.of(block).grow(18).size

    block = fit_block(shape, grain, (18, 18, 18), needs, 2**30, workers)
    assert needs(block) < 2**30 and Box.of(shape).contains(Box.of(block))
    if needs(np.minimum(grain, shape).tolist()) < 2**29:
        assert all(b % g == 0 or b == s for b, g, s in zip(block, grain, shape, strict=True))


def test_mutex_is_blockwise_only_when_asked_and_then_close(cli, levels):
    command = "segment", "a.h5", "l.h5", "--method", "mutex", "--min-size", 20
    assert "give --block" in cli(*command, "--memory", "6M", code=2).stderr
    assert "approximates" in cli(*command, "--block", "6,20,17").stderr
    whole = segment(levels, offsets=LONG, method="mutex", min_size=20)
    assert whole.max() > 5 and evaluate(read_volume("l.h5"), whole)["voi"] < 0.1
    assert "--overwrite" in cli(*command, "--block", 25, code=2).stderr
    cli(*command, "--overwrite")
    np.testing.assert_array_equal(read_volume("l.h5"), whole)


def test_a_dry_run_plans_a_million_blocks_and_writes_nothing(cli, levels, tmp_path):
    with h5py.File("vast.h5", "w") as file:
        file.create_dataset("main", (3, 10**4, 10**4, 10**4), np.uint8, chunks=(3, 64, 64, 64), fillvalue=200)
        file["main"][0, 0, 0, 0] = 200
    report = json.loads(cli("segment", "vast.h5", "l.zarr", "--block", 100, "--dry-run", "--json").stdout)
    fragments, graph, _ = report["stages"]
    assert fragments["tasks"] == 10**6 and report["hours"] > 1 and report["disk"] > 4 * 10**12
    assert graph["memory"] > 10 * fragments["memory"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.h5", "vast.h5"]


@pytest.mark.parametrize(
    "call",
    [
        lambda levels: segment("a.h5"),
        lambda levels: segment(levels, "l.h5"),
        lambda levels: segment("a.h5", "l.h5", mask=levels[0]),
        lambda levels: segment(levels[:3], workers=2),
        lambda levels: segment(levels[:3], block=8),
    ],
)
def test_arrays_and_files_are_not_mixed(levels, call):
    with pytest.raises(InputError, match="names"):
        call(levels)


def test_a_jobs_threads_can_be_given_up_in_another_thread():
    setting, own = running.using_threads(977), contextvars.Context()
    own.run(setting.__enter__)
    contextvars.Context().run(setting.__exit__, None, None, None)
    assert own.run(running.thread_count) == 977 != running.thread_count()
