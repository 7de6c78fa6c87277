"""Workers upload to S3, as moto serves it on loopback. `run` gives dummy credentials and no other host."""

import logging
import urllib.request

import pytest
from moto.server import ThreadedMotoServer
from volumes.test_remote import run, server  # noqa: F401 (fixtures)


@pytest.fixture
def s3():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    address = "http://{}:{}".format(*moto.get_host_and_port())
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(f"{address}/bucket", method="PUT")).close()
    yield address
    moto.stop()


def test_workers_upload_and_an_interrupted_upload_is_no_volume_until_it_is_finished(run, server, s3):  # noqa: F811
    run(f"""
        import os
        os.environ["AWS_ENDPOINT_URL"] = "{s3}"
        from volnet.volumes.formats.store import Store
        from volnet.volumes.formats.upload import Upload
        name, options = "s3://bucket/o.zarr", dict(chunks=(2, 2, 2), pyramid=True, scratch="shared")
        objects = lambda: {{key.decode() for key in Store(name, True).keys().list().result()}}
        volnet.write_volume(name, np.ones((9, 1, 1), "uint8"), chunks=1)

        def stop(update):
            if update.task == "Uploading" and update.done:
                raise KeyboardInterrupt

        try:
            volnet.convert("in.npy", name, overwrite=True, progress=stop, **options)
        except KeyboardInterrupt:
            pass
        assert 10 < len(objects()) < 40 and not any(key.endswith("zarr.json") for key in objects())
        assert "unfinished" in refusal(volnet.read_volume, name)
        assert "half uploaded" in refusal(lambda: volnet.convert("in.npy", name, scratch="another"))

        sent, send = [], Upload.send
        Upload.send = lambda self, staged, files: sent.extend(files) or send(self, staged, files)
        assert volnet.convert("in.npy", name, workers=2, **options)["finished"]
        assert sent and all(key.endswith("zarr.json") for key in sent), "this process sent chunks"
        assert (volnet.read_volume(name) == array).all() and not os.listdir("shared")

        volnet.convert("in.npy", "o.zarr", chunks=2, pyramid=True)
        local = {{os.path.join(top, file)[7:] for top, _, files in os.walk("o.zarr") for file in files}}
        assert objects() == local
    """)
    assert not server.written
