"""The Makefile's choice of a Python and of PyTorch's build, against indexes that the tests serve."""

import functools
import http.server
import os
import re
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
TORCH = re.search(r"(?m)^torch==(.*)", (ROOT / "constraints.txt").read_text())[1]

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("make"), reason="needs make on Linux"
)


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def make(tmp_path):
    """Runs in a copy, on a machine with no GPU, where pip has no settings and only says what it would do."""
    for name in ("Makefile", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    write_script(tmp_path / "bin/nvidia-smi", "exit 9")
    base = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "PIP_CONFIG_FILE": os.devnull}
    base |= dict.fromkeys(
        ("PIP_DRY_RUN", "PIP_IGNORE_INSTALLED", "PIP_NO_CACHE_DIR", "PIP_DISABLE_PIP_VERSION_CHECK"), "1"
    )

    def run(*args, **variables):
        return subprocess.run(
            ["make", *args], cwd=tmp_path, env=base | variables, capture_output=True, text=True
        )

    return run


@pytest.fixture
def indexes(tmp_path):
    """The address of a server with the indexes `cuda` and `cpu`."""
    for index, version in {"cuda": TORCH, "cpu": f"{TORCH}+cpu"}.items():
        (folder := tmp_path / "indexes" / index / "torch").mkdir(parents=True)
        with zipfile.ZipFile(folder / f"torch-{version}-py3-none-any.whl", "w") as wheel:
            info = f"torch-{version}.dist-info"
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\n")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "indexes")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def install_torch(make, indexes, tmp_path):
    write_script(tmp_path / ".venv/bin/pip", f'exec "{sys.executable}" -m pip "$@"')

    def run(own, pytorchs, *args):
        done = make(
            ".venv/torch.txt", f"TORCH_INDEX={indexes}/{pytorchs}", *args, PIP_INDEX_URL=f"{indexes}/{own}"
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize(("own", "pytorchs"), [("cuda", "cpu"), ("cpu", "absent")])
def test_with_no_gpu_the_cpu_build_is_taken_from_either_index(install_torch, own, pytorchs):
    said = install_torch(own, pytorchs)
    assert re.findall("Would install (.*)", said) == [f"torch-{TORCH}+cpu"]
    assert "absent" not in said


def test_without_a_cpu_build_the_install_goes_on(install_torch):
    said = install_torch("cuda", "absent")
    assert "cannot be had" in said and "Would install" not in said


@pytest.mark.parametrize("reason", ["a GPU", "asked for", "installed"])
def test_cuda_is_left_to_the_ordinary_install(install_torch, tmp_path, reason):
    if reason == "a GPU":
        write_script(tmp_path / "bin/nvidia-smi", "echo GPU 0")
    if reason == "installed":
        (tmp_path / ".venv/lib/python3.12/site-packages/nvidia").mkdir(parents=True)
    assert install_torch("cuda", "cpu", *["GPU=yes"] * (reason == "asked for")) == ""


@pytest.mark.parametrize(
    ("versions", "chosen"),
    [
        ({"3": 12, "3.14": 14}, "3"),
        ({"3": 9, "3.11": 11}, "3.11"),
        ({"3": 15, "3.13": 13, "3.12": 12}, "3.13"),
        ({"3": 10}, None),
    ],
)
def test_a_supported_python_is_found(make, tmp_path, versions, chosen):
    for name in ("3", "3.11", "3.12", "3.13", "3.14"):
        setup = f"import ensurepip, sys; sys.version_info = 3, {versions.get(name)}"
        pretend = f'exec "{sys.executable}" -Sc "{setup}; $2"'
        body = f'[ "$1" = -c ] && {pretend}\necho "python{name} $*"' if name in versions else "exit 127"
        write_script(tmp_path / f"bin/python{name}", body)
    done = make(".venv/bin/pip")
    assert done.stdout == (f"python{chosen} -m venv .venv\n" if chosen else "")
    assert bool(done.returncode) == ("PYTHON=/path" in done.stderr) == (not chosen)
