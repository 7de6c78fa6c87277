"""What `predict` and `infer` do for a large volume. Small limits stand in for one."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import zarr
from inference_samples import chain, conv, interrupt_at_block, save_membrane_finder, save_model, tissue
from killed_copies import assert_alike_after_any_kill

import volnet
from volnet.files.recipe import Recipe, plain
from volnet.inference.empty import is_noise
from volnet.inference.images import statistics
from volnet.inference.images.contrast import reversal
from volnet.inference.images.scaling import measure_scaling, repaired_scaling
from volnet.inference.labels import blocks, slabs
from volnet.jobs import sharing
from volnet.jobs.job import Job
from volnet.jobs.stages import Cost
from volnet.jobs.stores import InFiles
from volnet.spec.normalization import Normalization
from volnet.volumes import ArrayVolume, cutting
from volnet.volumes.formats import shards


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr(slabs, "SLAB_BYTES", 1)
    monkeypatch.setattr(slabs, "_BLOCKS_PER_WORKER", 1)
    monkeypatch.setattr(sharing, "PART_VOXELS", 2000)
    monkeypatch.setattr(statistics, "piece_shape", lambda *args: cutting.piece_shape(*args, 40_000))


def predict(output, **options):
    report = volnet.predict("model", "in.npy", output, **({"engine": "direct"} | options))
    return report if options.get("dry_run") or not report["finished"] else volnet.read_volume(output)


@pytest.fixture
def held(monkeypatch):
    """The bytes of the prediction's files, after each is written."""
    sizes, write = [], InFiles.write

    def measured(*args):
        write(*args)
        sizes.append(
            sum(np.load(path, "r").nbytes for path in Path().glob("*.partial/staged/work/blocks/*/*.npy"))
        )

    monkeypatch.setattr(InFiles, "write", measured)
    return sizes


@pytest.mark.parametrize(
    ("shape", "block", "masked"), [((400, 13, 14), (16, 13, 8), False), ((7, 420, 24), (7, 21, 24), True)]
)
def test_slabs_give_the_same_labels_from_the_scratch_space_that_was_foretold(
    monkeypatch, held, shape, block, masked
):
    save_membrane_finder("model")
    np.save("in.npy", tissue(shape))
    mask = np.zeros(shape, np.uint8)
    mask[:, 50:-70] = 1
    np.save("mask.npy", mask)
    options = {"block": block, "mask": "mask.npy" if masked else None}
    with monkeypatch.context() as patch:  # what the fragments take is a guess from samples
        patch.setattr(blocks, "in_slabs", lambda a, b, *more: slabs.in_slabs(a, replace(b, cost=Cost), *more))
        foretold = predict("out.zarr", dry_run=True, **options)["scratch"]
    labels = predict("out.zarr", **options)
    assert max(held) <= foretold <= max(held) * (1.1 if masked else 1)
    assert max(held) < 0.5 * labels.size * 12
    volnet.infer("model", "in.npy", "affinities.npy", engine="direct", **options)
    volnet.segment("affinities.npy", "whole.npy", mask=options["mask"])
    assert labels.max() > 10
    np.testing.assert_array_equal(labels, volnet.read_volume("whole.npy"))


def test_slabs_resume_after_the_surveyed_blocks_are_gone_and_leave_no_prediction(monkeypatch):
    save_membrane_finder("model")
    np.save("in.npy", tissue((400, 13, 14)))
    whole, block = predict("whole.npy"), (20, 13, 14)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at_block(patch, 15)
        predict("out.zarr", block=block)
    assert not Path("out.zarr.partial/staged/work/blocks/0").exists()
    assert predict("out.zarr", block=block, shard="1/3", stage="predict")["next_stage"] == "graph"
    assert not list(Path().glob("out.zarr.partial/staged/work/blocks/*"))
    assert predict("out.zarr", block=block, shard="0/3", stage="fragments")["next_stage"] == "graph"
    np.testing.assert_array_equal(predict("out.zarr", block=block), whole)


def test_slabs_are_finished_alike_after_a_kill_at_any_rename(tmp_path, monkeypatch):
    monkeypatch.setattr("volnet.jobs.runner.SECONDS_BETWEEN_RECORDS", 0)
    (folder := tmp_path / "unbroken").mkdir()
    monkeypatch.chdir(folder)
    save_membrane_finder("model")
    np.save("in.npy", tissue((100, 13, 14)))
    kills = assert_alike_after_any_kill(
        lambda: predict("out.zarr", block=(25, 13, 14)), lambda: volnet.read_volume("out.zarr").tolist()
    )
    assert kills > 15 and volnet.read_volume("out.zarr").max() > 1


@pytest.mark.parametrize("options", [{"block": (8, 8, 12)}, {"memory": "250K"}])
def test_a_prediction_has_shards_that_its_blocks_fill(monkeypatch, options):
    monkeypatch.setattr(shards, "FEW_FILES", 4)
    save_model("model", chain(conv()))
    np.save("in.npy", tissue((18, 23, 30)))
    report = volnet.infer("model", "in.npy", "out.zarr", chunks=4, engine="direct", dry_run=True, **options)
    volnet.infer("model", "in.npy", "out.zarr", chunks=4, engine="direct", **options)
    array, block = zarr.open_group("out.zarr", mode="r")["0"], report["stages"][0]["block"]
    assert array.shards[0] == 3 and report["stages"][0]["tasks"] > 1
    assert all(b % s == 0 or b == n for b, s, n in zip(block, array.shards[1:], array.shape[1:], strict=True))
    volnet.infer("model", "in.npy", "whole.npy", engine="direct")
    np.testing.assert_allclose(array, volnet.read_volume("whole.npy"), atol=1e-6)


def test_shards_measure_the_image_after_the_plan_and_get_the_bits_of_one_process():
    save_model("model", chain(conv()))
    np.save("in.npy", tissue((18, 23, 30)))
    options = {"engine": "direct", "block": (6, 23, 30)}
    volnet.infer("model", "in.npy", "alone.npy", **options)
    volnet.infer("model", "in.npy", "out.npy", stage="plan", **options)
    assert "scalings" not in json.loads(Path("out.npy.partial/state/plan.json").read_text())["plan"]
    for shard in ("1/2", "0/2"):
        volnet.infer("model", "in.npy", "out.npy", shard=shard, **options)
    np.testing.assert_array_equal(*map(volnet.read_volume, ["out.npy", "alone.npy"]))


def flawed():
    image = (tissue((300, 40, 44)) * np.linspace(1, 0.6, 300)[:, None, None]).astype(np.uint8)
    image[:, :, :9], image[20] = np.random.default_rng(0).integers(0, 3, (300, 40, 9)), 0
    return image


MEASURES = {
    "repaired": lambda volume: repaired_scaling(volume, Normalization(method="volume")),
    "sections": lambda volume: measure_scaling(volume, Normalization(method="section")),
    "percentiles": lambda volume: measure_scaling(
        volume, Normalization(method="percentile", percentiles=(1, 99))
    ),
    "reversal": reversal,
}


@pytest.mark.parametrize("name", MEASURES)
def test_processes_that_measure_together_read_each_part_once_and_agree_with_one(monkeypatch, name):
    monkeypatch.setattr(sharing, "PART_VOXELS", 100_000)
    image, reads = flawed(), []
    volume = ArrayVolume(image)
    monkeypatch.setattr(volume, "read", lambda box, read=volume.read: reads.append(box) or read(box))
    alone, read_alone = plain(MEASURES[name](volume)), len(reads)
    start = threading.Barrier(3)

    def measure(_):
        start.wait()
        return sharing.together(job, "found", lambda: MEASURES[name](volume))

    with Job() as job, ThreadPoolExecutor(3) as pool:
        job.output("out.npy", volume.info, recipe=Recipe("test", 1))
        assert list(pool.map(measure, range(3))) == [alone] * 3
        assert list(job.folder.glob("found/0/1.npz"))
    # The probes for margins are few, and each process reads them.
    assert len(reads) == 2 * read_alone or (name == "repaired" and len(reads) < 3 * read_alone)
    monkeypatch.setattr(sharing, "PART_VOXELS", 1 << 30)
    assert plain(MEASURES[name](volume)) == alone


def test_a_search_together_ends_at_the_first_part_that_settles_it(monkeypatch):
    monkeypatch.setattr("volnet.inference.empty._TILE", (8, 32, 32))
    image = np.random.default_rng(0).normal(100, 5, (160, 32, 32))
    with Job() as job:
        job.output("out.npy", ArrayVolume(image).info, recipe=Recipe("test", 1))
        assert sharing.together(job, "noise", lambda: is_noise(ArrayVolume(image)))
        image[:64, 8:14, 8:14] += 100
        assert not sharing.together(job, "objects", lambda: is_noise(ArrayVolume(image)))
        assert (
            len(list(job.folder.glob("objects/0/*.npz"))) < len(list(job.folder.glob("noise/0/*.npz"))) == 20
        )
