"""`mesh` and `skeletonize` as jobs."""

import json
import sys

import numpy as np
import pytest
from shape_samples import blobs, files_in

import volnet
from volnet.objects.skeletons.files import read_skeletons

BOTH = pytest.mark.parametrize("command", ["mesh", "skeletonize"])


@pytest.fixture(autouse=True)
def labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("volnet.objects.meshes.mesher.CELL", 16)
    monkeypatch.setattr("volnet.objects.skeletons.tracer.CELL_BRICKS", 8)
    volnet.write_volume("labels.h5", labels := blobs((26, 30, 50), 0, 3), voxel_size=8)
    return labels


@BOTH
@pytest.mark.parametrize("format", [(), ("--format", "precomputed")])
def test_blocks_threads_and_shards_change_no_byte(cli, tmp_path, monkeypatch, command, format):
    monkeypatch.setattr("volnet.objects.shapes._SHARD_VOXELS", 10_000)
    cli(command, "labels.h5", "whole", *format, "--threads", 1)
    monkeypatch.setattr("volnet.objects.shapes._GROUP_BYTES", 3000)
    cli(command, "labels.h5", "blocks", *format, "--block", "40,7,30", "--threads", 3, "--memory", "400M")
    for turn in range(12):
        shard = "--shard", f"{turn % 2}/2", "--block", "1,40,1", "--json"
        if json.loads(cli(command, "labels.h5", "shards", *format, *shard).stdout)["finished"]:
            break
    assert turn > 3
    assert (
        files_in(tmp_path / "whole") == files_in(tmp_path / "blocks") == files_in(tmp_path / "shards") != {}
    )


@BOTH
def test_workers_change_no_byte(cli, tmp_path, monkeypatch, command):
    monkeypatch.undo()  # which the workers would not see
    volnet.write_volume(name := tmp_path / "long.h5", blobs((5, 8, 300), 1))
    cli(command, name, tmp_path / "one")
    cli(command, name, tmp_path / "two", "--workers", 2, "--block", 100)
    assert files_in(tmp_path / "one") == files_in(tmp_path / "two") != {}


@BOTH
def test_an_interrupted_job_is_finished_and_a_finished_one_kept(cli, tmp_path, command):
    def interrupt(update):
        if update.task in ("Meshing", "Tracing") and update.done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        getattr(volnet, command)("labels.h5", "out", block=1, progress=interrupt)
    assert not (tmp_path / "out").exists()
    assert "Resuming" in cli(command, "labels.h5", "out").stderr
    assert "already finished" in cli(command, "labels.h5", "out").stderr
    cli(command, "labels.h5", "straight")
    assert files_in(tmp_path / "out") == files_in(tmp_path / "straight")


@BOTH
def test_ids_choose_objects_and_overwrite_replaces_only_our_files(cli, tmp_path, command):
    cli(command, "labels.h5", "out")
    everything = files_in(tmp_path / "out")
    (tmp_path / "out/notes.txt").write_bytes(b"mine")
    assert "another ids" in cli(command, "labels.h5", "out", "--ids", "2,3,77", code=2).stderr
    assert "has no object 77" in cli(command, "labels.h5", "out", "--ids", "2,3,77", "--overwrite").stderr
    chosen = {name: content for name, content in everything.items() if name[0] in "23"}
    assert files_in(tmp_path / "out") == chosen | {"notes.txt": b"mine"}
    assert "has no object 77" in cli(command, "labels.h5", "none", "--ids", "77", code=2).stderr
    cli(command, "labels.h5", "none", "--ids", "1")


def test_a_region_stays_where_it_was_and_without_a_voxel_size_lengths_are_voxels(tmp_path):
    labels = np.zeros((9, 9, 9), np.int64)
    labels[4, 5, 6] = -7
    np.save("speck.npy", labels)
    volnet.skeletonize("speck.npy", "out", region="2:,3:,1:", trust_labels=True)
    assert "are in voxels" in (tmp_path / "out/-7.swc").read_text()
    assert dict(read_skeletons(tmp_path / "out"))["-7"].vertices.tolist() == [[4.5, 5.5, 6.5]]


@BOTH
@pytest.mark.parametrize(("name", "files"), [("out", []), ("out.precomputed", ["info"])])
def test_a_volume_without_objects(tmp_path, command, name, files):
    np.save("empty.npy", np.zeros((20, 3, 30), np.uint32))
    assert getattr(volnet, command)("empty.npy", name)["finished"]
    assert list(files_in(tmp_path / name)) == files


def test_many_small_objects_take_no_file_each(tmp_path):
    np.save("many.npy", np.arange(600, dtype=np.uint32).reshape(6, 10, 10))
    volnet.skeletonize("many.npy", "out.precomputed")
    assert sorted(files_in(tmp_path / "out.precomputed")) == ["0.shard", "info"]
    assert [name for name, _ in read_skeletons(tmp_path / "out.precomputed")] == [*map(str, range(1, 600))]


def test_refusals_come_before_any_work(cli, tmp_path, monkeypatch):
    assert "Give cell --format obj" in cli("mesh", "labels.h5", "cell.obj", code=2).stderr
    assert "Give at least --memory" in cli("skeletonize", "labels.h5", "out", "--memory", "1M", code=2).stderr
    monkeypatch.setitem(sys.modules, "DracoPy", None)
    assert "[formats]" in cli("mesh", "labels.h5", "out.precomputed", code=2).stderr
    assert "blocks" in cli("mesh", "labels.h5", "out", "--dry-run").stdout
    assert [path.name for path in tmp_path.iterdir()] == ["labels.h5"]


@BOTH
def test_torch_is_not_needed(imports_torch, tmp_path, command):
    assert not imports_torch(command, tmp_path / "labels.h5", tmp_path / "out")
