import json

import numpy as np
import pytest
import torch

import volnet
from volnet.network.build import build_network
from volnet.network.model import pack_tensors, read_extra, read_model, unpack_tensors, write_model
from volnet.network.runtime import Runtime
from volnet.spec.load import load_spec
from volnet.targets.affinities import AffinityTarget
from volnet.targets.codes import OTHER
from volnet.training import thresholds, validation
from volnet.training.learner import Learner
from volnet.training.objectives.objective import Objective

DIRECT = ("--engine", "direct", "--threads", "1")


def conv(source, target, size=3):
    return {"type": "conv", "from": source, "to": target, "size": size}


def test_the_four_commands_segment_far_better_after_training(cli, write_spec, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = write_spec(data={"holdout": 0.25}, train={"patch": 16, "optimizer": {"rate": 0.03}})
    for steps in (0, 60):
        cli("train", spec, "--steps", steps, "--out", f"runs/{steps}", *DIRECT)
    (tmp_path / "labels.npy").rename("truth.npy")  # inference needs none of the training data
    voi = {}
    for steps in (0, 60):
        cli("infer", f"runs/{steps}", "raw.npy", f"affinities{steps}.h5", *DIRECT)
        cli("segment", f"affinities{steps}.h5", f"segments{steps}.h5")
        voi[steps] = json.loads(cli("evaluate", f"segments{steps}.h5", "truth.npy", "--json").stdout)["voi"]
    assert voi[60] < 0.4 * voi[0]
    threshold = read_model("runs/60").outputs["output"]["threshold"]
    expected = volnet.segment(volnet.read_volume("affinities60.h5"), threshold=threshold)
    np.testing.assert_array_equal(volnet.read_volume("segments60.h5"), expected)


@pytest.mark.parametrize(
    "scores, losses, kept",
    [
        ([3, 1, 2, 4], [3, 1, 2, 4], 2),
        ([3, 1, 1.04, 1.08], [1, 2, 3, 4], 3),
        ([1, 2, 3, 4], [3, 2, 2.08, 2.16], 3),
    ],
)
def test_the_best_weights_are_kept_with_their_threshold(
    write_spec, train, tmp_path, monkeypatch, scores, losses, kept
):
    validated = []

    def validate(self, network, watch):
        validated.append(pack_tensors(network.state_dict()))
        return validation.Validation(
            scores[len(validated) - 1],
            losses[len(validated) - 1],
            {"output": {"threshold": len(validated) / 10, "voi": 0}},
        )

    monkeypatch.setattr(validation.Validator, "validate", validate)
    assert train(write_spec(data={"holdout": 0.2}), steps=8)["kept_step"] == 2 * kept
    model = read_model(tmp_path / "run")
    assert pack_tensors(model.weights) == validated[kept - 1] != validated[3]
    assert model.outputs["output"]["threshold"] == kept / 10


def test_the_model_keeps_an_average_of_the_weights(write_spec, train, tmp_path):
    spec, weights = write_spec(train={"schedule": {"decay": "none", "warmup": 0}}), []
    for steps in (1, 2):
        train(spec, steps=steps)
        weights.append(
            unpack_tensors(read_extra(tmp_path / "run", "training.safetensors"), "")["weights/head/weight"]
        )
    torch.testing.assert_close(
        read_model(tmp_path / "run").weights["head/weight"], weights[0].lerp(weights[1], 10 / 11)
    )


def test_the_gradient_is_clipped(write_spec, train, tmp_path):
    optimizer = {"type": "sgd", "rate": 1, "momentum": 0}
    spec = write_spec(train={"clip": 0.01, "optimizer": optimizer, "schedule": {"warmup": 0}})
    states = []
    for steps in (0, 1):
        train(spec, steps=steps)
        network = volnet.load_model(tmp_path / "run", engine="direct")
        states.append(torch.nn.utils.parameters_to_vector(network.parameters()))
    assert (states[1] - states[0]).norm().item() == pytest.approx(0.01, rel=1e-3)


def test_validation_scores_are_those_of_the_commands(write_spec, train, tissue, tmp_path):
    source = {"raw": "raw.npy", "labels": "labels.npy"}
    scores = train(write_spec(data={"validation": [source]}))["validation"]["outputs"]["output"]
    volnet.infer(tmp_path / "run", tmp_path / "raw.npy", tmp_path / "out.h5", engine="direct")
    volnet.segment(tmp_path / "out.h5", tmp_path / "segments.h5")
    segments = volnet.read_volume(tmp_path / "segments.h5")
    assert volnet.evaluate(segments, tissue[1])["voi"] == pytest.approx(scores["voi"], abs=1e-3)


def test_a_lucky_threshold_beside_a_cliff_is_passed_over():
    voi = np.full(len(thresholds.THRESHOLDS), 3.0)
    voi[10], voi[22:32] = 0.8, 1.0
    assert 0.63 < thresholds.choose_threshold({"voi": voi}, 1, 0.35)[1]["threshold"] < 0.72


@pytest.mark.parametrize(
    ("slope", "volumes", "threshold"), [(0, 1, 0.35), (0.2, 1, 0.375), (0.2, 4, 0.45), (40, 1, 0.6)]
)
def test_a_threshold_leaves_the_usual_one_as_far_as_the_scores_bear_out(slope, volumes, threshold):
    voi = 1 + slope * np.abs(np.subtract(thresholds.THRESHOLDS, 0.6))
    assert thresholds.choose_threshold({"voi": voi}, volumes, 0.35)[1]["threshold"] == threshold


@pytest.mark.parametrize(
    ("settings", "threshold"), [({}, 0.35), ({"balance": "none"}, 0.7), ({"loss": "zalis"}, 0.5)]
)
def test_without_validation_the_threshold_follows_the_loss(write_spec, train, tmp_path, settings, threshold):
    train(write_spec(data={"holdout": 0}, train=settings))
    assert read_model(tmp_path / "run").outputs["output"]["threshold"] == threshold


def test_leaks_into_unpainted_tissue_count_in_validation():
    whole = np.repeat(np.arange(1, 5, dtype=np.int32), 10) * np.ones((10, 10, 1), np.int32)
    codes, objective = np.where(whole == 1, 1, OTHER), Objective(AffinityTarget(), 3, "sigmoid", {}, "none")

    def voi(predicted):
        edges = objective.affinities(volnet.affinities_from_labels(predicted))
        curves = thresholds.score_cuts(edges, codes, thresholds.chosen_method(None, {}), False)[0]
        return [curves[key][thresholds.THRESHOLDS.index(0.5)] for key in ("voi_split", "voi_merge")]

    assert voi(whole) == voi(np.minimum(whole, 2)) == [0, 0]
    assert voi(np.maximum(whole, 2)) == [0, 0.5]


def test_sparse_labels_need_the_meaning_of_zero(cli, write_spec, tissue, tmp_path):
    spec = write_spec(labels=tissue[1] * (tissue[1] == 1), data={"holdout": 0.2})
    assert "--zero" in cli("train", spec, "--out", tmp_path / "run", *DIRECT, code=2).stderr
    assert not (tmp_path / "run").exists()
    losses = set()
    for zero in ("background", "other", "unlabelled"):
        result = cli("train", spec, "--zero", zero, "--out", tmp_path / zero, "--steps", 1, "--json", *DIRECT)
        losses.add(json.loads(result.stdout)["validation"]["loss"])
    assert len(losses) == 3


@pytest.mark.parametrize("normalize", ["volume", "section", "none"])
def test_a_nan_voxel_is_refused_with_its_position(write_spec, train, tissue, normalize):
    raw = tissue[0].astype(np.float32)
    raw[20, 3, 41] = np.nan
    with pytest.raises(volnet.InputError, match=r"NaN.*20,3,41"):
        train(write_spec(raw=raw, data={"normalize": normalize}))


def test_a_black_section_and_a_volume_smaller_than_the_net_train(write_spec, train, read_log, tissue):
    raw, labels = (each[:5, :, :40].copy() for each in tissue)
    raw[2] = 0
    network = {"unet": {"widths": [2, 2]}}
    train(write_spec(raw=raw, labels=labels, network=network, data={"normalize": "section", "holdout": 0.2}))
    assert len(read_log()) == 4 and read_log(key="validation")


@pytest.mark.parametrize(
    "spec, options, message",
    [
        ({"mask": np.zeros((24, 40, 56), np.uint8)}, [], "mask is not empty"),
        ({"labels": np.ones((24, 40, 50), np.uint8)}, [], "24 x 40 x 50"),
        ({"raw": np.ones((2, 24, 40, 56), np.uint8)}, [], "has 2 channels"),
        ({"data": {"train": []}}, [], "nothing to train on"),
        ({}, ["--raw", "raw.npy"], "go together"),
        ({}, ["--raw", "a.npy", "--raw", "b.npy", "--labels", "c.npy"], "once for each"),
        ({}, ["--region", "0:99,:,:"], "outside the volume"),
        ({}, ["--set", "train.loss=softmax"], 'needs output "output" to have "activation: softmax"'),
        ({}, ["--set", "train.loss={bse: 1}"], "bce"),
        ({}, ["--set", "train.loss={bce: 0}"], "weight 0"),
        ({}, ["--set", "train.loss=zalis", "--set", "train.zalis.start=2"], "Nothing is learnt"),
        ({}, ["--set", "train.patch=4000"], "needs about"),
        ({}, ["--set", "network.unet.output_channels=5"], "has 5 channels"),
        ({}, ["--set", "train.start_from=nowhere"], "nowhere does not exist"),
        ({}, ["--minutes", "nan"], "minutes"),
        ({}, ["--out", "raw.npy"], "is a file"),
        ({}, ["--out", "raw.npy/run"], "Cannot write"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(
    cli, write_spec, tmp_path, monkeypatch, spec, options, message
):
    monkeypatch.chdir(tmp_path)
    assert message in cli("train", write_spec(**spec), "--out", "run", *options, *DIRECT, code=2).stderr
    assert not (tmp_path / "run").exists()


def test_a_users_own_spec_is_never_replaced(cli, write_spec, tmp_path):
    spec = write_spec().rename(tmp_path / "spec.yaml")
    text = spec.read_text()
    assert "spec.yaml" in cli("train", spec, "--out", tmp_path, "--overwrite", code=2).stderr
    assert spec.read_text() == text


def test_several_inputs_and_outputs_by_name(cli, write_spec, read_log, tissue, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network = {
        "nodes": {
            "image": {"channels": 1},
            "hint": {"channels": 2},
            "hidden": {"channels": 3, "activation": "relu"},
            "links": {"activation": "sigmoid"},
            "kinds": {"activation": "softmax"},
        },
        "edges": {
            "a": conv("image", "hidden", 5),
            "b": conv("hint", "hidden"),
            "c": conv("hidden", "links"),
            "d": conv("hidden", "kinds", 1),
        },
    }
    kinds = {"type": "classes", "classes": [0, 1], "weight": 0.5, "loss": {"softmax": 1, "dice": 1}}
    spec = write_spec(network=network, target={"outputs": {"kinds": kinds}}, data={"holdout": 0.2})
    volnet.write_volume("a=é b.h5", volnet.affinities_from_labels(tissue[1]))
    volnet.write_volume("dark.npy", (tissue[0] < 110).astype(np.uint8))
    assert "--raw image=VOLUME" in cli("train", spec, code=2).stderr
    raws = ["--raw", "hint=a=é b.h5@c=1:3", "--raw", "image=raw.npy"]
    cli("train", spec, *raws, "--labels", "links=labels.npy", "--labels", "kinds=dark.npy", *DIRECT)
    assert list(read_log("runs/tiny")[0]["losses"]) == ["links/bce", "kinds/softmax", "kinds/dice"]
    model = read_model("runs/tiny")
    assert "threshold" in model.outputs["links"] and model.outputs["kinds"] == {}


@pytest.mark.parametrize("patch", [[1, 1, 1], [2, 2, 2], [3, 7, 5], None])
def test_a_2d_net_trains_with_any_patch(write_spec, train, read_log, patch):
    nodes = {"input": {"channels": 1}, "output": {"activation": "sigmoid"}}
    network = {"nodes": nodes, "edges": {"conv": conv("input", "output", [1, 3, 3])}}
    train(write_spec(network=network, target={"type": "boundary"}, train={"patch": patch}))
    assert len(read_log()) == 4


def test_a_2d_image_trains_and_validates(write_spec, train, tissue):
    network = {"unet": {"widths": [2, 2], "kernel": [1, 3, 3], "pool": [1, 2, 2], "padding": "same"}}
    spec = write_spec(
        raw=tissue[0][5],
        labels=tissue[1][5],
        network=network,
        data={"holdout": 0.3},
        train={"patch": [1, 8, 8]},
    )
    assert "threshold" in train(spec)["validation"]["outputs"]["output"]


def test_zalis_joins_in_from_its_step(write_spec, train, read_log):
    train(write_spec(train={"loss": {"bce": 1, "zalis": 0.5}, "zalis": {"start": 2}}))
    assert [list(entry["losses"]) for entry in read_log()] == [["bce"]] * 2 + [["bce", "zalis"]] * 2
    train(write_spec(train={"loss": "zalis"}, data={"holdout": 0.2}), "alone")
    assert all(entry["loss"] > 0 for entry in read_log("alone"))


def test_the_runtime_options_reach_the_engine(cli, write_spec, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "volnet.training.loop.build_network",
        lambda graph, runtime, seed: asked.append(runtime) or build_network(graph, runtime, seed=seed),
    )
    cli("train", write_spec(), "--out", tmp_path / "run", "--precision", "bf16", "--device", "cpu", *DIRECT)
    assert asked == [Runtime("direct", "cpu", "bf16", 1)]


def test_a_step_stays_on_the_nets_device(write_spec, make_sampler):
    path = write_spec(train={"loss": {"bce": 1, "dice": 1, "square_square": 1}})
    spec, sampler = load_spec(path), make_sampler(path)[0]
    learner = Learner(
        build_network(spec.graph, Runtime(device="meta", threads=1)), sampler.objectives, spec.train
    )
    sum(learner.losses(sampler.draw(0), 0).values()).backward()
    learner.optimizer.step()
    assert all(value.is_meta for key, value in learner.state().items() if "/step/" not in key)


def test_fine_tuning_takes_the_layers_that_match(write_spec, train, tmp_path):
    train(write_spec(), "first")
    train(write_spec(target={"type": "boundary"}, train={"start_from": "first"}), steps=0)
    first, second = (read_model(tmp_path / name).weights for name in ("first", "run"))
    changed = {key for key in second if not torch.equal(first[key], second[key])}
    assert changed == {"head/weight", "output/bias"}


def test_a_model_needs_no_data_for_no_steps(cli, tmp_path):
    command = ("train", "unet", "--steps", 0, "--out", tmp_path / "run")
    cli(*command)
    cli(*command)
    assert len(read_model(tmp_path / "run").outputs["output"]["offsets"]) == 6
    assert "--overwrite" in cli(*command, "--seed", 1, code=2).stderr


@pytest.mark.parametrize("out", ["imported", "run"])
def test_an_imported_model_trains_on_from_its_weights_and_momenta(write_spec, train, tmp_path, shared, out):
    folder, znn = tmp_path / "imported", shared / "znn"
    volnet.import_znn(
        znn / "nets/srini2d.znn",
        weights=znn / "checkpoints/srini2d_boundary.h5",
        config=znn / "configs/boundary.cfg",
        out=folder,
    )
    model = read_model(folder)
    momenta = {key: torch.full_like(value, 0.01) for key, value in model.weights.items()}
    write_model(folder, model, {"momenta.safetensors": pack_tensors(momenta)})
    write_spec()
    volumes = {"raw": tmp_path / "raw.npy", "labels": tmp_path / "labels.npy"}
    overrides = ["train.optimizer.rate=0", "train.patch=1,4,4", "data.holdout=0"]
    for steps in (0, 1):
        train(folder, out, **volumes, steps=steps, overrides=overrides)
    for key, value in read_model(tmp_path / out).weights.items():
        torch.testing.assert_close(value, model.weights[key] + 0.9 * 0.01)


@pytest.mark.parametrize("size", [10, [30, 10, 10]])
def test_merging_is_learnt_on_validation_and_reaches_the_labels(
    write_spec, train, tissue, tmp_path, monkeypatch, size
):
    monkeypatch.setattr("volnet.training.merging._LEAST_CONTACTS", 10)
    monkeypatch.setattr("volnet.training.merging._LEAST_OF_A_KIND", 0)
    source = {"raw": "raw.npy", "labels": "labels.npy", "voxel_size": size}
    result = train(
        write_spec(source=source, data={"validation": [source]}, train={"steps": 30, "validate_every": 30})
    )
    scores, stamp = result["validation"]["outputs"]["output"], read_model(tmp_path / "run").outputs["output"]
    assert "merging" in stamp
    options = {"engine": "direct", "voxel_size": size, "save_affinities": tmp_path / "a.h5"}
    volnet.predict(tmp_path / "run", tmp_path / "raw.npy", tmp_path / "l.h5", **options)
    for made in ("l.h5", "a.h5"):
        assert volnet.evaluate(tmp_path / made, tissue[1])["voi"] == pytest.approx(scores["voi"], abs=1e-3)
    options["save_affinities"] = None
    volnet.predict(tmp_path / "run", tmp_path / "raw.npy", tmp_path / "m.h5", learned=True, **options)
    learned = volnet.evaluate(tmp_path / "a.h5", tissue[1], learned=True)
    assert learned["voi"] == pytest.approx(volnet.evaluate(tmp_path / "m.h5", tissue[1])["voi"])
