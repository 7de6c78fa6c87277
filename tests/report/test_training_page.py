"""A run's `report.html`, and `train --preview`."""

import base64
import itertools
import json
import re
import signal

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import volnet
from volnet.report.net import assign_lanes
from volnet.synthetic import generate_tissue
from volnet.training.reporting import preview, reporter
from volnet.training.reporting.history import History

PLAIN = ("--engine", "direct", "--threads", 1)
TITLES = ["Image", "Target", "Prediction", "Segments", "True labels"]


@pytest.fixture(scope="module")
def tissue():
    return generate_tissue((12, 36, 44), 0)


@pytest.fixture
def write_spec(tmp_path, tissue):
    def write(hidden="hidden", labels=tissue[1], held_out=True, channels=3, source=(), **sections):
        volnet.write_volume(tmp_path / "raw.npy", tissue[0], voxel_size=(30, 10, 10), overwrite=True)
        volnet.write_volume(tmp_path / "labels.npy", labels, overwrite=True)
        entry = {"raw": "raw.npy", "labels": "labels.npy", **dict(source)}
        nodes = {"input": {"channels": 1}, hidden: {"channels": 4, "activation": "relu"}}
        nodes["output"] = {"channels": channels, "activation": "sigmoid"}
        edges = {
            hidden: {"type": "conv", "from": "input", "to": hidden, "size": [1, 3, 3]},
            "head": {"type": "conv", "from": hidden, "to": "output", "size": 1},
        }
        spec = {
            "network": {"nodes": nodes, "edges": edges},
            "data": {"train": [entry], "holdout": 0, "validation": [entry] * held_out},
            "train": {"patch": [4, 12, 12], "steps": 4, "validate_every": 2},
        }
        (path := tmp_path / "tiny.yaml").write_text(yaml.safe_dump(spec | sections, sort_keys=False))
        return path

    return write


def pictures(html, pixels):
    found = re.findall('src="data:image/png;base64,([^"]*)" alt="([^"]*)"', html)
    return {title: pixels(base64.b64decode(data)) for data, title in found}


def read_page(folder):
    return (folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("sparse", [False, True])
def test_the_page_says_when_scores_are_against_model_labels(cli, write_spec, tissue, tmp_path, sparse):
    labels = tissue[1] * (np.arange(12) % 4 == 1)[:, None, None] if sparse else tissue[1]
    cli("train", write_spec(labels=labels, source={"sparse": sparse}), "--out", tmp_path / "run", *PLAIN)
    assert ("against model-labelled ids" in read_page(tmp_path / "run")) == sparse


def test_the_page_shows_the_run_and_keeps_names_as_text(cli, visit, write_spec, tmp_path, hostile):
    spec = write_spec(hidden=hostile, name=hostile)
    result = json.loads(cli("train", spec, "--out", tmp_path / "run", "--json", *PLAIN).stdout)
    page = visit((tmp_path / "run/report.html").as_uri())
    assert page.title() == page.inner_text("h1") == f"Training {hostile}"
    assert page.inner_text("p").startswith("Finished")
    assert page.locator("meta[http-equiv=refresh], script").count() == 0
    assert page.locator("#net .name").all_text_contents() == ["input", hostile, "output"]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth && image.alt)") == TITLES
    assert f"The weights of step {result['kept_step']}," in page.inner_text("#sample")
    assert f"{result['validation']['outputs']['output']['voi']:.3f}" in page.inner_text("dl")

    hints = page.locator("#curves circle title").all_text_contents()
    for entry in map(json.loads, (tmp_path / "run/log.jsonl").read_text().splitlines()):
        name, loss = (
            ("training", entry["loss"]) if "loss" in entry else ("validation", entry["validation"]["loss"])
        )
        assert f"{name}: {loss:.4g} at {entry['step']}" in hints


@pytest.mark.parametrize("held_out", [True, False])
def test_the_pictures_are_those_of_the_kept_weights(cli, write_spec, tmp_path, tissue, pixels, held_out):
    run = tmp_path / "run"
    cli("train", write_spec(held_out=held_out), "--out", run, "--set", "train.optimizer.rate=0.5", *PLAIN)
    cli("infer", run, tmp_path / "raw.npy", tmp_path / "edges.npy", *PLAIN)
    html = read_page(run)
    z = int(re.search(rf"at z = (\d+) of the {'validation' if held_out else 'training'} data", html)[1])
    drawn = pictures(html, pixels)
    for title, values in {
        "Prediction": volnet.read_volume(tmp_path / "edges.npy"),
        "Target": volnet.affinities_from_labels(tissue[1]),
    }.items():
        expected = 255 * np.moveaxis(values[:, z], 0, -1)
        assert np.ptp(expected[1:, 1:]) > 10
        np.testing.assert_allclose(drawn[title][1:, 1:], expected[1:, 1:], atol=0.51)
    assert np.corrcoef(drawn["Image"][..., 0].ravel(), tissue[0][z].ravel())[0, 1] > 0.999


def test_the_page_follows_a_run_through_an_interruption_and_a_replacement(cli, write_spec, tmp_path, pixels):
    spec, run = write_spec(), tmp_path / "run"

    def stop_at(step):
        def progress(update):
            if update.task == "Training" and update.done == step:
                signal.raise_signal(signal.SIGINT)

        with pytest.raises(KeyboardInterrupt):
            volnet.train(spec, out=run, steps=8, engine="direct", threads=1, progress=progress)
        return read_page(run)

    early, later, resumed = map(stop_at, (1, 2, 3))
    assert "Unfinished: 12%" in early
    assert 'http-equiv="refresh"' in early
    assert not pictures(early, pixels)
    assert "Unfinished: 37%" in resumed
    assert re.findall(r"training: \S+ at (\d)", resumed) == ["1", "2", "3"]
    np.testing.assert_equal(pictures(resumed, pixels), pictures(later, pixels))
    assert list(pictures(resumed, pixels)) == TITLES

    cli("train", spec, "--out", run, "--seed", 77, "--steps", 1, "--overwrite", *PLAIN)
    assert "Finished" in read_page(run)
    assert "<td>77</td>" in read_page(run)


@pytest.mark.parametrize("broken", ["Sample", "render", "write_page"])
def test_a_failing_report_costs_one_warning_and_changes_no_weight(
    cli, write_spec, tmp_path, monkeypatch, broken
):
    def fail(*arguments, **values):
        raise OSError("No space left on device")

    spec = write_spec(held_out=False)
    assert "Warning" not in cli("train", spec, "--out", tmp_path / "with", *PLAIN).stderr
    monkeypatch.setattr(reporter, broken, fail)
    if broken == "write_page":
        monkeypatch.setattr(reporter.Reporter, "_draw_sample", lambda *arguments, due: None)
    notices = cli("train", spec, "--out", tmp_path / "without", *PLAIN).stderr
    assert notices.count("report.html is not up to date (No space left on device)") == 1
    weights = [(tmp_path / run / "training.safetensors").read_bytes() for run in ("with", "without")]
    assert weights[0] == weights[1]


@pytest.mark.parametrize(
    ("target", "channels"),
    [
        ({"type": "boundary"}, 1),
        ({"type": "affinities", "offsets": [[0, -1, 0], [0, 0, -1]]}, 2),
        ({"type": "classes", "classes": [1, 2]}, 2),
    ],
)
def test_every_kind_of_target_is_drawn(cli, write_spec, tmp_path, tissue, pixels, target, channels):
    labels = tissue[1].copy()
    labels[:, :, 30:] = 0
    spec = write_spec(labels=labels, target=target, channels=channels, source={"zero": "unlabelled"})
    assert "Warning" not in cli("train", spec, "--out", tmp_path / "run", "--steps", 1, *PLAIN).stderr
    drawn = pictures(read_page(tmp_path / "run"), pixels)
    assert list(drawn) == [title for title in TITLES if title != "Segments" or target["type"] != "classes"]
    striped = np.isin(drawn["Target"], (115, 191)).all(axis=-1)
    assert striped[:, 31:].all()
    assert not striped[1:, 1:29].any()


def test_the_preview_draws_the_patches_that_training_takes(cli, write_spec, tmp_path, monkeypatch, pixels):
    from volnet.training.learner import Learner

    spec, run, rows, batches = write_spec(), tmp_path / "run", [], []
    draw_rows, step = preview.draw_rows, Learner.step
    monkeypatch.setattr(preview, "_PATCHES", 2)
    monkeypatch.setattr(preview, "draw_rows", lambda *a, **k: (rows.extend(a[1]), draw_rows(*a, **k)))
    monkeypatch.setattr(Learner, "step", lambda *a: (batches.append(a[1]), step(*a))[1])
    assert cli("train", spec, "--out", run, "--preview").stdout == f"{run / 'preview.png'}\n"
    assert [path.name for path in run.iterdir()] == ["preview.png"]
    assert pixels(run / "preview.png").std() > 20
    assert not batches

    cli("train", spec, "--out", run, *PLAIN)
    images = np.concatenate([batch.inputs["input"] for batch in batches])
    truths = [batch.truths["output"] for batch in batches]
    targets, known = (
        np.concatenate([getattr(truth, part) for truth in truths]) for part in ("target", "known")
    )
    assert [row[0].title for row in rows] == ["input, xz", "input", "output: labels", "output: target"]
    for index, (_, image, _, target) in enumerate(zip(*rows, strict=True)):
        inner = image.pixels[1:-1, 1:-1, 0], images[index, 0, 2, 1:-1, 1:-1]  # a frame covers the context
        assert np.corrcoef(inner[0].ravel(), inner[1].ravel())[0, 1] > 0.99
        assert image.pixels[0, 5].tolist() == list(preview._FRAME)
        counted = known[index, :, 2]
        np.testing.assert_array_equal(
            np.moveaxis(target.pixels, -1, 0)[counted], targets[index, :, 2][counted]
        )


def test_a_long_log_is_thinned_and_its_speed_leaves_out_validation(tmp_path):
    lines, seconds = [], 0
    for step in range(1, 4001):
        seconds += 0.25
        terms = {"bce": 1 / step} | ({"zalis": 2} if step > 3000 else {})
        lines.append({"step": step, "seconds": seconds, "rate": 1, "loss": step, "losses": terms})
        if step % 500 == 0:
            lines.append({"step": step, "validation": {"loss": 1, "outputs": {}}})
            seconds += 60
    size = (path := tmp_path / "log.jsonl").write_bytes("".join(json.dumps(x) + "\n" for x in lines).encode())
    history = History(path)
    for end in (0, 1000, size // 2, size, size):
        history.read_to(end)
    np.testing.assert_allclose(history.curve("loss"), [np.arange(10.5, 4000, 20)] * 2)
    assert history.terms()["zalis"][0][0] == 3003
    (_, speeds), mean = history.speed()
    np.testing.assert_allclose([*speeds, mean], 4)


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(2, 9)).map(lambda pair: (pair[0], sum(pair)))))
def test_edges_that_pass_the_same_rows_get_different_lanes(spans):
    lanes = assign_lanes(spans)
    assert set(lanes) == set(spans)
    for one, other in itertools.combinations(lanes, 2):
        assert lanes[one] != lanes[other] or not set(range(*one)) & set(range(*other))


def test_two_outputs_on_different_grids_are_drawn(cli, write_spec, tmp_path, tissue, pixels):
    head = {"channels": 3, "activation": "sigmoid"}
    nodes = {"input": {"channels": 1}, "fine": head, "coarse": head}
    edges = {
        "one": {"type": "conv", "from": "input", "to": "fine", "size": 1},
        "two": {"type": "conv", "from": "input", "to": "coarse", "size": [1, 2, 2], "stride": [1, 2, 2]},
    }
    spec, run = write_spec(network={"nodes": nodes, "edges": edges}), tmp_path / "run"
    assert "Warning" not in cli("train", spec, "--out", run, "--steps", 1, *PLAIN).stderr
    fine, coarse = (
        pictures(part, pixels)["Image"][..., 0] for part in read_page(run).split("<h3>coarse</h3>")
    )
    assert (fine.shape, coarse.shape) == ((36, 44), (18, 22))
    assert np.corrcoef(fine[1::2, 1::2].ravel(), coarse.ravel())[0, 1] > 0.999


def test_objects_on_a_background_lead_with_their_scores_and_errors(cli, write_spec, tmp_path, tissue):
    labels = np.zeros_like(tissue[1])
    for label, (y, x) in enumerate(itertools.product((3, 20), (2, 16, 31)), 1):
        labels[2:9, y : y + 9, x : x + 8] = label
    source = {"zero": "background", "trust_labels": True}
    spec = write_spec(labels=labels, target={"type": "objects"}, channels=2, source=source)
    result = cli("train", spec, "--out", run := tmp_path / "run", "--json", *PLAIN)
    assert "Warning" not in result.stderr
    html, validated = read_page(run), json.loads(result.stdout)["validation"]["outputs"]["output"]
    assert html.split("<dt>")[1].startswith(f"F1</dt><dd>{validated['f1']:.3f}") and ">VOI" not in html
    assert f"Foreground IoU: {validated['foreground_iou']:.4g} at" in html

    cli("infer", run, tmp_path / "raw.npy", tmp_path / "depth.h5", *PLAIN)
    scores = volnet.evaluate(tmp_path / "depth.h5", tmp_path / "labels.npy", zero="background")
    assert f"{scores['matched']} of {scores['objects']} true objects" in html
    kinds = ("missed", "false", "split", "merged", "misshapen")
    assert all(f"{kind.capitalize()} objects</dt><dd>{scores[kind]}<" in html for kind in kinds)
    places = [error["position"] for kind in kinds for error in scores[f"{kind}_objects"]]
    assert places and all("<td>{},{},{}</td>".format(*place) in html for place in places)
    assert html.count('alt="Truth, xz"') == sum(min(scores[kind], 2) for kind in kinds)
