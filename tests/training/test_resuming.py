import dataclasses
import errno
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch

import volnet
from volnet.errors import Interrupted
from volnet.network.model import read_model
from volnet.training import loop, record
from volnet.training.record import Log

AUGMENT = {"rotate": 0.5, "elastic": 0.5, "noise": 0.1, "misalign": 0.3}
WITH_DROPOUT = {
    "nodes": {
        "input": {"channels": 1},
        "hidden": {"channels": 8, "norm": "batch", "activation": "relu"},
        "thinned": {},
        "mixed": {"channels": 8},  # wide enough for Muon
        "output": {"activation": "sigmoid"},
    },
    "edges": {
        "first": {"type": "conv", "from": "input", "to": "hidden", "size": 3},
        "drop": {"type": "dropout", "from": "hidden", "to": "thinned"},
        "mix": {"type": "conv", "from": "thinned", "to": "mixed", "size": 1},
        "second": {"type": "conv", "from": "mixed", "to": "output", "size": 3},
    },
}


def stored(folder):
    return [(folder / name).read_bytes() for name in ("weights.safetensors", "training.safetensors")]


def signal_after(step, *numbers):
    def progress(update):
        if update.task == "Training" and round(update.done) == step:
            for number in numbers:
                signal.raise_signal(number)

    return progress


def timeless(entries):
    return [{key: value for key, value in entry.items() if key != "seconds"} for entry in entries]


@pytest.mark.parametrize(
    "optimizer, engine",
    [("adamw", "direct"), ("sgd", "direct"), ({"type": "znn", "momentum": 0.9}, "direct"), ("muon", "auto")],
)
def test_an_interrupted_run_resumes_to_the_same_bits(
    write_spec, train, read_log, tmp_path, optimizer, engine
):
    settings = {"steps": 8, "optimizer": optimizer, "augment": AUGMENT, "batch": 2}
    spec = write_spec(network=WITH_DROPOUT, train=settings, data={"holdout": 0.2})
    state = torch.get_rng_state()
    whole = train(spec, "whole", engine=engine)
    assert torch.equal(state, torch.get_rng_state())
    for step, number in ((3, signal.SIGINT), (6, signal.SIGTERM)):
        with pytest.raises(Interrupted, match=f"after step {step}") as stop:
            train(spec, engine=engine, progress=signal_after(step, number))
        assert stop.value.signal == number
    assert train(spec, engine=engine)["validation"] == whole["validation"]
    assert stored(tmp_path / "run") == stored(tmp_path / "whole")
    assert timeless(read_log(key="step")) == timeless(read_log("whole", key="step"))
    assert bool(read_model(tmp_path / "run").engines) == (engine == "auto")


def test_another_seed_gives_other_weights(write_spec, train, tmp_path):
    train(spec := write_spec(), "a", seed=1)
    train(spec, "b", seed=2)
    assert stored(tmp_path / "a")[0] != stored(tmp_path / "b")[0]


def test_a_signal_that_arrives_twice_still_saves(write_spec, train, monkeypatch):
    monkeypatch.setattr("volnet.training.signals.time", type("Clock", (), {"monotonic": lambda: 5.0}))
    with pytest.raises(Interrupted, match="after step 3"):
        train(write_spec(), progress=signal_after(3, signal.SIGTERM, signal.SIGTERM))


def test_a_second_signal_stops_at_once_and_loses_only_unsaved_steps(
    write_spec, train, read_log, tmp_path, monkeypatch
):
    monkeypatch.setattr("volnet.training.signals._ECHO_SECONDS", 0)
    train(spec := write_spec(train={"steps": 12}), "whole")
    with pytest.raises(Interrupted, match="last save"):
        train(spec, progress=signal_after(5, signal.SIGINT, signal.SIGINT))
    train(spec)
    assert stored(tmp_path / "run") == stored(tmp_path / "whole")
    assert [entry["step"] for entry in read_log()] == list(range(1, 13))


def test_a_killed_process_resumes_to_the_same_bits(write_spec, train, read_log, installed, tmp_path):
    spec, log = write_spec(train={"steps": 80, "validate_every": 2}), tmp_path / "run/log.jsonl"
    command = [installed, "train", spec, "--out", tmp_path / "run", "--engine", "direct", "--threads", "1"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (log.exists() and log.read_bytes().count(b"\n") > 5):
            time.sleep(0.005)
        process.kill()
    train(spec)
    train(spec, "whole")
    assert stored(tmp_path / "run") == stored(tmp_path / "whole")
    assert timeless(read_log()) == timeless(read_log("whole"))


def test_a_full_disk_keeps_the_last_save_and_resumes(write_spec, train, tmp_path, monkeypatch):
    train(spec := write_spec(train={"steps": 8}), "whole")

    def fill_disk(update):
        def full(descriptor):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        if update.task == "Training" and update.done == 5:
            monkeypatch.setattr(Log, "sync", lambda log: 0)  # so that it strikes amid the model's files
            monkeypatch.setattr(os, "fsync", full)

    with pytest.raises(volnet.VolnetError, match=r"No space left.* after step 4"):
        train(spec, progress=fill_disk)
    monkeypatch.undo()
    train(spec)
    assert stored(tmp_path / "run") == stored(tmp_path / "whole")


def test_a_full_gpu_ends_the_run_with_the_remedy(write_spec, train, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("volnet.training.learner.Learner.losses", full)
    with pytest.raises(volnet.VolnetError, match=r"out of memory after step 0.*train\.patch"):
        train(write_spec())


def test_a_finished_run_is_left_alone_until_its_budget_is_raised(write_spec, train, read_log, tmp_path):
    train(spec := write_spec(), steps=0)
    assert read_log() == []
    train(spec)
    written = (tmp_path / "run/weights.safetensors").stat().st_mtime_ns
    assert train(spec)["steps"] == train(spec, steps=2)["steps"] == 4
    assert (tmp_path / "run/weights.safetensors").stat().st_mtime_ns == written
    (tmp_path / "run").rename(tmp_path / "moved")
    assert volnet.train(tmp_path / "moved", steps=6, engine="direct", threads=1)["steps"] == 6
    assert [entry["step"] for entry in read_log("moved")] == [1, 2, 3, 4, 5, 6]


def test_minutes_are_a_total_and_the_schedule_fits_them(write_spec, train, read_log, monkeypatch):
    now = [100.0]
    monkeypatch.setattr(loop, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def tick(update):
        now[0] += 15 * (update.task == "Training")

    spec = write_spec(train={"schedule": {"warmup": 0}})
    assert train(spec, minutes=1, progress=tick)["minutes"] == 1
    assert [entry["rate"] for entry in read_log()] == [1, 1, 0.75, 0.5, 0.25]
    now[0] += 3600
    assert train(spec, minutes=1.5, progress=tick)["steps"] == 8


def test_other_options_or_data_are_refused_and_overwrite_waits_until_whole(
    write_spec, train, tissue, tmp_path
):
    train(spec := write_spec())
    old = stored(tmp_path / "run")
    with pytest.raises(volnet.InputError, match=r"another train\.seed.*--overwrite"):
        train(spec, seed=5)
    volnet.write_volume(tmp_path / "raw.npy", 255 - tissue[0], overwrite=True)
    with pytest.raises(volnet.InputError, match="another data"):
        train(spec)
    with pytest.raises(Interrupted):
        train(spec, overwrite=True, progress=signal_after(2, signal.SIGINT))
    assert stored(tmp_path / "run") == old
    steps = []
    train(spec, progress=lambda update: steps.append(update.done) if update.task == "Training" else None)
    assert min(steps) >= 2
    train(spec, "whole")
    assert stored(tmp_path / "run") == stored(tmp_path / "whole") != old
    assert not (tmp_path / "run/.replacement").exists()


def test_a_key_that_has_its_default_is_no_part_of_the_recipe(write_spec, train, tmp_path):
    train(spec := write_spec(), steps=0)
    parts = record.read_record(tmp_path / "run").recipe.parts
    assert {name for name in parts if name.startswith("train.")} == {"train.patch", "train.schedule"}
    stated = ["train.optimizer=adamw", "train.schedule.decay=linear", "data.normalize=volume"]
    train(spec, steps=0, overrides=stated)
    with pytest.raises(volnet.InputError, match=r"another train\.optimizer\)"):
        train(spec, steps=0, overrides=["train.optimizer=sgd"])


def test_a_run_of_version_1_says_what_has_changed(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "compatibility/version_1", tmp_path / "stored")
    monkeypatch.chdir(tmp_path / "stored")
    with pytest.raises(volnet.InputError, match=r"\(another train\.seed\)"):
        volnet.train("spec.yaml", out="half_trained", seed=99)


def test_two_jobs_lock_each_other_out(write_spec, train, tmp_path):
    train(spec := write_spec(), steps=0)
    with (
        filelock.FileLock(tmp_path / "run/.volnet-lock"),
        pytest.raises(volnet.InputError, match="another job"),
    ):
        train(spec)


def test_a_diverged_run_names_its_cause_and_keeps_a_finite_model(write_spec, train, tmp_path):
    network = {"unet": {"widths": [4], "norm": "none", "output_activation": "linear"}}
    spec = write_spec(
        network=network, train={"steps": 50, "clip": 0, "optimizer": {"type": "sgd", "rate": 1e4}}
    )
    with pytest.raises(
        volnet.VolnetError, match=r"diverged after step \d+: the (loss|gradient|weights)"
    ) as error:
        train(spec)
    assert error.value.exit_code == 1
    output = volnet.load_model(tmp_path / "run", engine="direct")(torch.zeros(1, 1, 8, 8, 8))
    assert np.isfinite(output.detach().numpy()).all()


def test_a_run_of_a_newer_format_is_refused(write_spec, train, monkeypatch):
    train(spec := write_spec(), steps=0)
    monkeypatch.setattr(record, "FORMAT", dataclasses.replace(record.FORMAT, version=1))
    with pytest.raises(volnet.InputError, match=r"format version 2.*Upgrade"):
        train(spec)


def test_overwrite_trains_anew_whether_or_not_the_run_is_finished(write_spec, train, read_log, tmp_path):
    def steps_taken():
        done = set()
        train(spec, overwrite=True, progress=lambda u: done.add(u.done) if u.task == "Training" else None)
        return done - {0}

    train(spec := write_spec())
    assert steps_taken() == {1, 2, 3, 4}
    with pytest.raises(Interrupted):
        train(spec, overwrite=True, progress=signal_after(2, signal.SIGINT))
    assert steps_taken() == {1, 2, 3, 4}
    assert [entry["step"] for entry in read_log()] == [1, 2, 3, 4]


def test_a_replacement_is_not_resumed_over_a_model_that_has_changed_since(write_spec, train):
    train(spec := write_spec())
    with pytest.raises(Interrupted):
        train(spec, seed=5, overwrite=True, progress=signal_after(2, signal.SIGINT))
    train(spec, steps=6)
    with pytest.raises(volnet.InputError, match=r"another train\.seed"):
        train(spec, seed=5)


@pytest.mark.parametrize(
    "name",
    ["model.json", "training.json", "log.jsonl", "report.html", ".replacement/a", ".incoming/a", ".ready"],
)
def test_a_file_of_the_users_in_the_folder_is_never_replaced(write_spec, train, tmp_path, name):
    (path := tmp_path / "run" / name).parent.mkdir(parents=True)
    path.write_text('{"step": 1}')
    with pytest.raises(volnet.InputError, match="would be replaced"):
        train(write_spec(), overwrite=True)
    assert path.read_text() == '{"step": 1}'


def test_a_model_that_is_an_input_is_not_replaced(write_spec, train, tmp_path):
    train(write_spec())
    old, run = stored(tmp_path / "run"), tmp_path / "run"
    (tmp_path / "link.yaml").symlink_to(run / "spec.yaml")
    for given in (run, run / "spec.yaml", tmp_path / "link.yaml", write_spec(train={"start_from": str(run)})):
        with pytest.raises(volnet.InputError, match="input"):
            train(given, overwrite=True)
    assert stored(run) == old
    assert train(run, steps=5)["steps"] == 5


def test_large_data_rewritten_with_its_time_kept_is_noticed(write_spec, train, tmp_path, monkeypatch):
    monkeypatch.setattr("volnet.volumes.source.DIGESTED_BYTES", 0)
    train(spec := write_spec(), steps=0)
    stat, raw = (tmp_path / "raw.npy").stat(), np.load(tmp_path / "raw.npy", "r+")
    raw[len(raw) // 2] = raw[0]
    raw.flush()
    os.utime(tmp_path / "raw.npy", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(volnet.InputError, match="content of the data"):
        train(spec)
