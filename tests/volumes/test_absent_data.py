"""Data that is out of place is read or refused, and never taken for zeros. What is sparse still reads."""

import functools
import gzip
import http.server
import json
import lzma
import shutil
import threading
from pathlib import Path

import h5py
import imagecodecs
import numcodecs
import numpy as np
import pytest
import tensorstore
import zarr

from volnet import InputError, read_volume, write_volume
from volnet.geometry import Box

DATA = np.arange(1, 211, dtype="uint16").reshape(5, 6, 7)
SPARSE = np.pad(DATA[:1, :2, :2], ((4, 0), (0, 4), (5, 0)))


@pytest.fixture
def serve(tmp_path):
    """The address of a server of the working folder, which answers for what is absent with `absent`."""
    servers = []

    def start(absent=404, denied="nothing"):
        class Handler(http.server.SimpleHTTPRequestHandler):
            def send_head(self):
                return super().send_error(403) if denied in self.path else super().send_head()

            def send_error(self, *_):
                super().send_error(absent)

            def log_message(self, *_):
                pass

        class Server(http.server.ThreadingHTTPServer):
            request_queue_size = 128

        servers.append(server := Server(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)))
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        return f"http://127.0.0.1:{server.server_port}/"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def store(kind, data=DATA, **scale):
    """Write a store as another program does, and give its chunks' files."""
    if kind.startswith("zarr"):
        shards = (4, 4, 4) if kind == "zarr3 shards" else None
        zarr.create_array("v", data=data, chunks=(2, 4, 4), shards=shards, zarr_format=int(kind[4]))
    elif kind == "n5":
        metadata = {"blockSize": [4, 4, 2], "compression": {"type": "raw"}}
        spec = {"driver": "n5", "kvstore": {"driver": "file", "path": "v/"}, "metadata": metadata}
        tensorstore.open(spec, create=True, dtype="uint16", shape=data.T.shape).result()[...] = data.T
    else:
        scale = {"size": data.T.shape, "resolution": [4, 4, 40], "voxel_offset": [-3, 2, 1], **scale}
        if kind == "precomputed shards":
            bits = {"preshift_bits": 0, "minishard_bits": 0, "shard_bits": 5}
            scale["sharding"] = {"@type": "neuroglancer_uint64_sharded_v1", "hash": "identity", **bits}
        spec = {
            "driver": "neuroglancer_precomputed",
            "kvstore": {"driver": "file", "path": "v/"},
            "dtype": "uint16",
        }
        spec["scale_metadata"] = scale | {"chunk_size": [4, 4, 2], "encoding": "raw"}
        spec["multiscale_metadata"] = {"type": "image", "num_channels": 1}
        tensorstore.open(spec, create=True).result()[...] = data.T[..., None]
    return sorted(path for path in Path("v").rglob("*[0-9]*") if path.is_file())


def move(path, target, pack=bytes):
    content = path.read_bytes()
    path.unlink()
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    Path(target).write_bytes(pack(content))


KINDS = ["zarr2", "zarr3", "zarr3 shards", "n5", "precomputed", "precomputed shards"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_sparse_store_reads(serve, kind):
    store(kind, SPARSE)
    Path("v/notes 2024.txt").write_text("mine")
    for root in ("", serve(), serve(403))[: 1 if "shards" in kind else 3]:  # this server knows no ranges
        np.testing.assert_array_equal(read_volume(root + "v"), SPARSE)


def test_a_chunk_that_is_denied_is_not_absent(serve):
    store("zarr2")
    with pytest.raises(InputError, match="PERMISSION_DENIED"):
        read_volume(serve(denied="0.0.1") + "v")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("part", [slice(None), slice(-1, None)])
@pytest.mark.parametrize("how", ["ending", "link"])
def test_chunks_under_unknown_names(kind, part, how):
    for path in store(kind)[part]:
        move(path, f"{path}.part" if how == "ending" else "elsewhere")
        if how == "link":
            path.symlink_to("not fetched")
    with pytest.raises(InputError, match=r"cannot be found.*@sparse"):
        read_volume("v")
    insisted = read_volume("v@sparse")
    assert not insisted.all()
    assert ((insisted == 0) | (insisted == DATA)).all()


@pytest.mark.parametrize("kind", KINDS[:-1])
@pytest.mark.parametrize("ending", [".part", " (1)", ".1f2e.tmp", None])
def test_a_chunk_that_the_sample_missed(monkeypatch, kind, ending):
    monkeypatch.setattr("volnet.volumes.formats.chunks.Chunks.any_stored", lambda *_: True)
    move(path := store(kind)[-1], f"{path}{ending}" if ending else "elsewhere")
    if not ending:
        path.symlink_to("not fetched")
    with pytest.raises(InputError, match="cannot be found"):
        read_volume("v")


@pytest.mark.parametrize("kind", KINDS)
def test_a_local_store_that_has_no_chunk(kind):
    for path in store(kind):
        path.unlink()
    if kind.startswith(("zarr", "n5")):  # as their libraries save an array of zeros
        np.testing.assert_array_equal(read_volume("v"), 0 * DATA)
    else:
        with pytest.raises(InputError, match=r"no chunk is found.*@sparse"):
            read_volume("v")
    np.testing.assert_array_equal(read_volume("v@sparse"), 0 * DATA)


def test_an_output_that_has_lost_its_chunks(cli):
    labels = np.pad(np.ones((1, 1, 1), "uint32"), ((1, 6),) * 3)  # which no coarser level shows
    np.save("v.npy", labels)
    cli("convert", "v.npy", "v.zarr", "--chunks", "2", "--pyramid")
    assert not read_volume("v.zarr/1").any()
    shutil.rmtree("v.zarr/0/c")
    with pytest.raises(InputError, match="no chunk is found"):
        read_volume("v.zarr")


def evict(path):
    move(path, path.with_name(f".{path.name}.icloud"), lambda content: b"bplist00")


@pytest.mark.parametrize(("kind", "sampled"), [*((kind, True) for kind in KINDS), ("zarr2", 0), ("n5", 0)])
def test_a_chunk_that_icloud_has_evicted(monkeypatch, kind, sampled):
    if not sampled:
        monkeypatch.setattr("volnet.volumes.formats.chunks.Chunks.any_stored", lambda *_: True)
    chunks = store(kind)
    Path("v/.notes.txt.icloud").touch()
    np.testing.assert_array_equal(read_volume("v"), DATA)
    evict(chunks[-1])
    with pytest.raises(InputError, match=f"{chunks[-1].name} is still to be downloaded from iCloud"):
        read_volume("v")


@pytest.mark.parametrize("z", [0, 2, 4])
def test_a_slice_that_icloud_has_evicted(z):
    write_volume("slices/", DATA)
    evict(Path(f"slices/000{z}.tif"))
    with pytest.raises(InputError, match=f"000{z}.tif is .* only in iCloud"):
        read_volume("slices")


def test_a_store_whose_one_array_is_a_link():
    store("zarr3")
    zarr.open_group("s.zarr")
    Path("s.zarr/raw").symlink_to("../v")
    Path("s.zarr/loop").symlink_to(".")
    np.testing.assert_array_equal(read_volume("s.zarr"), DATA)


@pytest.mark.parametrize("kind", KINDS)
def test_a_server_that_has_no_chunk(serve, kind):
    for path in store(kind):
        move(path, f"{path}.part")
    with pytest.raises(InputError, match="no chunk is found"):
        read_volume(serve() + "v")


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("kind", ["zarr2", "zarr3", "n5", "precomputed"])
def test_chunks_under_other_known_names(serve, kind, step):
    packers = [(".gz", gzip.compress), (".br", imagecodecs.brotli_encode), (".xz", lzma.compress)]
    for number, path in enumerate(store(kind)[::step]):
        key, (ending, pack) = path.relative_to("v").as_posix(), packers[number % 3]
        if kind == "precomputed":
            move(path, f"{path}{ending}", pack)
        elif kind == "n5":
            move(path, f"{path}.gz", gzip.compress)
        else:
            move(path, "v/" + key.translate(str.maketrans("./", "/.")))
    np.testing.assert_array_equal(read_volume(serve() + "v"), DATA)
    for start in np.random.default_rng(step).integers(DATA.shape, size=(4, 3)):
        box = Box((start[0], 0, start[2]), (5, start[1] + 1, 7))
        np.testing.assert_array_equal(read_volume("v", region=str(box)), DATA[box.slices])


def test_precomputed_whose_info_does_not_fit_its_chunks():
    store("precomputed")
    text = Path("v/info").read_text()
    for start in ("-2", "500"):
        Path("v/info").write_text(text.replace("[-3,", f"[{start},"))
        with pytest.raises(InputError, match="cannot be found"):
            read_volume("v")


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("kind", ["precomputed", "zarr", "n5"])
def test_a_pyramid_without_its_finest_level_names_another(cli, serve, kind, remote):
    if kind == "precomputed":
        store(kind, np.zeros((9, 9, 9), "uint16"))
        store(kind, resolution=[8, 8, 40])
    elif kind == "n5":
        for level, data in enumerate([0 * DATA, DATA]):
            store(kind, data)
            shutil.move("v", f"s{level}")
        Path("v").mkdir()
        Path("v/attributes.json").write_text("{}")
        for level in ("s0", "s1"):
            shutil.move(level, "v")
    else:
        group = zarr.open_group(
            "v", attributes={"multiscales": [{"datasets": [{"path": "0"}, {"path": "1"}]}]}
        )
        group["0"], group["1"] = 0 * DATA, DATA
    with pytest.raises(InputError, match="Name a level") as refusal:
        read_volume(serve() + "v" if remote else "v")
    np.testing.assert_array_equal(read_volume(str(refusal.value).split("such as ")[1].split(",")[0]), DATA)


def test_an_empty_volume_reads_where_that_can_be_told(serve):
    store("zarr3", 0 * DATA)
    write_volume("own.precomputed", 0 * DATA)
    write_volume("own.zarr", 0 * DATA)
    write_volume("own.n5", 0 * DATA)
    own = ("own.precomputed", "own.zarr", "own.zarr/0", "own.n5", serve() + "own.precomputed")
    for name in (*own, "v", serve() + "v@sparse"):
        np.testing.assert_array_equal(read_volume(name), 0 * DATA)


def test_zarr_codecs():
    zarr.create_array("sum", data=DATA, zarr_format=2, compressors=numcodecs.Zstd(checksum=True))
    assert json.loads(Path("sum/.zarray").read_text())["compressor"]["checksum"]
    np.testing.assert_array_equal(read_volume("sum"), DATA)
    zarr.create_array("lz4", data=DATA, zarr_format=2, compressors=numcodecs.LZ4())
    with pytest.raises(InputError, match='encoded with "lz4"'):
        read_volume("lz4")


@pytest.mark.parametrize("name", ["v.h5", "v.zarr"])
@pytest.mark.parametrize(("side", "stored"), [(10**6, False), (10**6, True), (10**5, False)])
def test_a_shape_past_the_limit(cli, refused, name, side, stored):
    with h5py.File("v.h5", "w") as file:
        create = file.create_dataset if name == "v.h5" else lambda _, **rest: zarr.create_array(name, **rest)
        array = create("v", shape=(side,) * 3, chunks=(8, 8, 8), dtype="uint8")
        if stored:
            array[0, 0, 0] = 1
    for command in (["segment", name, "o.h5"], ["evaluate", name, name], ["convert", name, "o.h5"]):
        assert f"is 10^{16 if stored else 13} voxels" in refused(*command)
    cli("convert", f"{name}@sparse", "o.h5", "--region", "0:2,0:3,0:4")
    assert read_volume("o.h5").sum() == stored


def virtual(path, sources, shape=DATA.shape):
    layout = h5py.VirtualLayout(shape, "uint16")
    for z, (source, inside) in enumerate(sources):
        layout[z] = h5py.VirtualSource(source, inside, shape=(2, *shape[1:]))[1]
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset("v", layout)


@pytest.mark.parametrize("fault", ["file", "dataset", "small", "nested", "own file"])
@pytest.mark.parametrize("at_once", [1, 50])
def test_a_virtual_dataset_that_lacks_a_source(monkeypatch, fault, at_once):
    monkeypatch.setattr("volnet.volumes.formats.hdf5_file.CHECKED_AT_ONCE", at_once)
    Path("d").mkdir()
    sources = [(f"{z}.h5", "v") for z in range(4)]  # the last section is left unmapped
    for z in range(4):
        with h5py.File(f"d/{z}.h5", "w") as file:
            file["v"] = np.stack([DATA[z]] * 2)
    virtual("d/whole.h5", sources)
    np.testing.assert_array_equal(read_volume("d/whole.h5"), np.pad(DATA[:4], ((0, 1), (0, 0), (0, 0))))
    Path("d/3.h5").unlink()
    if fault in ("dataset", "small"):
        with h5py.File("d/3.h5", "w") as file:
            file["v" if fault == "small" else "other"] = DATA[:1]
    elif fault == "nested":
        virtual("d/3.h5", [("gone.h5", "v")] * 2, (2, 6, 7))
    virtual("d/v.h5", [*sources[:3], (".", "gone")] if fault == "own file" else sources)
    with pytest.raises(InputError, match=r"takes its voxels from.*@sparse"):
        read_volume("d/v.h5")
    np.testing.assert_array_equal(read_volume("d/v.h5@sparse", region="0:3,:,:"), DATA[:3])


def test_external_raw_storage():
    Path("d").mkdir()
    DATA.tofile("d/v.bin")
    with h5py.File("d/v.h5", "w") as file:
        file.create_dataset("v", DATA.shape, DATA.dtype, external="v.bin")
    np.testing.assert_array_equal(read_volume("d/v.h5"), DATA)
    DATA[:2].tofile("d/v.bin")
    with pytest.raises(InputError, match=r"v\.bin, which is missing or too short"):
        read_volume("d/v.h5")


@pytest.mark.parametrize("target", ["/group/raw", "/group"])
def test_a_file_whose_one_dataset_is_a_link(cli, target):
    with h5py.File("part.h5", "w") as part, h5py.File("v.h5", "w") as file:
        part["group/raw"] = DATA
        part["alias"], part["group/loop"] = h5py.SoftLink("/group/raw"), h5py.SoftLink("/group")
        file["link"], file["again"] = h5py.ExternalLink("part.h5", target), h5py.SoftLink("/link")
    for name in ("part.h5", "v.h5"):
        np.testing.assert_array_equal(read_volume(name), DATA)
    Path("part.h5").unlink()
    with pytest.raises(InputError, match=f"link to part.h5:{target}, which is missing"):
        read_volume("v.h5:/link")
