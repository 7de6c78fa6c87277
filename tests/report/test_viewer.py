"""`volnet view` in a browser."""

import base64
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest

from volnet import write_volume
from volnet.report.layers import Scene, make_layer, make_scene
from volnet.report.viewer import LazyArray, serving
from volnet.volumes import ArrayVolume, View, open_volume

READY = "window.viewer?.layerManager.managedLayers.length > 0 && viewer.isReady()"
VALUES = """at => Object.fromEntries(viewer.layerManager.managedLayers.map(
    each => [each.name, String(each.layer.getValueAt(Float32Array.from(at), viewer.mouseState))]))"""
DRAWN = """() => {
    viewer.showAxisLines.value = viewer.showDefaultAnnotations.value = false;
    viewer.display.draw();
    return viewer.display.canvas.toDataURL();
}"""
BIG_ID = 2**64 - 2


def wait_until(page, condition, argument=None):
    page.wait_for_function(condition, arg=argument, polling=100)


def test_each_volume_lies_where_its_voxel_size_and_offset_say(visit, tmp_path, monkeypatch, hostile, pixels):
    monkeypatch.chdir(tmp_path)
    image = np.arange(10 * 24 * 36, dtype=np.float64).reshape(10, 24, 36)
    labels = np.full((5, 12, 14), 7, np.uint64)
    labels[2:, 5:, 6:] = BIG_ID
    coarse = np.random.default_rng(0).integers(0, 256, (4, 10, 11, 17), np.uint8)
    offsets = [[0, 0, -3], [0, 0, -1], [0, -1, 0], [-1, 0, 0]]
    write_volume(name := f"{hostile}.h5", image, voxel_size=(40, 4, 4), offset=(400, 80, -8))
    write_volume("labels.h5", labels, voxel_size=(40, 4, 4), offset=(520, 104, 32))  # from voxel 3,6,10
    write_volume("edges.h5", coarse, voxel_size=(40, 8, 8), offset=(400, 84, -4), offsets=offsets)

    with contextlib.ExitStack() as closer:
        opened = [closer.enter_context(open_volume(each)) for each in (name, "labels.h5", "edges.h5")]
        scene = make_scene(opened, ["image", None, None], opened[0].info.box, None)
        page = visit(closer.enter_context(serving(scene, 0)), 480, 360)
        wait_until(page, READY)
        tabs = page.locator(".neuroglancer-layer-item-label")
        assert tabs.all_text_contents() == [name, "edges.h5", "labels.h5"]
        state = page.evaluate("viewer.state.toJSON()")
        assert state["dimensions"] == {"z": [4e-8, "m"], "y": [4e-9, "m"], "x": [4e-9, "m"]}
        assert state["position"] == [10 + 5.5, 20 + 12.5, -2 + 17.5]  # the middle of the labels
        shown = pixels(base64.b64decode(page.evaluate(DRAWN).split(",")[1])).astype(int)
        assert (np.ptp(shown, axis=-1) > 30).mean() > 0.02, "the labels are not drawn in colour"

        tabs.nth(1).click()
        wait_until(page, f"viewer.layerManager.managedLayers[1].visible && {READY}")
        for (y, x), label in {(11, 16): BIG_ID, (10, 16): 7, (11, 15): 7}.items():
            expected = {
                name: f"{image[5, y, x]:g}",
                "labels.h5": str(label),
                "edges.h5": ",".join(map(str, coarse[[3, 2, 1], 5, (y - 1) // 2, (x - 1) // 2])),
            }
            assert page.evaluate(VALUES, [15.5, 20.5 + y, x - 1.5]) == expected

        with page.expect_response(lambda response: "/mesh/" in response.url) as mesh:
            page.evaluate("viewer.layerManager.managedLayers[2].layer.restoreState({segments: ['7']})")
        assert mesh.value.ok
        page.close()


def test_a_vast_volume_is_read_only_where_it_is_shown(visit):
    read = []

    def voxels(box):
        read.append(box.size)
        return np.full(box.shape, 9, np.uint32)

    small = ArrayVolume(np.zeros((1, 1, 1), np.uint32), name="vast")
    vast = View(small, small.info.replace(shape=(10_000,) * 3), voxels)
    scene = Scene([make_layer(vast, vast, "labels")], None, (0, 0, 0), vast.info.box, (5000, 6000, 7000))
    with serving(scene, 0) as address:
        assert read == []
        page = visit(address, 160, 200)
        wait_until(page, f"at => window.viewer && ({VALUES})(at).vast == '9'", [5000.5, 6000.5, 7000.5])
        assert "meshes" not in page.evaluate("viewer.state.toJSON()")["layers"][0]["source"]["subsources"]
        page.close()
    assert 0 < sum(read) < 10**12 / 10_000


@pytest.mark.parametrize(
    ("values", "ids", "served"),
    [
        (np.array([-1, 2**53 + 1], np.int64), True, np.array([2**64 - 1, 2**53 + 1], np.uint64)),
        (np.array([3, 255], np.uint8), True, np.array([3, 255], np.uint8)),
        (np.array([0.25, 1], np.float16), False, np.array([0.25, 1], np.float32)),
        (np.array([-5, 9], np.int64), False, np.array([-5, 9], np.float32)),
        (np.array([-5, 9], np.int16), False, np.array([-5, 9], np.int16)),
    ],
)
def test_types_become_ones_that_neuroglancer_knows(values, ids, served):
    array = LazyArray(ArrayVolume(values.reshape(1, 1, 2)), ids=ids)
    np.testing.assert_array_equal(array[np.s_[0:1, 0:1, 0:2]].ravel(), served, strict=True)


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_the_command_serves_on_loopback_until_it_is_stopped(installed, tmp_path, cli):
    write_volume(name := tmp_path / "a.npy", np.ones((2, 3, 4), np.uint8), voxel_size=8)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([installed, "view", name], **pipes) as process:
        try:
            address = process.stdout.readline().strip()
            port = urlsplit(address).port
            sockets = psutil.Process(process.pid).net_connections()
            assert [tuple(each.laddr) for each in sockets if each.status == "LISTEN"] == [("127.0.0.1", port)]
            assert b"neuroglancer" in direct.open(address).read()
            with pytest.raises(urllib.error.HTTPError, match="404"):
                direct.open(f"http://127.0.0.1:{port}/v/without-the-token/")
            assert f"Cannot serve on port {port}" in cli("view", name, "--port", port, code=2).stderr
        finally:
            process.send_signal(signal.SIGTERM)
        notices = process.stderr.read()
    assert process.returncode == 128 + signal.SIGTERM
    assert notices.count(f"ssh -L {port}:127.0.0.1:{port}") == 1
    assert "Traceback" not in notices


def tiny_scene():
    volume = ArrayVolume(np.pad(np.ones((2, 2, 2), np.uint8), 1))
    return Scene([make_layer(volume, volume, "labels")], None, (0, 0, 0), volume.info.box, (0, 0, 0))


def test_every_route_asks_for_the_token():
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with serving(tiny_scene(), 0) as address:
        server = sys.modules["neuroglancer"].server.global_server
        ((token, viewer),) = server.viewers.items()
        (volume,) = viewer.volume_manager.volumes
        site = address.partition("/v/")[0]
        reads = [
            "/v/{0}/",
            "/events/{0}?c=a&gc=&gs=",
            "/neuroglancer/info/{0}.{1}",
            "/neuroglancer/npz/{0}.{1}/1,1,1/0,0,0/2,2,2",
            "/neuroglancer/mesh/{0}.{1}/1",
        ]
        for path in reads:
            direct.open(site + path.format(token, volume)).close()
        reads += ["/neuroglancer/skeletoninfo/{0}.{1}", "/neuroglancer/skeleton/{0}.{1}/1"]
        writes = ["/state/{0}", "/action/{0}", "/credentials/{0}"]
        writes += ["/volume_response/{0}/a/info", "/volume_response/{0}/a/chunk"]
        assert len(reads + writes) == len(server.app.wildcard_router.rules)
        for path in reads + writes:
            with pytest.raises(urllib.error.HTTPError, match="404"):
                direct.open(site + path.format("0" * 40, volume), b"{}" if path in writes else None)
        with pytest.raises(urllib.error.HTTPError, match="403"):
            direct.open(f"{site}/credentials/{token}", json.dumps({"key": "gcs"}).encode())


@pytest.mark.skipif(sys.platform != "linux" or os.getuid() != 0, reason="makes a socket as another user")
@pytest.mark.parametrize("host", ["127.0.0.1", "::ffff:127.0.0.1"])
@pytest.mark.parametrize(
    ("user", "any_user", "served"), [(0, False, True), (65534, False, False), (65534, True, True)]
)
def test_another_user_is_turned_away_even_with_the_address(caplog, host, user, any_user, served):
    os.seteuid(user)  # a socket belongs to whoever made it
    try:
        client = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError:
        pytest.skip("needs IPv6")
    finally:
        os.seteuid(0)
    answer = b""
    with serving(tiny_scene(), 0, any_user=any_user) as address, client, contextlib.suppress(ConnectionError):
        client.connect((host, urlsplit(address).port))
        client.sendall(f"GET {urlsplit(address).path} HTTP/1.0\r\n\r\n".encode())
        answer = client.recv(15)
    assert answer == (b"HTTP/1.1 200 OK" if served else b"")
    assert ("--any-user" in caplog.text) != served


def test_the_port_is_the_one_asked_for():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with serving(tiny_scene(), port) as address:
        assert address.startswith(f"http://127.0.0.1:{port}/")


def test_a_missing_extra_is_named_and_png_needs_none(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "neuroglancer", None)
    write_volume(name := tmp_path / "a.npy", np.ones((1, 3, 4), np.uint8))
    assert "[view]" in cli("view", name, code=2).stderr
    cli("view", name, "--png", tmp_path / "a.png")
