"""The proofreading page, in a browser and through its requests.

The project is a row of six bars along x. At the start, the first three are one segment:

    fragment    1      2      3      4      5      6
    contact       0.95   0.56   0.44   0.05   0.36
"""

import base64
import contextlib
import gzip
import json
import socket
import socketserver
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest

import volnet
from volnet.geometry import Box
from volnet.proofreading.page import serving
from volnet.proofreading.page.surfaces import Surface
from volnet.proofreading.page.voxels import cached, open_voxels
from volnet.proofreading.project import Project
from volnet.volumes import ArrayVolume

SHAPE, BAR = (6, 20, 48), 8
ORANGE, BLUE = (255, 138, 31), (31, 162, 255)
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
DRAWN = "() => { frames[0].viewer.display.draw(); return frames[0].viewer.display.canvas.toDataURL() }"
# Look at a place 3 voxels to the left of x, and give the pixel of x in the first section.
PIXEL = """x => {
    const { viewer } = frames[0];
    viewer.position.restoreState([3.5, 10, x - 3]);
    viewer.display.draw();
    const panel = [...viewer.display.panels].find((each) => each.sliceView).element.getBoundingClientRect();
    const left = document.querySelector("iframe").offsetLeft + panel.x;
    return [left + panel.width / 2 + 3 / viewer.crossSectionScale.value, panel.y + panel.height / 2];
}"""


def start_project(folder, fragments, affinities, raw=None, **placed):
    arrays = {"fragments": fragments, "affinities": affinities, "raw": raw}
    names = {key: folder.with_name(f"{key}.h5") for key, array in arrays.items() if array is not None}
    for key, name in names.items():
        stamp = {"offsets": [[-1, 0, 0], [0, -1, 0], [0, 0, -1]]} if key == "affinities" else {}
        volnet.write_volume(name, arrays[key], **placed, **stamp)
    volnet.proofread(folder, threshold=0.5, favour_small=0, list=0, **names)
    return folder


@pytest.fixture
def folder(tmp_path):
    bars = np.broadcast_to(np.arange(SHAPE[2], dtype=np.uint32) // BAR + 1, SHAPE)
    affinities = np.ones((3, *SHAPE), np.float32)
    affinities[2, :, :, BAR::BAR] = 0.95, 0.56, 0.44, 0.05, 0.36
    raw = np.random.default_rng(0).integers(60, 200, SHAPE, np.uint8)
    return start_project(tmp_path / "project", bars, affinities, raw, voxel_size=(30, 10, 10))


def rows(folder):
    """The answers on the disk, each with its lower fragment first."""
    found = (map(int, line.split(",")) for line in (folder / "answers.csv").read_text().split()[1:])
    return [(min(a, b), max(a, b), same) for a, b, same in found]


def written(folder):
    """The bars of each segment in the labels of --out."""
    volnet.proofread(folder, out=(name := folder.with_name("labels.h5")), overwrite=True)
    ids = volnet.read_volume(name)[0, 0, ::BAR]
    return sorted((np.flatnonzero(ids == each) + 1).tolist() for each in np.unique(ids))


class Tab:
    def __init__(self, page):
        self.page = page
        self.settle(None)

    def settle(self, before):
        """Wait until another picture than `before` has been seen."""
        self.page.wait_for_function(
            "before => document.body.dataset.loaded != before && !document.querySelector(':disabled')",
            arg=before,
            polling=50,
        )

    @contextlib.contextmanager
    def changing(self):
        before = self.page.get_attribute("body", "data-loaded")
        yield
        self.settle(before)

    def press(self, key):
        with self.changing():
            self.page.keyboard.press(key)

    def pick(self, bar):
        with self.changing():
            self.page.mouse.move(0, 0)
            self.page.mouse.dblclick(*self.page.evaluate(PIXEL, (bar - 0.5) * BAR))

    def __getitem__(self, name):
        return self.page.inner_text(f"#{name}")


def has_colour(picture, colour):
    """Whether some pixels have its hue, however they are shaded or blended with grey."""
    tints = picture - picture.mean(axis=-1, keepdims=True)
    wanted = colour - np.mean(colour)
    lengths = np.linalg.norm(tints, axis=-1)
    return np.count_nonzero((lengths > 25) & (tints @ wanted > 0.98 * lengths * np.linalg.norm(wanted))) > 20


def test_answering_undoing_joining_parting_checking_and_reloading(visit, folder, pixels):
    first = Project(folder).questions()[0]
    pair = (min(first.a, first.b), max(first.a, first.b))
    with serving(Project(folder)) as address:
        tab = Tab(page := visit(address, 640, 400))
        position = page.evaluate("Array.from(frames[0].viewer.position.value)")
        assert position == [at + 0.5 for at in first.position]
        page.wait_for_function("frames[0].viewer.isReady()", polling=100)
        picture = pixels(base64.b64decode(page.evaluate(DRAWN).split(",")[1])).astype(float)
        height, width = np.floor_divide(picture.shape[:2], 2)
        for panel in (picture[:height, :width], picture[height:, :width]):  # a section, and 3D
            assert has_colour(panel, ORANGE) and has_colour(panel, BLUE)

        with tab.changing():  # a key that bounces, and one that is held
            page.evaluate(
                """() => [false, false, true].forEach((repeat) =>
                    document.body.dispatchEvent(new KeyboardEvent("keydown", {key: "s", repeat})))"""
            )
        assert rows(folder) == [(*pair, 1)] and tab["result"].startswith("Saved")
        tab.press("u")
        assert rows(folder) == [] and page.evaluate("Array.from(frames[0].viewer.position.value)") == position
        tab.press("k")
        assert rows(folder) == [] and "1 skipped" in tab["progress"]
        tab.press("u")
        tab.press("d")
        assert rows(folder) == [(*pair, 0)]
        with tab.changing():
            page.click("#undo")

        tab.pick(4)
        tab.pick(5)
        assert "join" in tab["same"]
        tab.press("s")
        tab.press("c")
        assert "checked" in tab["sides"] and len(Project(folder).checked()) == 1
        tab.press("Escape")
        tab.pick(1)
        tab.pick(3)
        assert tab["sides"].count("voxels") == 2 and "part" in tab["different"]
        tab.press("d")
        assert rows(folder) == [(4, 5, 1), (1, 3, 0)]

        page.reload()
        tab.settle(None)
        assert "1 joined, 1 parted" in tab["progress"]
        page.close()
    assert written(folder) == [[1, 2], [3], [4, 5], [6]]


@contextlib.contextmanager
def tunnel(address, near=0):
    """The same page at another port, as through `ssh -L`."""

    def pump(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
                threading.Thread(target=pump, args=(far, self.request), daemon=True).start()
                pump(self.request, far)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = allow_reuse_address = True

    port = urlsplit(address).port
    with Server(("127.0.0.1", near), Forward) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield address.replace(f":{port}/", f":{server.server_address[1]}/")
        server.shutdown()


@pytest.mark.skipif(sys.platform == "win32", reason="lists a process's sockets")
def test_a_tunnel_a_contradiction_a_kill_and_a_restart(visit, folder, installed):
    with subprocess.Popen([installed, "proofread", folder], stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().strip()
            listening = [
                each for each in psutil.Process(process.pid).net_connections() if each.status == "LISTEN"
            ]
            assert [tuple(each.laddr) for each in listening] == [("127.0.0.1", urlsplit(address).port)]
            with tunnel(address) as near:
                tab = Tab(page := visit(near, 480, 300))  # which fails if the page asks the far port
                tab.press("s")
                ((a, b, _),) = rows(folder)
                asked = tab["sides"]
                with tab.changing(), (folder / "answers.csv").open("a") as file:
                    file.write("5,6,1\n5,6,0\n")
                assert "line 3 (5 and 6 are the same) is overruled" in tab["contradictions"]
                assert tab["sides"] == asked
                process.kill()
                page.wait_for_selector("#error:has-text('does not answer')")
                page.close()
        finally:
            process.kill()
    assert rows(folder) == [(a, b, 1), (5, 6, 1), (5, 6, 0)]

    with serving(Project(folder)) as address, tunnel(address, urlsplit(near).port) as near:
        tab = Tab(page := visit(near, 480, 300))
        tab.press("u")
        assert not page.is_visible("#contradictions") and "part" in tab["different"]
        page.close()
    assert [5, 6] in written(folder)


def ask(address, action, state=None, **more):
    body = json.dumps({"action": action, "shown": state["shown"] if state else {}, **more}).encode()
    return json.load(DIRECT.open(address + "project", body))


def fragments_of(state):
    return tuple(sorted(each["fragment"] for each in state["shown"]["picks"]))


def test_a_stale_tab_answers_the_question_that_it_shows(folder):
    with serving(Project(folder)) as address:
        one, two = ask(address, "next"), ask(address, "next")
        assert ask(address, "poll", two) == {}
        following = ask(address, "same", one)
        assert following["mended"] == [one["sides"][0]["segment"] != one["sides"][1]["segment"]]
        assert fragments_of(following) != (pair := fragments_of(two))
        assert "Look again" in ask(address, "undo", two)["result"] and rows(folder) == [(*pair, 1)]
        assert fragments_of(ask(address, "poll", two)) == pair
        assert len(ask(address, "different", two)["contradictions"]) == 1
        assert rows(folder) == [(*pair, 1), (*pair, 0)]

        picked = ask(address, "pick", point=[0, 0, 47])
        ask(address, "same", ask(address, "pick", picked, point=[0, 0, 0]))
        assert "Look again" in ask(address, "check", picked)["result"]
        assert not len(Project(folder).checked())


def test_what_cannot_be_done_is_said_and_changes_nothing(folder):
    with serving(Project(folder)) as address:
        picked = ask(address, "pick", point=[0, 0, 0])
        assert "one fragment" in ask(address, "pick", picked, point=[1, 1, 1])["error"]
        assert "no segment" in ask(address, "pick", point=[0, 0, -1])["error"]
        assert "two sides" in ask(address, "same", picked)["error"]
        question = ask(address, "next")
        assert "one segment" in ask(address, "check", question)["error"]
        assert "nothing to undo" in ask(address, "undo", question)["result"]
        (folder / "answers.csv").write_text("a,b,same\n1,2,perhaps\n")
        assert "answers.csv:2" in ask(address, "same", question)["error"]
        (folder / "answers.csv").write_text("a,b,same\n")
        for _ in range(10):
            question = ask(address, "different", question) if question["sides"] else question
        assert question["sides"] == [] and written(folder) == [[1], [2], [3], [4], [5], [6]]


def test_a_click_on_a_surface_picks_its_own_side(folder):
    with serving(Project(folder)) as address:
        both = ask(address, "pick", ask(address, "pick", point=[0, 0, 20]), point=[0, 0, 28])
        for colour, fragment in ((0, 4), (1, 3), (2, 4)):
            assert fragments_of(ask(address, "pick", both, point=[2, 5, 25], colour=colour)) == (fragment,)


def test_the_far_surface_of_a_question_that_was_left_is_not_made(folder, monkeypatch):
    monkeypatch.setattr("volnet.proofreading.page.surfaces._CELL", 4)
    with serving(Project(folder)) as address:
        state = ask(address, "next")
        far = f"{address}colours/{state['shown']['colouring']}/surfaces/1:far"
        assert len(DIRECT.open(far).read()) > 4
        ask(address, "skip", state)
        assert DIRECT.open(far).read() == bytes(4)


def test_every_route_asks_for_the_token(folder):
    with serving(Project(folder)) as address:
        number = ask(address, "next")["shown"]["colouring"]
        paths = ["", "page.js", "project", "image/info", "image/voxels/0-2_0-2_0-2", f"colours/{number}/info"]
        paths += [f"colours/{number}/voxels/0-2_0-2_0-2", f"colours/{number}/surfaces/1:near"]
        for path in paths:
            DIRECT.open(address + path).close()
            with pytest.raises(urllib.error.HTTPError, match="404"):
                DIRECT.open(f"{address.partition('/v/')[0]}/v/{'0' * 40}/{path}")


def test_the_image_and_the_colours_lie_on_the_fragments_of_a_region(folder):
    names = {key: folder.with_name(f"{key}.h5") for key in ("fragments", "affinities")}
    ramp = np.arange(np.prod(SHAPE), dtype=np.uint16).reshape(SHAPE) % 251
    volnet.write_volume(raw := folder.with_name("ramp.h5"), ramp, voxel_size=(30, 10, 10))
    part = folder.with_name("part")
    volnet.proofread(part, raw=raw, region="1:5,3:20,9:40", threshold=0.5, favour_small=0, list=0, **names)
    with serving(Project(part)) as address:
        both = ask(address, "pick", ask(address, "pick", point=[0, 0, 0]), point=[0, 0, 30])
        image = DIRECT.open(address + "image/voxels/2-31_1-9_0-4").read()
        colours = DIRECT.open(f"{address}colours/{both['shown']['colouring']}/voxels/0-31_0-1_0-1").read()
    assert np.corrcoef(np.frombuffer(image, np.uint8), ramp[1:5, 4:12, 11:40].ravel())[0, 1] > 0.999
    colours = np.frombuffer(gzip.decompress(colours), np.uint16)
    assert (colours[:15] == 1).all() and (colours[15:23] > 3).all() and (colours[23:] == 2).all()


def test_an_image_that_cannot_be_placed_is_refused(folder, cli):
    volnet.write_volume(other := folder.with_name("other.npy"), np.zeros((3, 4, 5), np.uint8))
    assert "the image that --raw names" in cli("proofread", folder, "--raw", other, code=2).stderr


def test_a_cached_volume_reads_as_the_volume():
    array, rng = np.arange(7 * 11 * 13).reshape(7, 11, 13), np.random.default_rng(0)
    volume = cached(ArrayVolume(array), (2, 4, 5))
    for _ in range(30):
        box = Box(*map(tuple, np.sort(rng.integers(0, np.add(array.shape, 1), (2, 3)), axis=0).tolist()))
        np.testing.assert_array_equal(volume.read(box), array[box.slices])


def test_a_surface_is_closed_and_whole_across_many_cells(tmp_path, monkeypatch):
    """A bent tube that touches nothing is followed, and a far piece is found by its contact."""
    monkeypatch.setattr("volnet.proofreading.page.surfaces._CELL", 16)
    fragments = np.zeros((20, 70, 90), np.uint32)
    fragments[4:12, 6:14, 4:84] = fragments[4:12, 6:64, 76:84] = 1
    fragments[6:14, 50:58, 4:12], fragments[6:14, 50:58, 12:20] = 2, 3
    affinities = np.maximum(volnet.affinities_from_labels(fragments), 0.2)
    project = Project(start_project(tmp_path / "project", fragments, affinities, voxel_size=(8, 5, 5)))
    with open_voxels(project) as voxels:
        members = np.arange(4) == voxels.fragments.read()[[8, 8], [8, 52], [8, 8]][:, None]
        surface = Surface(voxels, members.any(axis=0), (8, 8, 8))
        near, far = surface.near(), surface.far(project.graph.contacts, lambda: True)
        assert surface.far(project.graph.contacts, lambda: False) == bytes(4)

    def corners(mesh):
        end = 4 + 12 * int.from_bytes(mesh[:4], "little")
        return np.frombuffer(mesh[4:end], "<f4").reshape(-1, 3)[
            np.frombuffer(mesh[end:], "<u4").reshape(-1, 3)
        ]

    triangles = np.concatenate([corners(near), corners(far)]).astype(float) / (5, 5, 8)
    np.testing.assert_allclose(triangles.min(axis=(0, 1)), (4, 6, 4), atol=1.01)
    np.testing.assert_allclose(triangles.max(axis=(0, 1)), (84, 64, 14), atol=1.01)
    normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    np.testing.assert_allclose(normals.sum(axis=0), 0, atol=0.1)
    volume = np.linalg.det(triangles).sum() / 6
    assert volume == pytest.approx(np.isin(fragments, (1, 2)).sum(), rel=0.1)
