"""volnet replaces only what it wrote, or the one file or array that was named, and never an input."""

import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from volumes.listing import entries
from volumes.outputs import open_output

import volnet
from volnet import InputError, read_volume, write_volume
from volnet.files.output_file import OutputFile
from volnet.files.recipe import Recipe, Stamp, fingerprint
from volnet.volumes import VolumeInfo, WriteOptions, source
from volnet.volumes.inputs import input_paths

INFO = VolumeInfo((5, 6, 7), "uint16")
NAMES = ["o.h5", "o.raw", "o.npy", "o.zarr", "o.n5/a", "o.precomputed", "o.tif", "o/", "o/*.png"]


@pytest.fixture(autouse=True)
def image(in_scratch, ramp):
    np.save("in.npy", ramp())


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def harmless(refused):
    """The message of a command that is refused despite --overwrite, and changes nothing."""

    def run(*command):
        before = contents()
        message = refused(*command, "--overwrite")
        assert contents() == before
        return message

    return run


def put(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


# The user's files in and beside an output.


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("o.zarr", "o.zarr/notes.txt"),
        ("o.zarr", "o.zarr/0/c/notes.txt"),
        ("o.zarr", "o.zarr/info"),
        ("o.n5/a", "o.n5/a/notes.txt"),
        ("o.precomputed", "o.precomputed/mesh/1"),
        ("o/", "o/figure_2.png"),
        ("o/", "o/0001.tif"),
        ("o/*.png", "o/0009.png"),
    ],
)
def test_a_file_of_the_users_in_an_output_is_kept(cli, harmless, ramp, name, theirs):
    write_volume(name, ramp() + 1)
    put(theirs)
    assert Path(theirs).name in harmless("convert", "in.npy", name)
    Path(theirs).unlink()
    cli("convert", "in.npy", name, "--overwrite")
    np.testing.assert_array_equal(read_volume(name), ramp())


@pytest.mark.parametrize("version", [2, 3])
def test_the_users_attributes_are_kept_and_their_plain_array_can_be_replaced(cli, harmless, ramp, version):
    group = zarr.open_group("s.zarr", mode="w", zarr_format=version)
    group.create_group("empty", attributes={"stain": "osmium"})
    group.create_array("noted", data=ramp() + 1, attributes={"stain": "osmium"})
    group.create_array("plain", data=ramp() + 1, chunks=(2, 3, 4), attributes={"resolution": [4, 4, 4]})
    write_volume("s.zarr/ours", ramp() + 1)
    zarr.open_array("s.zarr/ours/0").attrs["stain"] = "osmium"
    for name in ("empty", "noted", "ours"):
        assert '"stain"' in harmless("convert", "in.npy", f"s.zarr/{name}")
    assert "inside the array" in harmless("convert", "in.npy", "s.zarr/ours/0")
    cli("convert", "in.npy", "s.zarr/plain", "--overwrite")
    np.testing.assert_array_equal(read_volume("s.zarr/plain"), ramp())


def test_only_volnets_own_slices_go(cli, harmless, ramp):
    write_volume("o/", ramp((7, 6, 7)))
    tifffile.imwrite("o/overview.tif", ramp()[0])
    shutil.copy("o/0003.tif", "o/0003 best.tif")
    assert "0003 best.tif" in harmless("convert", "in.npy", "o/")
    Path("o/0003 best.tif").unlink()
    cli("convert", "in.npy", "o/", "--overwrite")
    assert entries("o") == [*(f"000{z}.tif" for z in range(5)), "overview.tif", "volnet.json"]
    put("p/volnet.json", '{"learning_rate": 1}')
    assert "volnet.json" in harmless("convert", "in.npy", "p/")


def test_slices_of_the_first_release_are_known_by_their_listing(cli, ramp):
    write_volume("o/", ramp())
    for z, section in enumerate(ramp()):
        tifffile.imwrite(f"o/000{z}.tif", section)
    listing = fingerprint([(path.name, path.stat().st_size) for path in sorted(Path("o").glob("*.tif"))])
    put("o/volnet.json", json.dumps({"version": 1, "fingerprint": "f", "listing": listing}))
    cli("convert", "in.npy", "o/", "--region", "1:3,:,:", "--overwrite")
    np.testing.assert_array_equal(read_volume("o/"), ramp()[1:3])


def test_two_series_in_one_folder_each_keep_their_record(cli, describe):
    commands = [("convert", "in.npy", f"o/{name}_*.tif", "--voxel-size", size) for name, size in ("a4", "b8")]
    for command in commands:
        cli(*command)
    assert all("already finished" in cli(*command).stderr for command in commands)
    assert describe("o/a_*.tif")["voxel_size"] == [4, 4, 4]


@pytest.mark.parametrize("name", ["o.h5", "o.npy", "o.mrc", "o.zarr"])
def test_the_users_files_beside_an_output_are_kept(cli, describe, name):
    for ending in (".partial/state/notes", ".partial/job.json", ".lock", ".partial.lock", ".json"):
        put(name + ending, '{"tool": "volnet"}')
    before, command = contents(), ("convert", "in.npy", name, "--voxel-size", 4)
    cli(*command)
    assert "already finished" in cli(*command).stderr
    cli(*command, "--overwrite")
    assert before.items() <= contents().items()
    assert describe(name)["voxel_size"] == [4, 4, 4]
    assert not list(Path().glob("*volnet-*"))


def test_a_job_beside_the_users_partial_is_resumed_and_leaves_what_was_put_in_it(refused, ramp):
    put("o.h5.partial")
    with open_output("o.h5", INFO, fingerprint="") as output:
        output.write(INFO.box, ramp())
        output.flush(0.5)
    assert "50%" in refused("convert", "o.h5", "p.h5")
    put(output.folder / "slurm.out")
    with open_output("o.h5", INFO, fingerprint="") as output:
        output.commit()
    np.testing.assert_array_equal(read_volume("o.h5"), ramp())
    assert (Path("o.h5.partial").read_text(), entries(output.folder)) == ("mine", ["slurm.out"])


def test_a_size_file_goes_only_with_its_tensor(cli, harmless, ramp):
    put("o.raw.size", "12 bytes big")
    assert "o.raw.size" in harmless("convert", "in.npy", "o.raw")
    Path("o.raw.size").unlink()
    cli("convert", "in.npy", "o.raw")
    Path("o.raw").unlink()
    cli("convert", "in.npy", "o.raw", "--region", "0:2,:,:")
    np.testing.assert_array_equal(read_volume("o.raw"), ramp()[:2])


def test_the_demo_replaces_nothing_that_the_user_did_not_name(harmless):
    for name in ("result.png", "segments.h5"):
        put(f"{name[0]}/{name}")
        assert name in harmless("demo", name[0])


# Every way to an input.


@pytest.fixture
def linked(ramp):
    with h5py.File("em.h5", "w") as file:
        file["group/raw"] = ramp()
        file["soft"], file["hard"] = h5py.SoftLink("/group/raw"), file["group/raw"]
        file["alias"] = h5py.SoftLink("/group")
    layout = h5py.VirtualLayout(INFO.shape, INFO.dtype)
    layout[:] = h5py.VirtualSource("em.h5", "/group/raw", INFO.shape)
    ramp().tofile("voxels.bin")
    with h5py.File("other.h5", "w") as file:
        file["link"], file["far"] = h5py.ExternalLink("em.h5", "/soft"), h5py.ExternalLink("em.h5", "/group")
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("outside", INFO.shape, INFO.dtype, external=[("voxels.bin", 0, INFO.nbytes)])
    Path("symbolic.h5").symlink_to("em.h5")
    os.link("em.h5", "twin.h5")


def test_an_hdf5_input_is_known_by_any_link(cli, harmless, linked, ramp):
    ways = ["em.h5:/group/raw", "em.h5:/soft", "em.h5:/hard", "em.h5:/alias/raw", "other.h5:/link"]
    ways += ["other.h5:/far/raw", "symbolic.h5:/soft", "twin.h5:/group/raw"]
    for way in ways[1:]:
        assert "also the input" in harmless("convert", way, ways[0])
        assert "also the input" in harmless("convert", ways[0], way)
    assert "also the input" in harmless("convert", "other.h5:/virtual", ways[0])
    assert "also the input" in harmless("convert", "other.h5:/outside", "voxels.bin")
    assert "link into em.h5" in harmless("convert", "in.npy", "other.h5:/far/new")
    cli("convert", "other.h5:/link", "em.h5:/group/new")
    np.testing.assert_array_equal(read_volume("em.h5:/alias/new"), ramp())


def test_other_inputs_are_known_by_any_path(harmless, ramp):
    for name in ("em.zarr/raw", "em.n5/raw", "slices/"):
        write_volume(name, ramp())
    Path("link.h5").symlink_to("in.npy")
    os.link("in.npy", "twin.npy")
    Path("link.zarr").symlink_to("em.zarr/raw")
    Path("picked").mkdir()
    for z in range(3):
        Path(f"picked/{z}.tif").symlink_to(f"../slices/000{z}.tif")
    for pair in (
        "in.npy link.h5",
        "in.npy twin.npy",
        "in.npy slices/../in.npy",
        "em.zarr/raw link.zarr",
        "em.zarr/raw em.zarr",
        "em.zarr/raw/0 em.zarr/raw",
        "em.n5/raw em.n5/raw/0/out.h5",
        "slices slices/0002.tif",
        "picked slices/",
    ):
        assert "also the input" in harmless("convert", *pair.split()), pair


def test_a_volume_that_only_gives_the_region_is_an_input_too(ramp):
    write_volume("box.h5", ramp())
    options = WriteOptions(overwrite=True)
    with (
        pytest.raises(InputError, match="also the input"),
        open_output("box.h5", INFO, fingerprint="", protected=["box.h5"], options=options),
    ):
        pass


def test_a_plain_file_is_no_input_nor_a_part_of_one(linked, ramp):
    for name in ("v.raw", "em.zarr", "slices/*.png"):
        write_volume(name, ramp())
    inputs = input_paths(["v.raw", "em.zarr", "slices", "other.h5:/virtual", None])
    for name in ("v.raw.size", "v.raw.json", "em.zarr/zarr.json", "slices/0001.png", "twin.h5", "other.h5"):
        with pytest.raises(InputError, match="the input"):
            OutputFile(Path(name), inputs=inputs, overwrite=True)
    put("slices/look.png")
    OutputFile(Path("slices/look.png"), inputs=input_paths(["slices"]), overwrite=True).save(b"new")
    assert Path("slices/look.png").read_text() == "new"


def test_no_command_writes_a_plain_file_over_its_input(harmless):
    for name in ("a.yaml", "a.png", "a.html"):
        Path(name).symlink_to("in.npy")
    for command in (
        "init in.npy in.npy --out a.yaml",
        "view in.npy --png a.png",
        "evaluate in.npy in.npy --report a.html",
    ):
        assert "also the input" in harmless(*command.split())


# The moment of publishing.


def test_a_plain_file_is_judged_again_when_it_is_saved():
    target = OutputFile(Path("spec.yaml"), inputs=(), overwrite=False)
    put("spec.yaml")
    with pytest.raises(InputError, match="--overwrite"):
        target.save(b"new")
    assert (entries(), Path("spec.yaml").read_text()) == (["in.npy", "spec.yaml"], "mine")


@pytest.mark.parametrize("name", NAMES)
def test_what_appears_under_the_name_meanwhile_is_kept_and_so_is_the_work(ramp, name):
    root = name.split("/")[0]
    write_volume(f"aside/{name}", ramp() + 1)
    with open_output(name, INFO, fingerprint="") as output:
        output.write(INFO.box, ramp())
        for path in Path("aside").iterdir():
            path.rename(path.name)
        with pytest.raises(InputError, match=r"appeared.*Move it away.*repeating the command"):
            output.commit()
    np.testing.assert_array_equal(read_volume(name), ramp() + 1)
    Path(root).rename(f"aside/{root}")
    with open_output(name, INFO, fingerprint="") as output:
        output.commit()
    np.testing.assert_array_equal(read_volume(name), ramp())


def test_an_array_that_another_job_finished_inside_the_output_is_kept(cli, ramp):
    with open_output("a.zarr", INFO, fingerprint="", options=WriteOptions(overwrite=True)) as output:
        output.write(INFO.box, ramp())
        cli("convert", "in.npy", "a.zarr/labels/seg")
        with pytest.raises(InputError, match="labels"):
            output.commit()
    np.testing.assert_array_equal(zarr.open_array("a.zarr/labels/seg/0"), ramp())


def test_a_dataset_that_another_program_adds_during_the_copy_is_kept(ramp):
    write_volume("em.h5:/raw", ramp())

    def meddle(update):
        if update.task == "Packing":
            with h5py.File("em.h5", "r+") as file:
                file["theirs"] = ramp()

    with pytest.raises(volnet.VolnetError, match="Another program"):
        volnet.convert("in.npy", "em.h5:/copy", progress=meddle)
    volnet.convert("in.npy", "em.h5:/copy")
    np.testing.assert_array_equal(read_volume("em.h5:/theirs"), read_volume("em.h5:/copy"))


# Anew, and never stale.


@pytest.mark.parametrize("name", NAMES)
def test_overwrite_computes_anew_and_is_finished_without(ramp, name):
    def begin(overwrite):
        return open_output(name, INFO, fingerprint="same", options=WriteOptions(overwrite=overwrite))

    with begin(False) as output:
        output.write(INFO.box, ramp())
        output.commit()
    for _ in ("finished", "unfinished"):
        with begin(True) as output:
            assert not output.finished and not output.writer.read(INFO.box).any()
            output.write(INFO.box, ramp() + 1)
            output.flush(0.5)
    with begin(False) as output:
        output.commit()
    np.testing.assert_array_equal(read_volume(name), ramp() + 1)


def test_an_earlier_overwrite_gives_up_only_the_file_that_was_there(ramp):
    put("o.tif")
    with open_output("o.tif", INFO, fingerprint="", options=WriteOptions(overwrite=True)) as output:
        output.flush(0.5)
    put("o.tif", "a year's work")
    with pytest.raises(InputError, match="already exists"), open_output("o.tif", INFO, fingerprint=""):
        pass


@pytest.mark.parametrize("region", [":,:,:", "20:24,10:50,:"])
@pytest.mark.parametrize("name", ["big.npy", "big.h5"])
def test_a_large_input_rewritten_with_its_size_and_time_kept_is_noticed(
    cli, refused, ramp, monkeypatch, name, region
):
    monkeypatch.setattr(source, "DIGESTED_BYTES", 0)
    np.save("big.npy", ramp((40, 64, 70)))
    with h5py.File("big.h5", "w") as file:
        file.create_dataset("main", data=ramp((40, 64, 70)), chunks=(8, 16, 16))
    command, stat = ("convert", name, "out.h5", "--region", region), Path(name).stat()
    cli(*command)
    assert "already finished" in cli(*command).stderr
    with h5py.File("big.h5", "r+") as file:
        (file["main"] if name == "big.h5" else np.load(name, "r+"))[21] = 0
    os.utime(name, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert Path(name).stat().st_size == stat.st_size
    assert "other inputs" in refused(*command)
    cli(*command, "--overwrite")
    np.testing.assert_array_equal(read_volume("out.h5"), read_volume(name, region=region))


def test_outputs_that_were_made_without_samples_are_still_known(cli, ramp, monkeypatch):
    def stop(update):
        if update.done:
            raise KeyboardInterrupt

    monkeypatch.setattr(source, "DIGESTED_BYTES", 0)
    with monkeypatch.context() as first_release:
        first_release.setattr(Recipe, "stamp", property(lambda recipe: Stamp(recipe.version_1)))
        first_release.setattr("volnet.jobs.copying.BLOCK_BYTES", 6 * 7 * 2)
        volnet.convert("in.npy", "whole.h5")
        with pytest.raises(KeyboardInterrupt):
            volnet.convert("in.npy", "half.h5", progress=stop)
    assert "Resuming" in cli("convert", "in.npy", "half.h5").stderr
    for name in ("whole.h5", "half.h5"):
        assert "already finished" in cli("convert", "in.npy", name).stderr
        np.testing.assert_array_equal(read_volume(name), ramp())


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("version", [2, 3])
def test_consolidated_metadata_is_brought_up_to_date(cli, ramp, version):
    zarr.open_group("s.zarr", mode="w", zarr_format=version).create_array("raw", data=ramp())
    zarr.consolidate_metadata("s.zarr")
    cli("convert", "in.npy", "s.zarr/labels/seg", "--pyramid", "--chunks", 2)
    result = cli("convert", "in.npy", "s.zarr/labels/seg", "--region", "1:3,:,:", "--overwrite")
    group = zarr.open_consolidated("s.zarr")
    assert sorted(dict(group.members(max_depth=None))) == ["labels", "labels/seg", "labels/seg/0", "raw"]
    np.testing.assert_array_equal(group["labels/seg/0"], ramp()[1:3])
    assert "Warning" not in result.stderr


def test_the_other_files_of_an_ome_tiff_are_inputs_too(harmless, ramp):
    files = "".join(
        f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="z{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(2)
    )
    for z in range(2):
        description = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{z}"><Image ID="Image:0"><Pixels ID="Pixels:0" '
            'DimensionOrder="XYZCT" Type="uint16" SizeX="7" SizeY="6" SizeZ="2" SizeC="1" SizeT="1">'
            f'<Channel ID="Channel:0:0" SamplesPerPixel="1"/>{files}</Pixels></Image></OME>'
        )
        tifffile.imwrite(f"z{z}.ome.tif", ramp()[z], description=description, metadata=None)
    np.testing.assert_array_equal(read_volume("z0.ome.tif"), ramp()[:2])
    assert "also the input" in harmless("convert", "z0.ome.tif", "z1.ome.tif")


@pytest.mark.parametrize("name", ["o.h5", "o.npy", "o.tif", "o.zarr"])
def test_a_private_output_stays_private_when_it_is_replaced(ramp, name):
    write_volume(name, ramp())
    Path(name).chmod(0o700)
    for array in (ramp() + 1, np.zeros((9, 64, 64), "uint8")):  # HDF5 packs the second into a new file
        write_volume(name, array, overwrite=True)
        assert Path(name).stat().st_mode & 0o777 == 0o700


def test_a_private_plain_file_stays_private():
    put("spec.yaml")
    Path("spec.yaml").chmod(0o600)
    OutputFile(Path("spec.yaml"), inputs=(), overwrite=True).save(b"new")
    assert Path("spec.yaml").stat().st_mode & 0o777 == 0o600
