"""`volnet evaluate --report`."""

import base64
import json

import numpy as np
import pytest

import volnet
from volnet.synthetic import generate_tissue

BIG_ID = 2**64 - 20


def where_is(picture, colour):
    """The pixels that have a colour's hue, however bright."""
    unit = picture / np.linalg.norm(picture + 1e-9, axis=-1, keepdims=True)
    return unit @ (colour / np.linalg.norm(colour)) > 0.9995


def test_the_page_shows_the_scores_and_draws_a_split_and_a_merge(cli, visit, pixels, hostile, tmp_path):
    truth = np.ones((6, 20, 30), np.uint64)
    truth[:, 10:, :12], truth[:, 10:, 12:] = 2, BIG_ID
    segments = np.full((9, 26, 40), 9, np.uint64)  # from voxel 1,2,3 on: object 1 is cut, the others joined
    segments[:, :12, :23], segments[:, :12, 23:] = 4, 5
    image = np.full(segments.shape, 250, np.uint8)
    image[:, :, :8] = 5
    names = [tmp_path / f"{name}.h5" for name in (hostile, f"truth {hostile}", "image")]
    for name, array, offset in zip(
        names, (segments, truth, image), ((0, 0, 0), (8, 8, 12), (0, 0, 0)), strict=True
    ):
        volnet.write_volume(name, array, voxel_size=(8, 4, 4), offset=offset)
    report = tmp_path / "pages" / "scores.html"
    scores = json.loads(cli("evaluate", *names[:2], "--report", report, "--raw", names[2], "--json").stdout)

    page = visit(report.as_uri())
    assert page.title() == page.inner_text("h1") == f"Scores of {names[0]}"
    assert f"Against {names[1]}, in the voxels 1:7,2:22,3:33" in page.inner_text("p")
    assert f"VOI merge\t{scores['voi_merge']:.4f}" in page.inner_text("#scores")
    assert f"object {BIG_ID} (1,080 voxels)" in page.inner_text("#merges")
    assert ",".join(map(str, scores["worst_splits"][0]["position"])) in page.inner_text("#splits h3")
    assert page.locator("#sweep").count() == 0
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 12

    def picture(selector):
        return pixels(base64.b64decode(page.get_attribute(selector, "src").split(",")[1]))

    def colours(name):
        styles = page.eval_on_selector_all(f"#{name} .key i", "all => all.map(i => i.style.background)")
        return [np.array(json.loads(f"[{style[4:-1]}]")) for style in styles]

    def middles(where):  # each voxel is 2 x 2 pixels, of which the first may be a border
        return where[1::2, 1::2]

    whole, first, second = colours("splits")
    true, cut = (picture(f'#splits img[alt="{side}, xy"]') for side in ("Truth", "Prediction"))
    scored = segments[3, 2:22, 3:33]
    for drawn, colour, expected in (
        (true, whole, truth[0] == 1),
        (cut, first, scored == 4),
        (cut, second, scored == 5),
    ):
        found = middles(where_is(drawn, colour))
        assert not (found & ~expected).any()
        assert found.sum() > 0.7 * expected.sum()  # the ring hides some
    assert middles(true)[-1, 4].max() < 20 < 200 < middles(true)[-1, 5].min(), "the image is out of place"
    assert picture('#merges img[alt="Truth, xz"]').shape == (6 * 4, 30 * 2, 3)


def test_affinities_get_the_sweep(cli, visit, tmp_path):
    labels = generate_tissue((12, 40, 44), 0)[1]
    noise = np.random.default_rng(0).uniform(0, 0.4, (3, *labels.shape))
    volnet.write_volume(edges := tmp_path / "edges.npy", abs(volnet.affinities_from_labels(labels) - noise))
    volnet.write_volume(truth := tmp_path / "truth.npy", labels)
    arguments = ("evaluate", edges, truth, "--threshold", "0.1,0.5,0.95", "--per-section", "--json")
    scores = json.loads(cli(*arguments, "--report", report := tmp_path / "sweep.html").stdout)
    assert scores == json.loads(cli(*arguments).stdout)

    page = visit(report.as_uri(), width=400)
    page.click("#sweep summary")
    assert page.locator("#sweep tr").count() == 4
    assert page.inner_text("#sweep tr.best td") == f"{scores['threshold']:g}"
    hints = page.locator("#sweep circle title").all_text_contents()
    assert all(f"VOI: {row['voi']:.4g} at {row['threshold']:g}" in hints for row in scores["sweep"])
    assert f"{scores['edges'][0]['auc']:.4f}" in page.inner_text("#edges")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


@pytest.fixture
def same(tmp_path):
    volnet.write_volume(name := tmp_path / "labels.npy", np.arange(6, dtype=np.uint8).reshape(2, 3))
    return name, name


def test_a_perfect_result_has_no_errors_to_draw(cli, same, tmp_path):
    for _ in range(2):
        cli("evaluate", *same, "--report", report := tmp_path / "a.html")
    assert report.read_text(encoding="utf-8").count("There are none.") == 2


def test_mistakes_are_refused_before_scoring(cli, same, tmp_path):
    (theirs := tmp_path / "notes.html").write_text("mine")
    for arguments, message in {
        ("--report", theirs): "volnet did not draw it",
        ("--report", same[0]): "ends in .html",
        ("--report", tmp_path / "a.html", "--raw", tmp_path / "none.h5"): "there is no file",
        ("--raw", same[0]): "--report",
    }.items():
        result = cli("evaluate", *same, *arguments, code=2)
        assert message in result.stderr
        assert not result.stdout
    assert theirs.read_text() == "mine"
    cli("evaluate", *same, "--report", theirs, "--overwrite")
    assert "Scores of" in theirs.read_text(encoding="utf-8")
