"""Labels that are not instance ids are read as meant or refused, alike in train, init and evaluate."""

import io
import json
import re
import shlex

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage, spatial

import volnet
from volnet.geometry import Box
from volnet.spec.load import load_spec
from volnet.targets.codes import UNKNOWN
from volnet.volumes import ArrayVolume, as_mask, open_volume
from volnet.volumes.labels import LabelOptions, as_labels, read_labels
from volnet.volumes.labels.pieces import connected_pieces

SHAPE = (16, 48, 48)
TRAIN = ("--steps", 0, "--engine", "direct", "--threads", 1, "--overwrite")


def make_cells():
    rng = np.random.default_rng(0)
    far, nearest = spatial.KDTree(rng.random((24, 3)) * SHAPE).query(np.indices(SHAPE).reshape(3, -1).T, k=2)
    image = 170 - 70 * np.exp(-((far[:, 1] - far[:, 0]) ** 2) / 4) + rng.normal(0, 10, len(far))
    return image.reshape(SHAPE).astype(np.uint8), (nearest[:, 0] + 1).reshape(SHAPE).astype(np.uint16)


def make_nuclei():
    rng, labels = np.random.default_rng(0), np.zeros(SHAPE, np.uint16)
    for number, place in enumerate(np.ndindex(1, 3, 3), 1):
        centre = np.array(place) * 16 + 8 + rng.integers(-2, 3, 3)
        labels[((np.moveaxis(np.indices(SHAPE), 0, -1) - centre) ** 2).sum(-1) <= 25] = number
    image = ndimage.gaussian_filter((labels > 0) * 800.0, 0.8) + rng.normal(200, 30, SHAPE)
    return image.astype(np.uint16), labels


(EM, CELLS), (LIGHT, NUCLEI) = make_cells(), make_nuclei()
FACES = ndimage.generate_binary_structure(3, 1)
WALLS = ndimage.grey_dilation(CELLS, footprint=FACES) != CELLS
INNER = ndimage.label(~WALLS)[0]
CORES = NUCLEI * ndimage.binary_erosion(NUCLEI)


def jpeg(array):
    files = [io.BytesIO() for _ in array]
    for file, section in zip(files, array, strict=True):
        Image.fromarray(section.astype(np.uint8)).save(file, "JPEG", quality=90)
    return np.array([np.asarray(Image.open(file)) for file in files])


def read(array, **options):
    return read_labels(ArrayVolume(array), LabelOptions(**options))


def assert_same_objects(found, expected):
    np.testing.assert_array_equal(found == 0, expected == 0)
    pairs = np.unique(np.array([found.ravel(), expected.ravel()], np.int64), axis=1)
    assert pairs.shape[1] == len(np.unique(found)) == len(np.unique(expected))


@pytest.fixture
def commands(cli, write_spec, tmp_path, monkeypatch):
    """Run the three commands on an image and its labels, and return their results."""
    monkeypatch.chdir(tmp_path)

    def run(image, labels, *options, code=0, names=("train", "init", "evaluate"), segments=CELLS):
        spec = write_spec(raw=image, labels=labels, source={"zero": "background"})
        np.save("segments.npy", segments)
        lines = {
            "train": (spec, *TRAIN),
            "init": ("raw.npy", "labels.npy", "--zero", "background", "--overwrite"),
            "evaluate": ("segments.npy", "labels.npy", "--json"),
        }
        return [cli(name, *lines[name], *options, code=code) for name in names]

    return run


@pytest.fixture
def codes_of(write_spec, make_sampler):
    """What training would take each voxel for."""

    def find(image, labels, **source):
        stack = make_sampler(write_spec(raw=image, labels=labels, source=source))[0].data[0].stack
        return stack.read_codes("output", Box.of(labels.shape))

    return find


@given(st.integers(0, 999), st.tuples(*[st.integers(1, 6)] * 3), st.booleans())
def test_pieces_are_scipys_for_any_block(seed, block, per_section):
    classes = np.random.default_rng(seed).choice(np.int16([-1, 0, 1, 1, 1, 2, 2]), (4, 7, 9))
    faces = FACES & ((np.arange(3) == 1) | (not per_section))[:, None, None]
    expected = ndimage.label(classes == 1, faces)[0] + 1000 * ndimage.label(classes == 2, faces)[0]
    pieces = connected_pieces(ArrayVolume(classes), per_section, block=block)
    assert_same_objects(pieces.read(), np.where(classes < 0, -1, expected))
    np.testing.assert_array_equal(pieces.read(Box((1, 2, 3), (4, 6, 8))), pieces.read()[1:, 2:6, 3:8])


@pytest.mark.parametrize("value", [True, np.uint8(255), np.uint16(65535), np.float32(1), np.int8(-1)])
def test_a_mask_is_its_pieces(value):
    assert_same_objects(read((NUCLEI > 0) * value).ids.read(), NUCLEI)


@pytest.mark.parametrize("mask", [WALLS, ~WALLS])
def test_a_membrane_map_of_either_polarity_is_its_cells(mask, codes_of):
    assert_same_objects(codes_of(EM, mask * np.uint8(255)), INNER)
    assert volnet.evaluate(INNER, mask)["voi"] == 0


def test_membranes_are_known_where_one_cell_fills_most_of_the_volume():
    cells = np.pad(CELLS, [(0, 0), (0, 48), (0, 48)], constant_values=99)
    walls = ndimage.grey_dilation(cells, footprint=FACES) != cells
    assert_same_objects(read(walls).ids.read(), ndimage.label(~walls)[0])


def test_ids_that_the_sample_missed_make_it_no_mask(monkeypatch):
    labels = np.where(NUCLEI > 0, 7, 0)
    labels[-1, -1, -1] = 9
    first = [(Box.of((12, 48, 48)), labels[:12])]
    monkeypatch.setattr("volnet.volumes.labels.gate.sample_blocks", lambda *_: first)
    np.testing.assert_array_equal(read(labels).ids.read(), labels)


@pytest.mark.parametrize(
    "marker",
    [np.int16(-1), np.int32(-100), np.uint8(255), np.int64(255), np.uint64(2**64 - 3), np.float32("nan")],
)
def test_markers_are_unknown(marker, codes_of):
    labels = CELLS.astype(marker.dtype)
    labels[..., 30:] = marker
    codes = codes_of(EM, labels)
    assert (codes[..., 30:] == UNKNOWN).all()
    assert_same_objects(codes[..., :30], CELLS[..., :30])
    assert volnet.evaluate(CELLS, labels)["voi"] == 0


def test_what_only_looks_like_a_marker_is_none():
    for ids in ((CELLS + 231).astype(np.uint8), (CELLS * 2700).view(np.int16)):
        np.testing.assert_array_equal(read(ids).ids.read(), ids)
    assert (read(np.where(CELLS == 1, 255, CELLS), trust_labels=True).ids.read() == 255).any()
    around = read(np.where(NUCLEI > 0, NUCLEI.astype(int), -1))
    np.testing.assert_array_equal(around.volume.read(), NUCLEI)


@pytest.mark.parametrize("ground", [(9, 200, 7, 0), (0, 0, 0, 255), (255, 255, 255, 255)])
def test_colours_are_ids_on_a_transparent_black_or_white_ground(ground, tmp_path):
    colours = np.random.default_rng(0).integers(1, 255, (10, 4), np.uint8) | np.uint8([0, 0, 0, 255])
    colours[0], colours[5, :3] = ground, 0 if ground[3] == 0 else 1
    Image.fromarray(colours[NUCLEI[8]]).save(tmp_path / "a.png")
    with open_volume(tmp_path / "a.png") as picture:
        assert_same_objects(as_labels(picture).read()[0], NUCLEI[8])
        np.testing.assert_array_equal(as_mask(picture).read()[0], NUCLEI[8] > 0)


@pytest.mark.parametrize(
    "image, labels, cause",
    [
        (EM, ndimage.zoom(CELLS[:, ::2, ::2] * 17, (1, 2, 2), order=1), "blending"),
        (EM, ndimage.zoom(CELLS[::2] * 17, (2, 1, 1), order=1), "blending"),
        (EM, jpeg(CELLS * 10), "lossily"),
        (CELLS, EM, "like an image"),
    ],
)
def test_what_is_no_labels_is_refused_unless_trusted(commands, image, labels, cause):
    for result in commands(image, labels, code=2):
        assert cause in result.stderr and "--trust-labels" in result.stderr
    commands(image, labels, "--trust-labels")


@pytest.mark.parametrize(
    "image, labels, objects",
    [
        (LIGHT, np.uint8(NUCLEI > 0) * 2 - (CORES > 0), CORES),
        (LIGHT, np.where(NUCLEI > 0, NUCLEI % 2 + 1, 0), NUCLEI),
        (EM, WALLS + np.uint8(1), INNER),
        (LIGHT, NUCLEI == 0, NUCLEI),
        (LIGHT, jpeg((NUCLEI > 0) * 255), NUCLEI),
    ],
)
def test_the_advised_foreground_gives_the_objects(commands, codes_of, image, labels, objects):
    refusals = commands(image, labels, code=2, segments=objects)
    (advice,) = {re.search(r"--foreground ([\d,]*\d)", result.stderr)[1] for result in refusals}
    results = commands(image, labels, "--foreground", advice, segments=objects)
    assert json.loads(results[2].stdout)["voi"] == 0
    assert load_spec("spec.yaml").data.train[0].foreground == tuple(map(int, advice.split(",")))
    assert_same_objects(codes_of(image, labels, zero="background", foreground=advice), objects)


@pytest.mark.parametrize(
    "labels",
    [
        CELLS + 30 * np.arange(16, dtype=np.uint16)[:, None, None],
        np.array([np.unique(section, return_inverse=True)[1].reshape(48, 48) + 1 for section in CELLS]),
    ],
)
def test_ids_of_one_section_count_there_only(commands, labels):
    assert "--per-section" in commands(EM, labels, code=2, names=["train"])[0].stderr
    commands(EM, labels, "--per-section", names=["train"])
    assert json.loads(commands(EM, labels, names=["init", "evaluate"])[1].stdout)["voi"] == 0
    for spec in ("spec.yaml", "runs/tiny/spec.yaml"):
        assert not any(z for z, _, _ in load_spec(spec).target.offsets)


@pytest.mark.parametrize(
    "labels, cause",
    [
        (np.roll(CELLS, (3, -4), (1, 2)), r"moved by \[0, -3, 4\]"),
        (CELLS[::-1], "flipped along z"),
        (CELLS[:, ::-1], "flipped along y"),
        (CELLS.swapaxes(1, 2), "transposed"),
        (np.rot90(CELLS, axes=(1, 2)), "turned"),
    ],
)
def test_labels_that_lie_elsewhere_are_refused(commands, labels, cause):
    assert all(re.search(cause, r.stderr) for r in commands(EM, labels, code=2, names=["train", "init"]))
    commands(EM, labels, "--trust-labels", names=["init"])


def test_labels_that_are_given_as_their_image_too_are_refused(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", CELLS)
    assert "both the image and its labels" in cli("init", "a.npy", "a.npy", code=2).stderr
    cli("init", "a.npy", "a.npy", "--trust-labels")


def test_labels_of_another_image_are_refused(shared):
    image, labels = (f"{shared}/data/fib25.h5:/{name}" for name in ("train/raw", "test/labels"))
    image = ArrayVolume(volnet.read_volume(image)[:80])
    with open_volume(labels) as stored, pytest.raises(volnet.InputError, match="do not follow"):
        read_labels(stored, LabelOptions(), image=image)


@pytest.mark.parametrize(
    "image, labels, unpainted",
    [
        (EM, CELLS, np.s_[10:]),
        (EM, CELLS, np.s_[4:6]),
        (EM, CELLS, np.s_[..., :9]),
        (LIGHT, NUCLEI, np.s_[8:]),
    ],
)
def test_unpainted_planes_are_unknown(codes_of, image, labels, unpainted):
    painted, expected = labels.copy(), labels.astype(int)
    painted[unpainted], expected[unpainted] = 0, UNKNOWN
    np.testing.assert_array_equal(codes_of(image, painted, zero="background"), expected)
    np.testing.assert_array_equal(codes_of(image, painted, zero="background", trust_labels=True), painted)


def test_lone_painted_sections_teach_nothing_along_z(commands):
    labels = CELLS * (np.arange(16) % 3 == 0)[:, None, None]
    assert "--per-section" in commands(EM, labels, code=2, names=["train"])[0].stderr
    commands(EM, labels, "--per-section", names=["train"])


@pytest.mark.parametrize(
    "image, labels",
    [(LIGHT, NUCLEI), (EM, WALLS), (EM, CELLS * (np.arange(16) % 3 == 0)[:, None, None])],
)
def test_the_command_that_init_prints_works(cli, tmp_path, monkeypatch, image, labels):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/spec").mkdir(parents=True)
    (tmp_path / "runs/spec/spec.yaml").write_text("another run's")
    np.save("raw.npy", image)
    np.save("labels.npy", labels)
    printed = cli("init", "raw.npy", "labels.npy").stdout.partition("with: volnet")[2]
    cli(*shlex.split(printed), *TRAIN[:-1], "--set", "data.holdout=0")


def test_init_refuses_what_train_would(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, array in {"em": EM, "few": CELLS * (CELLS < 4), "blank": EM * 0, "all": CELLS}.items():
        np.save(name, array)
    assert "--zero" in cli("init", "em.npy", "few.npy", code=2).stderr
    assert "blank" in cli("init", "blank.npy", "all.npy", code=2).stderr
    assert (
        "also the input" in cli("init", "em.npy", "all.npy", "--out", "all.npy", "--overwrite", code=2).stderr
    )
    cli("init", "em.npy", "few.npy", "--zero", "other")


@pytest.mark.parametrize("painted, code", [(np.s_[2:14, 14:34, 14:34], 2), (np.s_[:, :14], 0)])
def test_init_and_train_agree_on_partly_painted_tissue(cli, write_spec, tmp_path, monkeypatch, painted, code):
    monkeypatch.chdir(tmp_path)
    labels = np.zeros_like(CELLS)
    labels[painted] = CELLS[painted]
    for command in (("train", write_spec(raw=EM, labels=labels), *TRAIN), ("init", "raw.npy", "labels.npy")):
        assert ("--zero" if code else "were not painted") in cli(*command, code=code).stderr
    assert code or load_spec("spec.yaml").data.train[0].zero is None


def test_a_mask_that_lacks_the_targets_classes_is_refused(write_spec, train):
    spec = write_spec(raw=EM, labels=WALLS * np.uint8(255), target={"type": "classes", "classes": [0, 1]})
    with pytest.raises(volnet.InputError, match="holds 0, 255"):
        train(spec, steps=0)


def test_volumes_of_different_voxel_sizes_are_refused(write_spec, train):
    spec = write_spec(data={"validation": [{"raw": "raw.npy", "labels": "labels.npy", "voxel_size": 20}]})
    with pytest.raises(volnet.InputError, match="20 x 20 x 20") as refusal:
        train(spec, steps=0)
    train(spec, steps=0, overrides=re.findall(r"--set (\S+)\.$", str(refusal.value)))


def test_masks_are_read_as_meant_or_refused():
    for stored in (jpeg((NUCLEI > 0) * 255), NUCLEI, np.where(NUCLEI > 0, 1, np.nan)):
        np.testing.assert_array_equal(as_mask(ArrayVolume(stored)).read(), NUCLEI > 0)
    for stored in ((NUCLEI > 0) + 1, LIGHT):
        with pytest.raises(volnet.InputError, match="0 nowhere"):
            as_mask(ArrayVolume(stored))


@pytest.mark.parametrize(
    "name, kind",
    [
        *((f"fib25.h5:/{part}", "isotropic") for part in ("train/labels", "test/labels", "test/ffn")),
        ("gala_train.h5:/labels", "isotropic"),
        *((f"isbi2012.h5:/{part}", "2D") for part in ("labels", "membrane")),
        *((f"snemi3d.h5:/{part}/labels", "sections") for part in ("train", "test")),
        *((f"mitochondria.h5:/{part}/mask", "sections") for part in ("train", "test")),
        *((f"nuclei.h5:/{part}/labels", "light") for part in ("plant_a", "plant_b", "lightsheet")),
        *((f"nuclei.h5:/{part}/mask", "light") for part in ("embryo_8", "embryo_16")),
    ],
)
def test_real_volumes_pass_and_get_a_plan_that_fits(cli, shared, tmp_path, monkeypatch, name, kind):
    monkeypatch.setattr("volnet.training.planning.survey._CHECKED_VOXELS", 0)
    labels = f"{shared}/data/{name}"
    result = cli("init", labels.rpartition("/")[0] + "/raw", labels, "--out", tmp_path / "spec.yaml")
    spec = load_spec(tmp_path / "spec.yaml")
    assert "Warning" not in result.stderr
    assert spec.target.per_section == (kind == "2D")
    serial = kind in ("2D", "sections")
    assert (spec.data.normalize.method == "section") == bool(spec.train.augment.misalign) == serial


@pytest.mark.parametrize(
    "name, per_section",
    [
        ("data/snemi_mini.h5:/labels", False),
        ("formats/tiff/train-labels.tif", False),
        ("formats/hdf5/train-gt.lzf.h5", False),
        ("formats/slices/label", True),
    ],
)
def test_real_labels_without_an_image_pass(shared, name, per_section):
    with open_volume(f"{shared}/{name}") as stored:
        assert read_labels(stored, LabelOptions()).per_section == per_section


@pytest.mark.parametrize("name", ["plant_b/labels", "lightsheet/labels", "embryo_8/mask", "embryo_16/mask"])
def test_empty_sections_around_real_nuclei_are_background(shared, codes_of, name):
    image, labels = (
        volnet.read_volume(f"{shared}/data/nuclei.h5:/{n}") for n in (name.split("/")[0] + "/raw", name)
    )
    codes = codes_of(image, labels, zero="background")
    np.testing.assert_array_equal(np.sign(codes), labels > 0)


def test_the_held_out_part_has_objects(write_spec, make_sampler):
    image, labels = (np.pad(each, [(0, 0), (0, 0), (0, 30)], "wrap") for each in (LIGHT, NUCLEI))
    image[..., 48:], labels[..., 48:] = image[:1, :, :30], 0
    spec = write_spec(raw=image, labels=labels, source={"zero": "background"}, data={"holdout": 0.2})
    held = labels[make_sampler(spec)[1][0].stack.box.slices]
    assert np.count_nonzero(held) / np.count_nonzero(labels) == pytest.approx(0.2, abs=0.05)


def test_a_model_with_affinities_along_z_lends_its_layers_to_2d_labels(write_spec, train):
    model = train(spec := write_spec(), "first", steps=0)["model"]
    with pytest.raises(volnet.InputError, match="start_from") as refusal:
        train(model, per_section=True, steps=0)
    train(spec, per_section=True, steps=0, overrides=[str(refusal.value).partition("--set ")[2]])


def test_a_mask_that_the_samples_miss_is_found():
    labels = np.zeros((40, 400, 400), np.uint8)
    labels[-3:, -3:, :3], labels[-3:, -3:, 5:8] = 1, 2
    assert_same_objects(read(labels > 0).ids.read(Box((30, 390, 0), (40, 400, 10))), labels[30:, 390:, :10])
