"""Stores at addresses, on a loopback server.

tensorstore reads its settings once, so each test runs in a process whose whole environment is made here:
dummy credentials, no metadata service, and the server as the endpoint and as the proxy for any other host.
"""

import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
import zarr
from volumes.object_store import make_server

from volnet import write_volume

PRELUDE = """
import numpy as np, volnet
from volnet.volumes import open_volume
array = np.load("in.npy")
def refusal(job, *args):
    try:
        job(*args)
    except volnet.InputError as error:
        return str(error)
"""


@pytest.fixture
def server():
    with make_server() as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}).start()
        yield server
        server.shutdown()
    assert not server.strays


@pytest.fixture
def run(server, tmp_path, ramp):
    np.save("in.npy", ramp())
    host = f"127.0.0.1:{server.server_port}"
    environment = {
        "HOME": str(tmp_path),
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
        "GCE_METADATA_ROOT": host,
        "no_proxy": "127.0.0.1",
    }
    for key in (
        "AWS_ENDPOINT_URL",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT",
        "TENSORSTORE_GCS_HTTP_URL",
        "http_proxy",
        "https_proxy",
    ):
        environment[key] = f"http://{host}"

    def run(script):
        code = f"{PRELUDE}web = 'http://{host}/bucket'\n{textwrap.dedent(script)}"
        done = subprocess.run(
            [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr

    return run


def test_reading(server, run, ramp):
    for name in ("a b.zarr", "v.n5/raw", "precomputed://layer"):
        write_volume(name, ramp(), voxel_size=(40, 4, 5), chunks=4)
    zarr.create_array(
        "sharded", data=ramp(), chunks=(2, 2, 2), shards=(4, 4, 4), attributes={"voxel_size": [40, 4, 5]}
    )
    server.objects |= {path.as_posix(): path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    run("""
        for root in (web, "s3://bucket", "gs://bucket"):
            paths = ("a b.zarr", "a b.zarr/0", "v.n5/raw", "layer", "sharded/")
            for name in (f"precomputed://{root}/layer", *(f"{root}/{path}" for path in paths)):
                assert (volnet.read_volume(name, region="1:5,3:,:6") == array[1:5, 3:, :6]).all()
                assert open_volume(name).info.voxel_size == (40, 4, 5)
            assert "Check the address" in refusal(volnet.read_volume, f"{root}/in.npy")
            assert "does not exist" in refusal(volnet.read_volume, f"{root}/none.zarr")
        assert "only be read" in refusal(volnet.convert, "in.npy", f"{web}/out.zarr")
    """)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_writing(server, run, ramp, scheme):
    root = f"{scheme}://bucket"
    run(f"""
        for name in ("precomputed://{root}/layer", "{root}/o.n5/v", "{root}/o.zarr/v"):
            volnet.write_volume(name, array + 1, chunks=3)
            assert "--overwrite" in refusal(volnet.convert, "in.npy", name)
            volnet.convert("in.npy", name, overwrite=True)
            volnet.convert("in.npy", name)
            assert (volnet.read_volume(name) == array).all()
    """)
    assert server.written[-1] == "o.zarr/v/zarr.json"
    assert [key for key in server.objects if "/c/" in key] == ["o.zarr/v/0/c/0/0/0"]
    for key, content in server.objects.items():
        Path(key).parent.mkdir(parents=True, exist_ok=True)
        Path(key).write_bytes(content)
    np.testing.assert_array_equal(zarr.open_group("o.zarr", mode="r")["v/0"], ramp())


def test_shards_on_two_machines_share_an_address_through_their_scratch_folder(server, run):
    machine = f"""
        import os, sys
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        from staged_job import centre
        os.environ["VOLNET_CACHE"] = "cache of %s"
        name, shared = "s3://bucket/o.zarr", {{"scratch": "shared"}}
    """
    run(f"""{machine % "one"}
        assert "--scratch that every machine shares" in refusal(lambda: centre(name, shard="0/2"))
        for shard in ("0/1", "0/1", "0/2"):
            centre(name, shard=shard, writing=shared)
        assert "76% of it is written" in refusal(volnet.read_volume, name)
    """)
    assert not server.written
    run(f"""{machine % "another"}
        assert centre(name, shard="1/2", writing=shared)["finished"]
        assert (volnet.read_volume(name) == (array - array.sum() // array.size).astype(array.dtype)).all()
        assert not os.listdir("shared")
    """)
