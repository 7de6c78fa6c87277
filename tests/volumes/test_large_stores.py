"""A large store has shards, and the workers make its pyramid. Small limits stand in for a large volume."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import zarr
from staged_job import CENTRED, VOLUME, centre

import volnet
from volnet.jobs import copying, finishing
from volnet.jobs.volume_output import VolumeOutput
from volnet.volumes.formats import shards
from volnet.volumes.formats.store_files import files_under, is_chunk_file

SHAPE = (11, 18, 27)


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(shards, "FEW_FILES", 20)
    monkeypatch.setattr(copying, "BLOCK_BYTES", 100)
    monkeypatch.setattr(finishing, "TASK_BYTES", 100)
    monkeypatch.setattr(finishing, "FILES_OF_A_LARGE_STORE", 1)


def chunk_files(store):
    return {key: Path(store, key).read_bytes() for key in files_under(Path(store)) if is_chunk_file(key)}


def by_tensorstore(driver, path):
    return tensorstore.open({"driver": driver, "kvstore": f"file://{Path(path).resolve()}"}).result()


@pytest.mark.parametrize("channels", [(), (3,)])
@pytest.mark.parametrize("name", ["out.zarr", "out.precomputed"])
def test_many_chunks_go_into_few_shards_that_each_have_one_writer(
    small_limits, monkeypatch, ramp, name, channels
):
    np.save("in.npy", values := ramp((*channels, *SHAPE), "uint32") + 1)
    written, write = [], VolumeOutput.write
    monkeypatch.setattr(
        VolumeOutput, "write", lambda *args: written.append(args[0].has_own_files(args[1])) or write(*args)
    )
    foretold = volnet.convert("in.npy", name, chunks=(2, 3, 2), dry_run=True)
    for shard in ("1/2", "0/2"):
        volnet.convert("in.npy", name, chunks=(2, 3, 2), shard=shard)
    assert len(written) > 2 and all(written)
    assert 5 < len(chunk_files(name)) == foretold["files"] <= 20
    np.testing.assert_array_equal(volnet.read_volume(name), values)
    if name == "out.zarr":
        array = zarr.open_group(name, mode="r")["0"]
        assert array.chunks[-3:] == (2, 3, 2) != array.shards[-3:]
        np.testing.assert_array_equal(array, values)
        np.testing.assert_array_equal(by_tensorstore("zarr3", "out.zarr/0").read().result(), values)
    else:
        found = by_tensorstore("neuroglancer_precomputed", name).T.read().result()
        np.testing.assert_array_equal(found.reshape(values.shape), values)


def test_shards_shrink_to_fit_the_memory(small_limits, ramp):
    np.save("in.npy", values := ramp(SHAPE))
    for name, memory in (("large.zarr", None), ("small.zarr", "4K")):
        foretold = volnet.convert("in.npy", name, chunks=2, memory=memory, dry_run=True)
        volnet.convert("in.npy", name, chunks=2, memory=memory)
        np.testing.assert_array_equal(zarr.open_group(name, mode="r")["0"], values)
        assert len(chunk_files(name)) == foretold["files"]
    assert foretold["memory"] <= 4096
    assert len(chunk_files("large.zarr")) < len(chunk_files("small.zarr")) < values.size / 32


@pytest.mark.parametrize(("dtype", "channels"), [("uint8", ()), ("uint64", ()), ("float32", (3,))])
@pytest.mark.parametrize("name", ["out.zarr", "out.precomputed"])
def test_a_teravoxel_has_tens_of_thousands_of_files_at_most(name, dtype, channels):
    zarr.create_array(
        "in.zarr", shape=(*channels, 10**4, 10**4, 10**4), chunks=(*channels, 64, 64, 64), dtype=dtype
    )
    assert 1000 < volnet.convert("in.zarr@sparse", name, memory="8G", dry_run=True)["files"] <= 64_000


@pytest.mark.parametrize("dtype", ["uint8", "uint32"])
def test_a_pyramid_is_the_same_by_steps_of_shards_as_by_one_process(small_limits, monkeypatch, dtype):
    random = np.random.default_rng(0)
    blobs = np.kron(random.integers(1, 10**6, (2, 3, 3)), np.ones((6, 6, 9), int))[:11]
    np.save(
        "in.npy", values := (blobs if dtype == "uint32" else random.integers(0, 255, SHAPE)).astype(dtype)
    )
    options = {"chunks": (2, 3, 2), "pyramid": True}
    volnet.convert("in.npy", "shared.zarr", shard="0/2", **options)
    steps = json.loads(next(Path().glob("shared.zarr.partial/state/plan.json")).read_text())["stages"]
    assert "pyramid-1" in str(steps)
    assert volnet.convert("in.npy", "shared.zarr", shard="1/2", **options)["finished"]
    monkeypatch.setattr(finishing, "TASK_BYTES", 1 << 30)
    volnet.convert("in.npy", "alone.zarr", **options)
    assert chunk_files("shared.zarr") == chunk_files("alone.zarr")
    coarse = zarr.open_group("shared.zarr", mode="r")["1"][:5, :, :13]
    groups = values[:10, :, :26].reshape(5, 2, 9, 2, 13, 2)
    expected = groups[:, 0, :, 0, :, 0] if dtype == "uint32" else groups.mean((1, 3, 5)).round()
    np.testing.assert_array_equal(coarse, expected)


def test_blocks_that_share_files_are_gathered_by_tasks_before_the_pyramid(small_limits, monkeypatch):
    np.save("in.npy", VOLUME)
    monkeypatch.setattr(finishing, "TASK_BYTES", 1)
    monkeypatch.setattr(np, "save", lambda *args, save=np.save: saved.append(args) or save(*args))
    saved, writing = [], {"chunks": (3, 2, 3), "pyramid": True}
    centre("alone.zarr", writing=writing)
    without_blocks = len(saved)
    for shard in ("0/2", "1/2") * 3:
        centre("shared.zarr", shard=shard, writing=writing)
    assert len(saved) > 2 * without_blocks
    np.testing.assert_array_equal(volnet.read_volume("shared.zarr"), CENTRED)
    assert chunk_files("shared.zarr") == chunk_files("alone.zarr")


def test_shards_unpack_sections_and_count_objects_together(small_limits, monkeypatch):
    monkeypatch.setattr(copying, "LARGEST_BLOCK_BYTES", 400)
    monkeypatch.setattr("volnet.jobs.sharing.PART_VOXELS", 500)
    monkeypatch.setattr("volnet.segmentation.dropping._PIECE_VOXELS", 500)
    ids = np.random.default_rng(0).integers(1, 200, SHAPE, np.uint32)
    volnet.write_volume("in.h5", ids, chunks=(1, 18, 27))
    options = {"chunks": (8, 3, 3), "drop_smaller": 27}
    stages = volnet.convert("in.h5", "out.zarr", shard="0/2", **options)["stages"]
    assert [stage["name"] for stage in stages] == ["unpack", "copy"]
    assert len(list(Path().glob("out.zarr.partial/staged/work/objects/0/*.npz"))) == 10
    for shard in ("1/2", "0/2", "1/2"):
        volnet.convert("in.h5", "out.zarr", shard=shard, **options)
    np.testing.assert_array_equal(volnet.read_volume("out.zarr"), ids * (np.bincount(ids.ravel()) >= 27)[ids])
