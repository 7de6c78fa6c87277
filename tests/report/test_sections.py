"""`volnet view --png`, and how volumes are placed and coloured."""

import contextlib
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

import volnet
from volnet import write_volume
from volnet.geometry import Box
from volnet.report import sections
from volnet.report.colours import label_colours, matched, shade
from volnet.report.files import check_drawing
from volnet.report.layers import Layer, Scene, make_layer, make_scene
from volnet.synthetic import generate_tissue
from volnet.volumes import ArrayVolume, View, open_volume, read_volume, resolve_region


def triples(values):
    return st.tuples(values, values, values)


@pytest.fixture
def scene_of(tmp_path):
    """Store arrays, each with its options, and open them together."""
    with contextlib.ExitStack() as closer:

        def make(*volumes, region=None):
            opened = []
            for suffix, array, options in volumes:
                write_volume(name := tmp_path / f"{len(list(tmp_path.iterdir()))}{suffix}", array, **options)
                opened.append(closer.enter_context(open_volume(name)))
            return make_scene(opened, [None] * len(opened), resolve_region(opened[0], region), None)

        yield make


def test_three_sections_show_an_object_in_proportion_beside_a_true_scale_bar(cli, tmp_path, pixels, hostile):
    image = np.random.default_rng(0).integers(100, 150, (12, 80, 120), np.uint8)
    image[0, :9], image[-1, -9:] = 0, 255
    labels = np.zeros((8, 50, 70), np.uint64)
    labels[1:5, 10:30, 20:50] = 2**53 + 1  # 160 x 80 x 120 nm, from voxel 3,30,50 of the image
    write_volume(raw := tmp_path / f"{hostile}.h5", image, voxel_size=(40, 4, 4), offset=(0, 0, 0))
    write_volume(ids := tmp_path / "ids.h5", labels, voxel_size=(40, 4, 4), offset=(80, 80, 120))
    png = tmp_path / "new folder" / "look.png"
    assert cli("view", raw, ids, "--at", "4,35,60", "--png", png).stdout == f"{png}\n"

    picture = pixels(png).astype(int)
    coloured = ndimage.binary_opening(np.ptp(picture, axis=-1) > 25, np.ones((7, 7)))
    xy, yz, xz = sorted(
        ndimage.find_objects(ndimage.label(coloured)[0]), key=lambda s: s[0].start + s[1].start / 9
    )
    [bar] = [
        box
        for box in ndimage.find_objects(
            ndimage.label(ndimage.binary_opening(picture.max(-1) < 9, np.ones((7, 60))))[0]
        )
        if box[0].start > 0.93 * len(picture)
    ]
    nm = 100 / (bar[1].stop - bar[1].start)
    sizes = [[nm * (part.stop - part.start) for part in box] for box in (xy, yz, xz)]
    np.testing.assert_allclose(sizes, [[80, 120], [80, 160], [160, 120]], rtol=0.06)
    left = bar[1].start  # of the section, too
    assert nm * (xy[1].start - left) == pytest.approx(4 * 50, rel=0.04)


@pytest.mark.parametrize(
    ("room", "size", "bar"),
    [
        (833, (1, 1, 1), (500, "500 nm")),
        (1000, (1, 1, 1), (1000, "1 µm")),
        (0.3, (1, 1, 1), (0.2, "0.2 nm")),
        (2.5e6, (1, 1, 1), (2e6, "2 mm")),
        (49, None, (20, "20 voxels")),
    ],
)
def test_scale_bars_are_round(room, size, bar):
    assert sections.scale_bar(room, size) == bar


@given(
    triples(st.sampled_from([0.5, 1, 2, 3])),
    triples(st.integers(-8, 8)),
    triples(st.integers(-3, 6)),
    st.booleans(),
)
def test_a_layer_gives_the_value_under_each_voxel(scale, halves, start, crop):
    array = np.arange(1, 1 + 2 * 3 * 4 * 5).reshape(2, 3, 4, 5)
    shift, box = np.divide(halves, 2), Box.of((2, 3, 4), start)
    layer = Layer(ArrayVolume(array), "image", (0, 1), np.array(scale), shift)
    values, covered = (layer.cropped(box) if crop and layer.box.intersect(box).size else layer).read(box)
    for voxel in itertools.product(*map(range, box.shape)):
        own = np.floor((np.add(voxel, start) + 0.5 - shift) / scale).astype(int)
        inside = (own >= 0).all() and (own < array.shape[1:]).all()
        assert covered[voxel] == inside
        assert values[:, *voxel].tolist() == (array[:, *own].tolist() if inside else [0, 0])


def test_kinds_are_guessed_and_stacked_whatever_their_order(scene_of):
    raw, labels = generate_tissue((8, 24, 28), 0)
    edges = np.zeros((3, *raw.shape), np.float32)
    edges[0] = 1
    scene = scene_of(
        (".h5", labels, {}),
        (".raw", edges, {"offsets": [[-1, 0, 0], [0, -1, 0], [0, 0, -1]]}),  # stored as x, y, z
        (".h5", labels % 2 == 0, {}),
        (".h5", np.where(raw > 128, 0.99, 0.01), {}),
        (".h5", raw, {"voxel_size": 9}),
    )
    assert [layer.kind for layer in scene.layers] == [
        "image",
        "probabilities",
        "affinities",
        "mask",
        "labels",
    ]
    assert scene.voxel_size == (9, 9, 9)
    np.testing.assert_array_equal(scene.layers[2].volume.read(), edges)


def test_a_region_keeps_every_layer_in_place(scene_of):
    numbered = np.arange(4 * 6 * 8, dtype=np.uint32).reshape(4, 6, 8)
    scene = scene_of(
        (".h5", numbered, {"voxel_size": 2, "offset": (2, 4, 6)}),
        (".h5", numbered[1:, 2:, 3:], {"voxel_size": 2, "offset": (4, 8, 12)}),
        region="2:4,3:6,4:7",
    )
    assert (scene.origin, scene.centre) == ((1, 2, 3), (3, 4, 5))
    for layer in scene.layers:
        np.testing.assert_array_equal(layer.read(scene.box)[0], numbered[2:4, 3:6, 4:7])
        assert layer.volume.info.shape == (2, 3, 3)


def test_only_three_bounded_sections_of_a_vast_volume_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(sections, "MOST_SIDE", 32)
    read, small = [], ArrayVolume(np.zeros((1, 1, 1), np.uint8))
    vast = View(
        small, small.info.replace(shape=(10_000,) * 3), lambda box: read.append(box) or np.ones(box.shape)
    )
    scene = Scene([make_layer(vast, vast, "labels")], (8, 4, 4), (0, 0, 0), vast.info.box, (0, 5000, 9999))
    sections.draw_planes(scene, check_drawing(tmp_path / "vast.png"))
    assert list(map(str, read)) == [
        "0:1,4984:5016,9968:10000",
        "0:16,5000:5001,9968:10000",
        "0:16,4984:5016,9999:10000",
    ]


def test_volumes_that_do_not_fit_are_still_shown_with_a_warning(cli, tmp_path):
    write_volume(first := tmp_path / "first.npy", np.ones((2, 3, 4), np.uint8))
    write_volume(turned := tmp_path / "turned.npy", np.ones((4, 3, 2), np.uint8))
    write_volume(
        far := tmp_path / "日本.h5", np.ones((2, 3, 4), np.uint8)[:1], voxel_size=1, offset=(50, 0, 0)
    )
    notices = cli("view", "--raw", first, turned, "--labels", far, "--png", tmp_path / "a.png").stderr
    assert "look transposed" in notices
    assert "日本.h5 lies at 50:51,0:3,0:4, outside" in notices
    assert "first.npy: image" in notices


def test_mistakes_are_refused_and_no_other_file_is_lost(cli, tmp_path, pixels):
    write_volume(name := tmp_path / "a.npy", np.full((1, 3, 4), 0.5))
    (theirs := tmp_path / "slice.png").write_bytes(b"somebody's data")
    for arguments, message in {
        (): "nothing to show",
        (name, "--png", theirs): "volnet did not draw it",
        (name, "--png", name): "ends in .png",
        (name, "--png", name / "a.png"): "Cannot write",
        (name, "--png", tmp_path / "a.png", "--port", 1): "takes no --port",
        (name, "--png", tmp_path / "a.png", "--at", "0,3,0"): "within 0:1,0:3,0:4",
        ("--labels", name, "--png", tmp_path / "a.png"): "which is no label",
        (tmp_path / "b.npy", "--png", tmp_path / "a.png"): 'Did you mean "a.npy"',
    }.items():
        assert message in cli("view", *arguments, code=2).stderr
    assert theirs.read_bytes() == b"somebody's data"
    assert not (tmp_path / "a.png").exists()
    cli("view", name, "--png", theirs, "--overwrite")
    assert volnet.view(name, png=theirs, at=(0, 1, 2)) == theirs
    assert pixels(theirs).size


def test_view_does_not_import_torch(imports_torch, tmp_path):
    write_volume(name := tmp_path / "a.npy", np.ones((1, 3, 4), np.uint8))
    assert not imports_torch("view", name, "--png", tmp_path / "a.png")


def test_near_ids_get_unlike_colours():
    for first in (1, 2**24, 2**53, 2**64 - 60):
        colours = label_colours(np.arange(50, dtype=np.uint64) + np.uint64(first))
        assert np.abs(np.diff(colours, axis=0)).max(axis=1).min() > 0.3


@pytest.mark.parametrize("values", [[np.nan, np.inf], [3, 3], [0, 0], [np.nan, 1e300], [-1, -1]])
def test_odd_images_get_valid_greys(values):
    grey = shade(np.array([values], float))
    assert ((grey >= 0) & (grey <= 1)).all()


def test_a_segment_takes_its_objects_colour_and_a_split_still_shows():
    truth, segments = np.array([1, 1, 1, 2, 2, 3, 0]), np.array([5, 5, 4, 1, 1, 1, 0])
    assert matched(segments, truth).tolist() == [1, 1, 7, 2, 2, 2, 0]


@pytest.mark.parametrize(
    ("kind", "value", "limits"),
    [
        ("image", 0, (0, 255)),
        ("affinities", 0, (0, 255)),
        ("affinities", 1, (0, 1)),
        ("affinities", 9, (0, 255)),
    ],
)
def test_the_contrast_of_bytes_survives_blank_samples(kind, value, limits):
    volume = ArrayVolume(np.full((3, 2, 2, 2), value, np.uint8))
    assert make_layer(volume, volume, kind).limits == limits


@pytest.mark.parametrize("form", ["as stored", "from 0 to 1", "saturated"])
def test_labels_lie_over_a_fluorescence_image(shared, scene_of, monkeypatch, tmp_path, form):
    raw, labels = (read_volume(f"{shared}/data/nuclei.h5:/plant_a/{name}") for name in ("raw", "labels"))
    unit = np.float32(raw / raw.max())
    image = {"as stored": raw, "from 0 to 1": unit, "saturated": np.where(unit > 0.2, 0.99, unit / 9)}[form]
    drawn = []
    monkeypatch.setattr(sections, "_draw_plane", lambda axes, pixels, *place: drawn.append(pixels))
    sections.draw_planes(scene_of((".h5", image, {}), (".h5", labels, {})), check_drawing(tmp_path / "a.png"))
    xy, inside = drawn[-3], labels[50] > 0
    np.testing.assert_array_equal(np.ptp(xy, axis=-1) > 0, inside)
    assert np.corrcoef(xy[~inside][:, 0], image[50][~inside])[0, 1] > 0.95


def test_a_picture_never_replaces_an_input(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "slices").mkdir()
    for name in ("em.png", "other.png", "slices/0.png", "slices/1.png"):
        Image.fromarray(np.arange(20, dtype=np.uint8).reshape(4, 5)).save(name)
    (tmp_path / "link.png").symlink_to("em.png")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.png")}
    for line in (
        "em.png --png em.png",
        "other.png --labels em.png --png link.png",
        "other.png --region-of em.png --png em.png",
        "slices --png slices/1.png",
        "slices/*.png --png slices/1.png",
    ):
        assert "input" in cli("view", *line.split(), "--overwrite", code=2).stderr
    assert {path: path.read_bytes() for path in before} == before
