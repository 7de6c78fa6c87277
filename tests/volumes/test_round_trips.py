"""Whatever is written reads back the same, in every format, whole and by region."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from volumes.outputs import open_output

from volnet import read_volume, write_volume
from volnet.geometry import Box
from volnet.volumes import VolumeInfo, WriteOptions, open_volume
from volnet.volumes.cutting import cut
from volnet.volumes.flat import FlatArray
from volnet.volumes.options import DTYPES

MRC = ["int8", "int16", "uint16", "float16", "float32"]
PRECOMPUTED = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "float32"]
FORMATS = [
    ("v.h5", DTYPES, {}),
    ("v.h5:/a/b", DTYPES, {"chunks": (2, 3, 4), "compression": "gzip"}),
    ("v.hdf5", DTYPES, {"chunks": (3, 2, 5), "compression": "none"}),
    ("v.raw", DTYPES, {}),
    ("v.npy", DTYPES, {}),
    ("v.zarr", DTYPES, {"chunks": (3, 4, 5)}),
    ("v.zarr/a/b", DTYPES, {"zarr_format": 2, "pyramid": True}),
    ("v.n5/a", [name for name in DTYPES if name != "float16"], {"chunks": (3, 4, 5)}),
    ("v.precomputed", PRECOMPUTED, {"chunks": (3, 4, 5)}),
    ("v.tif", DTYPES, {}),
    ("v.TIFF", DTYPES, {"compression": "gzip"}),
    ("v.ome.tif", DTYPES, {}),
    ("v.btf", DTYPES, {}),
    ("v.mrc", MRC, {}),
    ("v.nii", [name for name in DTYPES if name != "float16"], {}),
    ("v.nii.gz", ["uint8", "float32"], {}),
    ("v/", DTYPES, {}),
    ("v/s*.png", ["uint8", "uint16"], {}),
]
shapes = st.tuples(st.integers(1, 5), st.integers(1, 6), st.integers(1, 7))


@st.composite
def boxes_in(draw, shape):
    start = [draw(st.integers(0, size - 1)) for size in shape]
    return Box(
        tuple(start), tuple(draw(st.integers(a + 1, size)) for a, size in zip(start, shape, strict=True))
    )


@pytest.mark.parametrize(("name", "dtypes", "options"), FORMATS, ids=[row[0] for row in FORMATS])
@settings(max_examples=15)
@given(data=st.data())
def test_voxels_and_geometry_survive(name, dtypes, options, data):
    channels = None if "png" in name else data.draw(st.sampled_from([None, 2, 3, 4]))
    info = VolumeInfo(
        data.draw(shapes),
        data.draw(st.sampled_from(dtypes)),
        channels,
        data.draw(st.sampled_from([None, (40, 4, 5), (3.3, 0.7, 1.14)])),
        data.draw(st.sampled_from([None, (0, 0, 0), (80, -12, 7.5)])),
        attrs={"offsets": [(0, 0, -c - 1) for c in range(channels)], "threshold": 0.25} if channels else {},
    )
    # Any bits at all, so NaN and the largest ids are among them.
    array = np.frombuffer(np.random.default_rng(0).bytes(info.nbytes), info.dtype).reshape(info.array_shape)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        with open_output(f"{folder}/{name}", info, fingerprint="", options=WriteOptions(**options)) as output:
            for box in cut(info.box, (3, 5, 4)):
                output.write(box, array[..., *box.slices])
            assert output.writer.read(info.box).astype(info.dtype).tobytes() == array.tobytes()
            output.commit()
        assert not list(Path(folder).rglob("*.partial*"))
        with open_volume(f"{folder}/{name}") as volume:
            assert volume.info.replace(chunks=None) == info
            for box in (info.box, data.draw(boxes_in(info.shape))):
                assert volume.read(box).shape == info.shape_of(box)
                assert volume.read(box).tobytes() == array[..., *box.slices].tobytes()


@given(data=st.data())
def test_a_flat_file_is_indexed_like_an_array(data):
    # Rows of very different lengths, so that both ways of reading gaps are taken.
    shape = data.draw(st.sampled_from([(3, 4, 5), (3, 5, 9000), (2, 3000, 4)]))
    array = np.arange(np.prod(shape), dtype=">u4").reshape(shape)
    Path("flat").write_bytes(b"head" + array.tobytes())
    flat = FlatArray(Path("flat"), shape, array.dtype, 4, "r+")
    written, read = data.draw(boxes_in(shape)), data.draw(boxes_in(shape))
    array[written.slices] += 7
    flat.write(written.slices, array[written.slices], alone=data.draw(st.booleans()))
    np.testing.assert_array_equal(flat.read(read.slices), array[read.slices])
    flat.close()
    assert Path("flat").read_bytes() == b"head" + array.tobytes()


@pytest.mark.parametrize(
    "name", ["v.h5", "v.raw", "v.npy", "v.zarr", "v.n5", "v.tif", "v.mrc", "v/", "v.precomputed"]
)
def test_booleans_and_odd_arrays_can_be_written(name, ramp):
    for array in (ramp() % 3 == 0, np.asfortranarray(ramp(dtype=">i2"))[::-1], ramp()[np.newaxis], ramp()[0]):
        write_volume(name, array, overwrite=True)
        np.testing.assert_array_equal(read_volume(name), array.reshape(-1, 6, 7))


@pytest.mark.parametrize(
    "name", ["v.h5", "v.raw", "v.npy", "v.zarr", "v.n5", "v.tif", "v.mrc", "v/", "v.precomputed"]
)
def test_what_was_never_written_is_zero(name):
    with open_output(name, VolumeInfo((3, 4, 5), "uint16"), fingerprint="") as output:
        output.write(Box.of((1, 1, 1)), np.ones((1, 1, 1), "uint16"))
        output.commit()
    assert read_volume(name).sum() == 1


def test_channels_are_picked_with_their_offsets(ramp):
    array = ramp((4, 2, 3, 5))
    write_volume("v.h5", array, offsets=[(0, 0, -c) for c in range(1, 5)])
    np.testing.assert_array_equal(read_volume("v.h5@c=2"), array[2])
    np.testing.assert_array_equal(read_volume("v.h5:/main@c=1:3"), array[1:3])
    with open_volume("v.h5@c=2:") as volume:
        assert volume.info.attrs["offsets"] == [[0, 0, -3], [0, 0, -4]]
    with pytest.raises(ValueError, match="has 4 channel"):
        read_volume("v.h5@c=2:5")


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64", "int64", "float16"])
@pytest.mark.parametrize("shape", [(3, 4, 1), (1, 1, 1), (3, 1, 5), (4, 5, 3), (2, 3, 4, 1), (3, 2, 4, 5)])
def test_a_compressed_tiff_of_any_type_and_awkward_shape(cli, shape, dtype):
    array = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    np.save("v.npy", array)
    cli("convert", "v.npy", "v.tif", "--compression", "gzip", "--axes", "czyx"[-len(shape) :])
    np.testing.assert_array_equal(read_volume("v.tif"), array, strict=True)
