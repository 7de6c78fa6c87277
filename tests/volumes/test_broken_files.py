"""What is ambiguous or broken gets one message, with the cause and the remedy."""

import struct
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image
from volumes.listing import entries

from volnet import InputError, read_volume, write_volume


def test_several_datasets_are_listed_and_a_near_name_is_offered(refused, ramp):
    for name in ("f.h5:/raw", "f.h5:/a/labels", "s.zarr/raw", "s.zarr/a/labels", "s.n5/raw", "s.n5/a/labels"):
        write_volume(name, ramp())
    assert "f.h5:/a/labels  (5 x 6 x 7 uint16)\n  f.h5:/raw" in refused("describe", "f.h5")
    for store in ("s.zarr", "s.n5"):
        assert f"{store}/a/labels\n  {store}/raw" in refused("describe", store)
    write_volume("precomputed://project/layers/em", ramp())
    assert "such as project/layers/em" in refused("describe", "project")
    assert 'Did you mean "/raw"' in refused("describe", "f.h5:/rwa")
    assert 'Did you mean "f.h5"' in refused("describe", "ff.h5:/raw")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1", "2", "4"], "slice 3 is missing"),
        (["1", "3"], "slice 2 is missing"),
        (["1", "01", "2"], "both have the number 1"),
        (["raw1", "raw2", "mask1", "mask2"], "s/raw*.png"),
        ([], "no TIFF or PNG"),
    ],
)
def test_slices_that_make_no_one_stack(refused, names, message):
    Path("s").mkdir()
    for name in names:
        Image.new("L", (4, 3)).save(f"s/{name}.png")
    assert message in refused("describe", "s/")


def test_slices_or_pages_of_two_sizes(refused):
    Path("s").mkdir()
    for z, width in enumerate([4, 4, 5]):
        Image.new("L", (width, 3)).save(f"s/{z}.png")
        tifffile.imwrite("v.tif", np.zeros((3, width), "uint8"), append=True)
    assert "0.png is 3 x 4 uint8, but 2.png is 3 x 5 uint8" in refused("describe", "s/")
    assert "3 x 4 uint8 and 3 x 5 uint8" in refused("describe", "v.tif")


def test_a_size_that_does_not_fit(refused, ramp):
    ramp().tofile("v.raw")
    assert "v.raw.size is missing" in refused("describe", "v.raw")
    for content, message in [
        (struct.pack("<3I", 7, 6, 4), "has 420 bytes, but v.raw.size says 4 x 6 x 7"),
        (struct.pack(">3I", 7, 6, 5), "has 420 bytes"),
        (b"7 6 5\r\n", "is text"),
        (struct.pack("<3Q", 7, 6, 5), "12 or 16"),
    ]:
        Path("v.raw.size").write_bytes(content)
        assert message in refused("describe", "v.raw")
    Path("v.raw.size").write_bytes(struct.pack("<3I", 7, 6, 5))
    assert "float32 takes 4" in refused("describe", "v.raw", "--input-dtype", "float32")


WRITERS = {
    "v.h5": write_volume,
    "v.raw": write_volume,
    "v.npy": np.save,
    "v.mrc": write_volume,
    "v.nii": write_volume,
    "v.nii.gz": write_volume,
    "v.tif": write_volume,
    "v.ome.tif": write_volume,
    "shaped.tif": tifffile.imwrite,
    "pages.tif": lambda name, array: tifffile.imwrite(name, array, metadata=None, compression="lzw"),
    "v.png": lambda name, array: Image.fromarray(array[0]).save(name),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file_never_reads_as_less(name):
    array = np.random.default_rng(0).integers(0, 60000, (5, 16, 17), "uint16")
    WRITERS[name](name, array)
    whole, content = read_volume(name), Path(name).read_bytes()
    refusals = 0
    for length in range(0, len(content), len(content) // 23):
        Path(name).write_bytes(content[:length])
        try:
            np.testing.assert_array_equal(read_volume(name), whole)
        except InputError as error:
            assert name in str(error)
            refusals += 1
    assert refusals >= 20


def test_a_corrupt_chunk_names_its_region(refused, ramp):
    write_volume("v.zarr", ramp(), chunks=4)
    Path("v.zarr/0/c/1/0/0").write_bytes(b"rubbish")
    assert "the region 0:5,0:6,0:7 cannot be read" in refused("convert", "v.zarr", "o.h5")
    assert entries() == ["v.zarr"]


def test_a_header_that_claims_too_much_is_refused_before_any_allocation(ramp):
    def patch(name, at, content):
        with Path(name).open("r+b") as file:
            file.seek(at)
            file.write(content)

    with Path("v.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f8", "fortran_order": False, "shape": (999,) * 3}
        )
    write_volume("v.mrc", ramp())
    patch("v.mrc", 0, struct.pack("<3i", 2000, 2000, 500))
    write_volume("extended.mrc", ramp())
    patch("extended.mrc", 92, struct.pack("<i", 0x7F00007F))
    for compression in ("none", "zlib"):
        tifffile.imwrite(f"{compression}.tif", ramp()[0], compression=compression, metadata=None)
        with tifffile.TiffFile(f"{compression}.tif", mode="r+") as file:
            for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
                file.pages[0].tags[tag].overwrite(40000)
    Image.new("L", (4, 3)).save("v.png")
    header = b"IHDR" + struct.pack(">2I5B", 60000, 60000, 8, 0, 0, 0, 0)
    patch("v.png", 12, header + struct.pack(">I", zlib.crc32(header)))
    tracemalloc.start()
    try:
        for name in ("v.npy", "v.mrc", "extended.mrc", "none.tif", "zlib.tif", "v.png"):
            with pytest.raises(InputError, match="truncated"):
                read_volume(name)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_a_locked_hdf5_file(refused, ramp, monkeypatch):
    monkeypatch.delenv("HDF5_USE_FILE_LOCKING", raising=False)
    write_volume("v.h5", ramp())
    np.save("in.npy", ramp())
    script = "import h5py; file = h5py.File('v.h5', 'r+'); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        messages = refused("describe", "v.h5"), refused("convert", "in.npy", "v.h5:/more")
        holder.communicate(b"\n")
    assert all("locked: another program has it open" in message for message in messages)


def test_a_real_time_axis(refused, ramp):
    tifffile.imwrite("movie.tif", ramp((2, 5, 6, 7)), imagej=True, metadata={"axes": "TZYX"})
    assert "time axis of 2 points" in refused("describe", "movie.tif")
    tifffile.imwrite("frames.tif", ramp(), imagej=True, metadata={"axes": "TYX"})
    assert "--axes zyx" in refused("describe", "frames.tif")
    np.testing.assert_array_equal(read_volume("frames.tif", axes="zyx"), ramp())
    np.save("five.npy", ramp((2, 2, 5, 6, 7)))
    assert "time point" in refused("describe", "five.npy")


def test_what_is_no_volume(refused, ramp):
    np.save("line.npy", np.arange(4))
    np.save("complex.npy", ramp(dtype="complex64"))
    np.save("objects.npy", np.array([[{}, {}]]))
    Path("old.mat").write_bytes(b"MATLAB 5.0 MAT-file".ljust(600))
    Path("page.h5").write_text("<html>Not found</html>")
    Path("notes.txt").write_text("hello")
    h5py.File("empty.h5", "w").close()
    for name, message in {
        "line.npy": "not a volume",
        "complex.npy": "real numbers",
        "objects.npy": "Python objects",
        "old.mat": "-v7.3",
        "page.h5": "not an HDF5 file",
        "notes.txt": "no format",
        "empty.h5": "no dataset",
    }.items():
        assert message in refused("describe", name)


def test_a_missing_extra_is_named(refused, ramp, monkeypatch):
    for name, package in (("v.zarr", "tensorstore"), ("v.mrc", "mrcfile")):
        write_volume(name, ramp())
        monkeypatch.setitem(sys.modules, package, None)
        assert f'"{package}". In the volnet folder, run: pip install' in refused("describe", name)
