"""Any command can be repeated: fingerprints, staging, locks, and kills at every step."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from volumes.listing import entries
from volumes.outputs import open_output

import volnet
from volnet import InputError, read_volume, write_volume
from volnet.geometry import Box
from volnet.jobs import copying
from volnet.volumes import VolumeInfo, WriteOptions, open_volume, source

NAMES = [
    "o.h5",
    "o.raw",
    "o.npy",
    "o.zarr",
    "o.zarr/a/b",
    "o.n5/a",
    "o.precomputed",
    "o.tif",
    "o.mrc",
    "o.nii.gz",
    "o/",
    "o/*.png",
]
INFO = VolumeInfo((5, 6, 7), "uint16")
FRONT, BACK = Box((0, 0, 0), (2, 6, 7)), Box((2, 0, 0), (5, 6, 7))


def stamps():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(params=["by content", "by time"])
def small_or_large(request, monkeypatch):
    """A large volume is known by its files' times, and a small one by its voxels."""
    if request.param == "by time":
        monkeypatch.setattr(source, "DIGESTED_BYTES", 0)


@pytest.mark.parametrize("name", NAMES)
def test_a_finished_output_is_kept_and_another_is_refused(cli, refused, ramp, name):
    name = f"new/folders/{name}"
    np.save("in.npy", ramp())
    cli("convert", "in.npy", name)
    before = stamps()
    assert "already finished" in cli("convert", "in.npy", name).stderr
    assert "--overwrite" in refused("convert", "in.npy", name, "--region", "0:2,:,:")
    assert stamps() == before
    cli("convert", "in.npy", name, "--region", "0:2,:,:", "--overwrite")
    np.testing.assert_array_equal(read_volume(name), ramp()[:2])


@pytest.mark.parametrize("name", ["in.h5", "in.raw", "in.zarr", "in.tif", "in/"])
def test_an_input_rewritten_in_place_is_noticed(cli, refused, ramp, small_or_large, name):
    write_volume(name, ramp())
    for path in stamps():
        os.utime(path, (1e9, 1e9))
    cli("convert", name, "out.h5")
    cli("convert", name, "out.h5")
    if name == "in.h5":
        with h5py.File(name, "r+") as file:
            file["main"][3, 3, 3] += 1
    else:
        write_volume(name, ramp() + 1, overwrite=True)
    assert "other inputs" in refused("convert", name, "out.h5")


@pytest.mark.parametrize("extra", [[], ["--in-place"]])
@pytest.mark.parametrize("name", ["em.h5:/raw", "em.h5"])
def test_an_output_beside_its_input_can_be_repeated(cli, refused, ramp, small_or_large, name, extra):
    with h5py.File("em.h5", "w") as file:
        file["raw"] = ramp()
        file.attrs["credit"] = "ours"
    Path("em.h5").chmod(0o640)
    os.utime("em.h5", (1e9, 1e9))
    command = ("convert", name, "em.h5:/made/copy", "--dtype", "float32", *extra)
    cli(*command)
    assert "already finished" in cli(*command).stderr
    cli("convert", "em.h5:/made/copy", "em.h5:/made/again", *extra)
    for repeated in (("em.h5:/raw", *command[2:]), ("em.h5:/made/copy", "em.h5:/made/again")):
        assert "already finished" in cli("convert", *repeated).stderr
    assert (entries(), Path("em.h5").stat().st_mode & 0o777) == (["em.h5"], 0o640)
    with h5py.File("em.h5", "r+") as file:
        assert (file.attrs["credit"], list(file["made"])) == ("ours", ["again", "copy"])
        np.testing.assert_array_equal(file["raw"], file["made/again"])
        file["raw"][0, 0, 0] = 9
    assert "other inputs" in refused("convert", "em.h5:/raw", *command[2:])


def test_an_output_in_its_inputs_store_can_be_repeated(cli, ramp, small_or_large):
    write_volume("em.zarr/raw", ramp())
    write_volume("image.zarr", ramp())
    for pair in (("em.zarr", "em.zarr/copy"), ("image.zarr", "image.zarr/labels/copy")):
        cli("convert", *pair)
        assert "already finished" in cli("convert", *pair).stderr


def test_a_moved_input_or_a_new_sibling_changes_nothing(cli, ramp):
    write_volume("in.h5:/raw", ramp())
    cli("convert", "in.h5:/raw", "out.zarr")
    with h5py.File(shutil.copy("in.h5", "moved.h5"), "r+") as file:
        file["notes"] = [1, 2, 3]
    assert "already finished" in cli("convert", "moved.h5:/raw", "out.zarr").stderr


@pytest.mark.parametrize("name", NAMES)
def test_an_output_that_is_the_input_is_refused(refused, ramp, name):
    write_volume(name, ramp())
    assert "also the input" in refused("convert", name, f"{Path.cwd()}/./{name}", "--overwrite")


def test_overwrite_replaces_only_the_named_array(cli, refused, ramp):
    for name in ("in.npy", "s.zarr/a", "s.zarr/b", "f.h5:/g/a", "slices/"):
        write_volume(name, ramp() + (name != "in.npy"))
    Path("slices/notes.txt").write_text("mine")
    assert "other data" in refused("convert", "in.npy", "s.zarr", "--overwrite")
    assert "is a group" in refused("convert", "in.npy", "f.h5:/g", "--overwrite")
    assert "is a dataset" in refused("convert", "in.npy", "f.h5:/g/a/b", "--overwrite")
    assert "inside the array" in refused("convert", "in.npy", "s.zarr/a/0/x", "--overwrite")
    cli("convert", "in.npy", "s.zarr/a", "--overwrite")
    cli("convert", "in.npy", "slices", "--overwrite")
    np.testing.assert_array_equal(read_volume("s.zarr/b"), read_volume("s.zarr/a") + 1)
    assert Path("slices/notes.txt").read_text() == "mine"


def test_a_file_that_volnet_did_not_write_is_kept(refused, ramp):
    np.save("in.npy", ramp())
    for name in ("o.h5", "o.raw", "o.tif"):
        Path(name).write_text("a year's work")
        assert "already exists" in refused("convert", "in.npy", name)
        assert Path(name).read_text() == "a year's work"


def test_an_unwritable_output_is_refused_before_any_work(refused, ramp):
    np.save("in.npy", ramp())
    assert "cannot be written" in refused("convert", "in.npy", "in.npy/deeper/out.h5")
    assert "inside the output" in refused("convert", "in.npy", "o.zarr", "--scratch", "o.zarr/tmp")
    assert "names no format" in refused("convert", "in.npy", "out.czi")
    assert "--pyramid does not apply" in refused("convert", "in.npy", "out.h5", "--pyramid")
    assert "cannot hold uint64" in refused("convert", "in.npy", "out.mrc", "--dtype", "uint64")
    with (
        pytest.raises(InputError, match="free"),
        open_output("o.h5", VolumeInfo((10**6,) * 3, "u1"), fingerprint=""),
    ):
        pass
    assert entries() == ["in.npy"]


@pytest.mark.parametrize("scratch", [None, "fast"])
@pytest.mark.parametrize("name", NAMES)
def test_an_unfinished_output_is_resumed_and_is_no_input(describe, refused, ramp, name, scratch):
    with open_output(name, INFO, fingerprint="a", options=WriteOptions(scratch=scratch)) as output:
        output.write(FRONT, ramp()[:2])
        (output.state_folder / "ledger").touch()
        output.flush(0.4)
    assert "40% of it" in refused("convert", name, "other.npy")
    assert (describe(name)["finished"], describe(name)["done"]) == (False, 0.4)
    with pytest.raises(InputError, match="unfinished"), open_output(name, INFO, fingerprint="b"):
        pass
    with open_output(name, INFO, fingerprint="a") as output:
        assert entries(output.state_folder) == ["ledger"]
        output.write(BACK, ramp()[2:])
        output.commit()
    np.testing.assert_array_equal(read_volume(name), ramp())
    assert not list(Path().glob("*.partial*")) + list(Path().glob("fast/*"))


@pytest.mark.parametrize("name", NAMES)
def test_the_old_output_stays_until_the_new_one_is_whole(ramp, name, caplog):
    write_volume(name, ramp())
    for fingerprint in "ab":
        with open_output(name, INFO, fingerprint=fingerprint, options=WriteOptions(overwrite=True)) as output:
            assert not entries(output.state_folder)
            assert not output.writer.read(FRONT).any()
            (output.state_folder / "ledger").touch()
            output.write(FRONT, ramp()[:2] + 1)
            output.flush(0.4)
    np.testing.assert_array_equal(read_volume(name), ramp())
    assert "unfinished replacement" in caplog.text


def test_two_jobs_lock_each_other_out_of_one_array_but_not_of_one_file(refused, cli, ramp):
    np.save("in.npy", ramp())
    with open_output("o.h5", INFO, fingerprint="") as output:
        assert "another job" in refused("convert", "in.npy", "./o.h5:/main", "--overwrite")
        cli("convert", "in.npy", "o.h5:/other")
        output.write(INFO.box, ramp() + 1)
        output.commit()
    np.testing.assert_array_equal(read_volume("o.h5:/main"), read_volume("o.h5:/other") + 1)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("name", ["o.h5", "o.h5:/second", "o.raw", "o.zarr", "o/"])
def test_a_stop_at_any_rename_leaves_the_old_or_the_new_and_can_be_finished(ramp, monkeypatch, name):
    old, new = ramp((2, 3, 4)), ramp((3, 2, 4), "int16") - 5
    write_volume("o.h5:/main", old)
    for survived in itertools.count():
        write_volume(name, old, overwrite=True)
        renames = itertools.count()

        def dying(rename, survived=survived, renames=renames):
            def wrapped(*args):
                if next(renames) >= survived:
                    raise Killed
                return rename(*args)

            return wrapped

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", dying(Path.replace))
            patch.setattr(Path, "rename", dying(Path.rename))
            try:
                write_volume(name, new, overwrite=True)
                break
            except Killed:
                pass
        try:
            assert any(np.array_equal(read_volume(name), whole) for whole in (old, new))
        except InputError as error:
            assert "unfinished" in str(error)
        write_volume(name, new, overwrite=True)
        np.testing.assert_array_equal(read_volume(name), new)
    assert survived >= 3


def test_a_repeat_deletes_the_staged_blocks_that_a_kill_left_beside_a_finished_output(ramp, monkeypatch):
    def write():
        with open_output("o.h5", INFO, fingerprint="", options=WriteOptions(scratch="fast")) as output:
            if not output.finished:
                output.write(INFO.box, ramp())
                monkeypatch.setattr(shutil, "rmtree", lambda *args, **options: None)
                output.commit()
                monkeypatch.setattr(shutil, "rmtree", rmtree)

    rmtree = shutil.rmtree
    write()
    assert "o.h5.partial" in entries() and entries("fast")
    write()
    assert entries() == ["fast", "o.h5"] and not entries("fast")


def test_other_datasets_survive_a_kill_while_hdf5_is_open(ramp):
    write_volume("em.h5:/raw", ramp())
    before = Path("em.h5").read_bytes()
    script = (
        "import os, signal, volnet\n"
        "def progress(update):\n"
        "    if update.task == 'Packing': os.kill(os.getpid(), signal.SIGKILL)\n"
        "volnet.convert('em.h5:/raw', 'em.h5:/copy', progress=progress)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert Path("em.h5").read_bytes() == before
    volnet.convert("em.h5:/raw", "em.h5:/copy")
    np.testing.assert_array_equal(read_volume("em.h5:/copy"), ramp())
    assert entries() == ["em.h5"]


def test_an_interrupted_convert_skips_its_finished_blocks(cli, ramp, monkeypatch):
    monkeypatch.setattr(copying, "BLOCK_BYTES", 6 * 7 * 2)
    np.save("in.npy", ramp())

    def stop(update):
        if update.done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        volnet.convert("in.npy", "out.h5", progress=stop)
    assert "Resuming: 3 of 5" in cli("convert", "in.npy", "out.h5").stderr
    np.testing.assert_array_equal(read_volume("out.h5"), ramp())


def test_a_stale_sidecar_is_noticed(ramp, caplog):
    write_volume("v.raw", ramp(dtype="int32"), voxel_size=4)
    for ending in ("", ".size", ".json"):
        shutil.copyfile(f"v.raw{ending}", f"copy.raw{ending}")
    assert read_volume("copy.raw").dtype == np.int32
    ramp(dtype="float32").tofile("v.raw")
    with open_volume("v.raw") as volume:
        assert (volume.info.dtype, volume.info.voxel_size) == (np.float32, None)
    assert "stale" in caplog.text


def test_newer_formats_are_refused_by_name(refused, ramp):
    write_volume("v.raw", ramp())
    with open_output("o.h5", INFO, fingerprint="") as output:
        output.write(FRONT, ramp()[:2])
        output.flush(0.4)
    for name, path in (("v.raw", Path("v.raw.json")), ("o.h5", Path("o.h5.partial/job.json"))):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 9}))
        assert "version 9" in refused("describe", name)


@pytest.mark.parametrize("lost", [1, 3])
@pytest.mark.parametrize("name", ["o.zarr", "o.zarr --zarr-format 2", "o.n5", "o.precomputed"])
def test_a_store_that_has_lost_chunks_is_not_finished(cli, refused, ramp, name, lost):
    np.save("in.npy", ramp())
    command = ("convert", "in.npy", *name.split(), "--chunks", "2,6,7")
    cli(*command)
    chunks = sorted(path for path in stamps() if path.name[0].isdigit())
    assert len(chunks) == 3
    for path in chunks[:lost]:
        path.unlink()
    assert "--overwrite" in refused(*command)
    cli(*command, "--overwrite")
    assert "already finished" in cli(*command).stderr
    np.testing.assert_array_equal(read_volume(command[2]), ramp())


def test_a_store_of_zeros_has_lost_nothing(cli):
    np.save("in.npy", np.zeros((2, 3, 4), np.uint8))
    cli("convert", "in.npy", "o.zarr")
    assert "already finished" in cli("convert", "in.npy", "o.zarr").stderr


def test_naming_a_dataset_never_replaces_a_whole_file(refused, ramp):
    np.save("in.npy", ramp())
    Path("notes.h5").write_text("mine")
    for dataset in ("x", "main"):
        assert "not an HDF5 file" in refused("convert", "in.npy", f"notes.h5:/{dataset}", "--overwrite")
    assert Path("notes.h5").read_text() == "mine"


def test_affinities_keep_their_meaning_in_a_format_without_uint8(cli, ramp):
    affinities = ramp((3, 5, 6, 7), "uint8")
    write_volume("a.h5", affinities, offsets=-np.eye(3, dtype=int))
    cli("convert", "a.h5", "a.mrc")
    np.testing.assert_array_equal(read_volume("a.mrc"), affinities / np.float32(255))
    cli("convert", "a.mrc", "back.h5", "--dtype", "uint8")
    np.testing.assert_array_equal(read_volume("back.h5"), affinities)
