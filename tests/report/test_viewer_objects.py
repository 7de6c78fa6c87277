"""Meshes, skeletons and the table in Neuroglancer, in a browser."""

import base64
import contextlib
import json
import urllib.error
import urllib.request

import numpy as np
import pytest
from shape_samples import capsule

import volnet
from volnet.report.attachments import open_attachments
from volnet.report.layers import make_scene
from volnet.report.viewer import serving
from volnet.volumes import open_volume

BIG_ID, SIDE = 2**64 - 2, 240
SIZE, OFFSET = np.array([12, 4, 6]), np.array([2400, -400, 60])
A, B, RADIUS = np.array([60, 50, 50]), np.array([60, 110, 250]), 30
READY = "window.viewer?.layerManager.managedLayers.length > 0 && viewer.isReady()"
LOOK = """state => {
    viewer.state.restoreState(state);
    viewer.showAxisLines.value = viewer.showDefaultAnnotations.value = viewer.showScaleBar.value = false;
}"""
DRAWN = "() => (viewer.display.draw(), viewer.display.canvas.toDataURL())"


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Show a tube's labels with whatever is named."""
    monkeypatch.chdir(tmp_path)
    labels = capsule((11, 40, 52), A, B, RADIUS, SIZE) * np.uint64(BIG_ID)
    volnet.write_volume("labels.h5", labels, voxel_size=SIZE, offset=OFFSET)
    volnet.write_volume("bare.h5", labels)
    with contextlib.ExitStack() as closer:

        def serve(*names, labels="labels.h5", **reading):
            volume = closer.enter_context(open_volume(labels, volnet.volumes.ReadOptions(**reading)))
            scene = make_scene([volume], ["labels"], volume.info.box, None)
            return closer.enter_context(
                serving(scene, 0, [a for name in names for a in open_attachments(name)])
            )

        yield serve


def drawn_from_above(page, pixels, corner, size):
    """The y and x of the coloured pixels in the 3D view, in nm from the first voxel's centre.

    The viewer takes the labels to start at the voxel `corner`, and their voxels to have this `size`.
    """
    page.wait_for_function(READY, polling=100)
    middle, height = np.array([60, 80, 150]), 90  # which counts the shortest side of a voxel
    view = {"layout": {"type": "3d", "orthographicProjection": True}, "projectionScale": height}
    page.evaluate(LOOK, view | {"position": (middle / SIZE + corner + 0.5).tolist()})
    page.wait_for_function(f"() => (viewer.display.draw(), {READY})", polling=100)
    picture = pixels(base64.b64decode(page.evaluate(DRAWN).split(",")[1]))
    picture = picture[-round(page.locator(".neuroglancer-rendered-data-panel").bounding_box()["height"]) :]
    page.close()
    places = np.argwhere(picture.max(axis=-1) > 20) + 0.5 - np.divide(picture.shape[:2], 2)
    return places * height / len(picture) * (min(size) * SIZE / size)[1:] + middle[1:]


@pytest.mark.parametrize(
    ("command", "format", "labels", "size"),
    [
        ("mesh", "precomputed", "labels.h5", SIZE),
        ("mesh", "ply", "bare.h5", SIZE),  # made in voxels, and shown in nm
        ("mesh", "obj", "bare.h5", None),
        ("skeletonize", "precomputed", "labels.h5", SIZE),
        ("skeletonize", "swc", "labels.h5", SIZE),
    ],
)
def test_a_shape_is_drawn_where_its_labels_lie(served, visit, pixels, command, format, labels, size):
    getattr(volnet, command)(labels, "shapes", format=format)
    page = visit(served("shapes", labels=labels, voxel_size=size), SIDE, SIDE)
    corner = OFFSET / SIZE * (labels == "labels.h5")
    places = drawn_from_above(page, pixels, corner, (1, 1, 1) if size is None else size)
    margin, slack = (RADIUS, 6) if command == "mesh" else (0, 12)
    np.testing.assert_allclose([places.min(0), places.max(0)], [A[1:] - margin, B[1:] + margin], atol=slack)


def test_the_table_gives_the_segments_properties(served, visit, hostile, tmp_path):
    """It was saved by a spreadsheet with decimal commas, with a name and an empty cell added."""
    volnet.measure("labels.h5", "objects.csv")
    header, row = (tmp_path / "objects.csv").read_text("utf-8").splitlines()
    names, cells = (line.replace(",", ";").replace(".", ",") for line in (header, row))
    name = hostile.replace('"', '""')
    (tmp_path / "edited.csv").write_text(f'{names};Name;score\r\n{cells};"{name}";\r\n', "utf-8-sig")
    page = visit(served("edited.csv"), 700, 400)
    page.wait_for_function(READY, polling=100)
    page.evaluate("""() => {
        const labels = viewer.layerManager.managedLayers[0];
        viewer.state.restoreState({layout: "3d", selectedLayer: {layer: labels.name, visible: true}});
        labels.layer.restoreState({tab: "segments", segmentQuery: "voxels>5 |voxels |volume_um3 |score"});
    }""")
    entry = page.locator(".neuroglancer-segment-list-entry:not(.neuroglancer-segment-list-header)").last
    assert entry.locator(".neuroglancer-segment-list-entry-id").text_content() == str(BIG_ID)
    assert entry.locator(".neuroglancer-segment-list-entry-name").text_content() == hostile
    shown = map(float, entry.locator(".neuroglancer-segment-list-entry-extra-property").all_text_contents())
    voxels, volume = map(float, row.split(",")[1:3])
    assert sorted(shown) == pytest.approx([0, volume, voxels], rel=1e-2)
    page.close()


def test_only_shapes_are_served_and_only_with_the_token(served, tmp_path):
    volnet.mesh("labels.h5", "out", format="precomputed")
    volnet.mesh("labels.h5", "plain", format="obj")
    (tmp_path / "out/notes.txt").write_text("private")
    site, token = served("out", "plain").rstrip("/").split("/v/")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert "sharding" in json.load(direct.open(f"{site}/objects/{token}/0/info"))
    assert len(direct.open(f"{site}/objects/{token}/1/{BIG_ID}").read()) > 1000
    for path in (f"{'0' * 40}/0/info", f"{token}/0/notes.txt", f"{token}/0/..%2Flabels.h5", f"{token}/1/5:0"):
        with pytest.raises(urllib.error.HTTPError, match="404"):
            direct.open(f"{site}/objects/{path}")


def test_what_cannot_be_shown_is_refused(served, cli, tmp_path):
    volnet.skeletonize("labels.h5", "out")
    (tmp_path / "other.csv").write_text("a,b\n1,2\n")
    volnet.skeletonize("labels.h5", "cut.precomputed")
    (tmp_path / "cut.precomputed/0.shard").write_bytes(b"short")
    np.save("image.npy", np.zeros((2, 3, 4), np.uint8))
    for words, message in {
        ("out",): "shown with their labels",
        ("--raw", "image.npy", "out"): "shown with their labels",
        ("labels.h5", "out", "--png", "a.png"): "Leave it out, or leave out out",
        ("labels.h5", f"out/{BIG_ID}.swc"): "Name its folder",
        ("labels.h5", "cut.precomputed"): "are damaged",
        ("labels.h5", "other.csv"): 'has no column "id"',
    }.items():
        assert message in cli("view", *words, code=2).stderr
