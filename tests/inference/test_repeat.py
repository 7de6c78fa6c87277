"""A command can be repeated: after it finished, after a signal, and with other inputs."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from inference_samples import NEAREST, chain, conv, ramp, save_model

import volnet
from volnet.errors import Interrupted
from volnet.inference.predict import Predictor
from volnet.network.model import read_model, write_model

NETWORK = chain(conv(3), conv(1))
COMMAND = ("infer", "model", "in.npy", "out.h5", "--engine", "direct")
EIGHT_BLOCKS = ("--block", "3,5,6")

# The command, which sends itself a signal as it starts its fifth block.
SIGNALLED = """
import os, sys
from volnet.cli.main import main
from volnet.inference.predict import Predictor
number, compute, calls = int(sys.argv.pop()), Predictor.compute, []
def counted(*args):
    calls.append(1)
    if len(calls) == 5:
        os.kill(os.getpid(), number)
    return compute(*args)
Predictor.compute = counted
main()
"""


class Watch:
    """Counts the blocks computed, and stops the job at the one numbered `stop`."""

    def __init__(self, monkeypatch):
        self.networks, self.stop, compute = [], None, Predictor.compute

        def counted(predictor, *args):
            if len(self.networks) == self.stop:
                self.stop = None
                raise Interrupted(signal.SIGTERM)
            self.networks.append(predictor.network)
            predictor.network.choices.setdefault("layer", f"chosen at block {len(self.networks)}")
            return compute(predictor, *args)

        monkeypatch.setattr(Predictor, "compute", counted)


@pytest.fixture
def watch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("model", NETWORK, offsets=NEAREST, normalize="section")
    np.save("in.npy", ramp((6, 10, 12)))
    return Watch(monkeypatch)


def test_a_finished_command_does_nothing_until_its_input_is_rewritten(cli, watch):
    cli(*COMMAND)
    first = volnet.read_volume("out.h5")
    assert "already finished" in cli(*COMMAND, *EIGHT_BLOCKS, "--memory", "1G").stderr
    assert len(watch.networks) == 1
    np.save("in.npy", ramp((6, 10, 12), seed=1))
    assert "--overwrite" in cli(*COMMAND, code=2).stderr
    np.testing.assert_array_equal(volnet.read_volume("out.h5"), first)
    cli(*COMMAND, "--overwrite")
    assert not np.allclose(volnet.read_volume("out.h5"), first)


@pytest.mark.parametrize(
    "option",
    ["--tta", "--normalize none", "--edge valid", "--dtype uint8", "--region 0:3,:,:", "--mask in.npy"],
)
def test_an_option_that_shapes_the_output_is_not_passed_over(cli, watch, option):
    cli(*COMMAND)
    assert "--overwrite" in cli(*COMMAND, *option.split(), code=2).stderr


def test_a_moved_model_needs_no_training_data(cli, watch):
    model = read_model("model", ["data.train=[{raw: gone.h5, labels: deleted.h5}]"])
    write_model("model", model)
    cli(*COMMAND)
    shutil.move("model", "elsewhere")
    assert "already finished" in cli("infer", "elsewhere", *COMMAND[2:]).stderr


def test_a_stopped_run_goes_on_with_its_own_plan_and_engines_and_refuses_other_weights(cli, watch):
    watch.stop = 3
    assert "3 of 8 blocks are kept" in cli(*COMMAND, *EIGHT_BLOCKS, code=143).stderr
    assert "unfinished" in cli("infer", "model", "out.h5", "other.h5", code=2).stderr
    save_model("other", NETWORK, offsets=NEAREST, normalize="section", seed=1)
    assert "--overwrite" in cli("infer", "other", *COMMAND[2:], code=2).stderr
    cli(*COMMAND, "--block", "100")
    assert len(watch.networks) == 8
    assert watch.networks[-1].choices == {"layer": "chosen at block 1"}
    cli("infer", "model", "in.npy", "unbroken.h5", "--engine", "direct", *EIGHT_BLOCKS)
    np.testing.assert_array_equal(volnet.read_volume("out.h5"), volnet.read_volume("unbroken.h5"))


def test_an_output_whose_blocks_were_deleted_is_redone_beside_one_that_kept_them(cli, watch):
    network = chain(conv(3), conv(1))
    network["nodes"]["extra"] = {"channels": 1}
    network["edges"]["side"] = {"from": "n1", "to": "extra", **conv(1)}
    save_model("two", network)

    def command(first, second):
        names = ("--output", f"output={first}", "--output", f"extra={second}")
        return "infer", "two", "in.npy", *names, "--engine", "direct", *EIGHT_BLOCKS

    watch.stop = 3
    cli(*command("a.npy", "b.npy"), code=143)
    shutil.rmtree("b.npy.partial")
    cli(*command("a.npy", "b.npy"))
    cli(*command("c.npy", "d.npy"))
    np.testing.assert_array_equal(np.load("a.npy"), np.load("c.npy"))
    np.testing.assert_array_equal(np.load("b.npy"), np.load("d.npy"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)])
def test_after_a_signal_the_same_command_gives_the_unbroken_result(cli, watch, name, code):
    line = [sys.executable, "-c", SIGNALLED, *COMMAND, *EIGHT_BLOCKS, str(getattr(signal, name).value)]
    stopped = subprocess.run(line, capture_output=True, text=True)
    assert stopped.returncode == code and "Traceback" not in stopped.stderr
    assert not Path("out.h5").exists()
    cli(*COMMAND, *EIGHT_BLOCKS)
    assert 4 <= len(watch.networks) <= (7 if name == "SIGKILL" else 4)
    assert sorted(path.name for path in Path().iterdir()) == ["in.npy", "model", "out.h5"]
    cli("infer", "model", "in.npy", "unbroken.h5", "--engine", "direct", *EIGHT_BLOCKS)
    np.testing.assert_array_equal(volnet.read_volume("out.h5"), volnet.read_volume("unbroken.h5"))


@pytest.mark.parametrize("command", ["infer", "predict"])
def test_a_command_with_nothing_to_do_imports_nothing_slow(watch, cli, command):
    words = [command, *COMMAND[1:]]
    cli(*words)
    script = (
        f"import sys; from volnet.cli.main import volnet; volnet({words}, standalone_mode=False)\n"
        "print(sorted({'torch', 'scipy.ndimage', 'matplotlib'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "already finished" in done.stderr and done.stdout.endswith("[]\n")
