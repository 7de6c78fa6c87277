"""Each addition in CONTRIBUTING.md is one new file and one line, and then works."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from manual_examples import commands_in, fenced, samples, scaled_down
from scipy import ndimage

import volnet

PAGE = (Path(__file__).resolve().parents[1] / "CONTRIBUTING.md").read_text(encoding="utf-8")
PACKAGE = Path(volnet.__file__).parent

# numba files compiled code under the path of its source, so the copy borrows the original's kernels.
RUN = """
import json, sys, volnet
volnet.__path__.append(sys.argv[1])
from volnet.cli.main import volnet as group
for words in json.loads(sys.argv[2]):
    group(words, standalone_mode=False)
"""


def add(section, folder):
    """Follow a section's two steps, and return its commands."""
    code = dict(fenced(section))
    with (folder / re.search(r"Write `(.*?)`", section)[1]).open("x", encoding="utf-8") as file:
        file.write(code["python"])
    name, is_line, added, place = re.search(
        r"In `(.*?)`, add (the line )?`(.*?)` after `(.*?)`", section
    ).groups()
    before, found, after = (folder / name).read_text(encoding="utf-8").partition(place)
    assert found, place
    (folder / name).write_text(before + found + "\n" * bool(is_line) + added + after, encoding="utf-8")
    return commands_in(code["sh"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The samples, and what the commands made of them. They share one process, which loads PyTorch once."""
    folder = shutil.copytree(
        samples(tmp_path_factory.getbasetemp()), tmp_path_factory.mktemp("added") / "copy"
    )
    ignored = {str(PACKAGE): ["kernels"]}
    shutil.copytree(PACKAGE, folder / "volnet", ignore=lambda path, names: ignored.get(str(path), []))
    commands = [
        scaled_down(words, ["--engine"] * (words[0] in ("train", "infer")))
        for section in PAGE.split("\n### ")[1:]
        for words in add(section, folder)
    ]
    run = [sys.executable, "-c", RUN, PACKAGE, json.dumps(commands)]
    done = subprocess.run(run, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def read(folder):
    return lambda name: volnet.read_volume(f"{folder}/{name}")


def test_an_edge(read):
    np.testing.assert_array_equal(read("eroded.h5"), ndimage.minimum_filter(read("em.h5:/raw"), 3))


def test_a_format(folder, read):
    np.testing.assert_array_equal(read("back.h5"), read("em.h5:/raw"))
    assert (folder / "em.vol").read_bytes().startswith(b"VOL1")


def test_a_target(folder, read):
    assert read("foreground.h5").shape == read("em.h5:/raw").shape
    assert json.loads((folder / "objects/log.jsonl").read_text().splitlines()[0])["loss"] > 0


def test_a_segmentation_method(read):
    expected = volnet.segment(read("affinities.h5"), method="components")  # the affinities are 0 or 1
    assert expected.max() > 1
    np.testing.assert_array_equal(read("slack.h5"), expected)
