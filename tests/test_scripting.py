"""What scripts and shells rely on: progress, verbosity, completion, and options that agree."""

import contextlib
import logging
import os
import re
import subprocess
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import click
import numpy as np
import pytest
from volnet.cli import console
from volnet.cli.main import COMMANDS
from volnet.cli.main import volnet as group

import volnet
from volnet.progress import Update


@pytest.fixture
def shown(monkeypatch, capsys):
    """What stderr gets for pairs of a time in seconds and an update."""

    def run(timed_updates, level=logging.INFO):
        clock = SimpleNamespace(monotonic=lambda: now)
        monkeypatch.setattr(console, "time", clock)
        console.show_notices(level)
        with console.progress_bar() as progress:
            for now, update in timed_updates:  # noqa: B007 - the clock reads it
                progress(update)
        console.show_notices(logging.INFO)
        out, err = capsys.readouterr()
        assert out == ""
        return err

    return run


def steps(first=0, last=100, seconds_each=0.5):
    return [
        (seconds_each * step, Update("Training", step, 100, "steps", "loss 0.3"))
        for step in range(first, last + 1)
    ]


def test_a_log_gets_a_plain_line_now_and_then_and_one_at_the_end(shown):
    assert shown(steps(first=20)).splitlines() == [
        "Training: 50%, 50/100 steps, 2.0 steps/s, 00:25 left, loss 0.3",
        "Training: 80%, 80/100 steps, 2.0 steps/s, 00:10 left, loss 0.3",
        "Training: 100%, 100/100 steps, 2.0 steps/s, took 00:40, loss 0.3",
    ]


@pytest.mark.parametrize(
    ("seconds_each", "figures"), [(20, "3.0 steps/min, 33:00 left"), (120, "30.0 steps/h, 3:18:00 left")]
)
def test_slow_rates_are_not_rounded_to_nothing(shown, seconds_each, figures):
    assert figures in shown(steps(last=1, seconds_each=seconds_each))


def test_a_quick_task_shows_only_when_verbose_and_none_when_quiet(shown):
    assert shown(steps(seconds_each=0.02)) == ""
    assert "50.0 steps/s, took 00:02" in shown(steps(seconds_each=0.02), logging.DEBUG)
    assert shown(steps(), logging.WARNING) == ""


@pytest.mark.parametrize(
    ("size", "start"), [((24, 100), r"Training:  50%\|\S+ +\|"), ((0, 0), "Training: 50%,")]
)
def test_a_terminal_gets_a_bar_if_it_has_a_size(shown, monkeypatch, size, start):
    screen, terminal = os.openpty()
    pytest.importorskip("termios").tcsetwinsize(terminal, size)
    with os.fdopen(terminal, "w", encoding="utf-8") as stderr, monkeypatch.context() as patch:
        patch.setattr("sys.stderr", stderr)
        shown(steps(last=50)[::10])
    text = b""
    with os.fdopen(screen, "rb", 0) as output, contextlib.suppress(OSError):  # how Linux ends a terminal
        while chunk := output.read(4096):
            text += chunk
    last = text.decode().strip().splitlines()[-1]
    assert re.fullmatch(start + " 50/100 steps, 2.0 steps/s, 00:25 left, loss 0.3", last)


def test_quiet_and_verbose_leave_the_results_alone(cli, tmp_path):
    np.save(name := tmp_path / "labels.npy", np.ones((2, 3, 4), np.uint8))
    quiet, verbose = (cli("describe", name, "--json", flag) for flag in ("--quiet", "--verbose"))
    assert quiet.stdout == verbose.stdout
    assert quiet.stderr == "" and f"volnet {volnet.__version__}, Python" in verbose.stderr


def test_the_version_and_a_mistyped_command(cli):
    assert cli("--version").stdout == f"volnet {volnet.__version__}\n"
    assert 'Did you mean "segment"?' in cli("segmnet", code=2).stderr


@pytest.mark.parametrize(
    "words",
    [
        "evaluate a.npy b.npy --mask",
        "evaluate a.npy b.npy --report",
        "segment a.npy b.npy --mask",
        "segment a.npy b.npy --save-fragments",
        "train unet --out",
        "train unet --raw",
    ],
)
def test_an_empty_name_does_not_pass_for_an_option_left_out(cli, words):
    assert f"'{words.split()[-1]}': it is empty" in cli(*words.split(), "", code=2).stderr


def test_a_tilde_that_the_shell_left_is_the_home_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    labels = np.arange(60).reshape(3, 4, 5) // 20 + 1
    np.save("a.npy", volnet.affinities_from_labels(labels))
    cli("segment", "a.npy", "~/l.npy", "--save-graph=~/g.csv")
    cli("view", "~/l.npy", "--png=~/l.png")
    assert {"l.npy", "g.csv", "l.png"} <= {path.name for path in home.iterdir()}


def test_bash_completes_commands_options_choices_and_files(installed):
    script = """
        eval "$(_VOLNET_COMPLETE=bash_source volnet)"
        compopt() { COMPREPLY=("$2"); }  # `-o default` leaves it to bash, which lists files
        tab() {
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMPREPLY=()
            _volnet_completion volnet
            echo "${COMPREPLY[@]}"
        }
        tab volnet in
        tab volnet convert --pyr
        tab volnet convert --compression g
        tab volnet convert em
    """
    path = os.pathsep.join([str(Path(installed).parent), os.environ["PATH"]])
    printed = subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path}, text=True)
    assert printed.splitlines() == ["init infer", "--pyramid", "gzip", "default"]


def test_an_option_takes_the_same_kind_of_value_in_every_command():
    kinds, commands = defaultdict(set), defaultdict(set)
    for name in COMMANDS:
        for option in group.get_command(None, name).params:
            for flag in option.opts if isinstance(option, click.Option) else ():
                commands[flag].add(name)
                kinds[flag].add(option.type.name)
    assert commands["--quiet"] == commands["--verbose"] == set(COMMANDS)
    # A prediction can be stored in fewer types than a copy can.
    assert {flag: found for flag, found in kinds.items() if len(found) > 1} == {"--dtype": {"choice", "type"}}
