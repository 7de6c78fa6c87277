"""Run the examples of a page of the manual, on tiny volumes."""

import functools
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import torch
import yaml
from onnx_samples import perturbed, save_module
from volnet.cli.main import volnet as group

import volnet
from volnet.proofreading.project import Project
from volnet.spec.load import parse_spec
from volnet.spec.schema import SpecFile
from volnet.synthetic import generate_tissue

TINY = {"network": {"unet": {"widths": [2], "convs": 1, "padding": "same", "norm": "none"}}}

# An example runs with these values in place of its own, on volumes of a few thousand voxels.
SCALED_DOWN = {"--steps": "1", "--minutes": None, "--workers": None, "--region": "0:4,:,:", "--at": "1,2,3"}


def fenced(text):
    """Each block of code, with its language."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text)


def commands_in(script):
    """The arguments of each line that calls a volnet command, up to any pipe or redirection."""
    for line in re.findall(r"(?m)^\s*volnet (\w.*)", script.replace("\\\n", " ")):
        yield shlex.split(re.split(r" (?:\||&|2?>)|;", line)[0], comments=True)


def check_usage(words):
    """Parse a command without running it. Where it has shell variables, only its flags can be checked."""
    command = group.get_command(None, words[0])
    assert command is not None, words
    flags = {flag for param in command.params for flag in param.opts + param.secondary_opts}
    assert {word.partition("=")[0] for word in words if word.startswith("--")} <= flags | {"--help"}, words
    if "$" not in "".join(words) and "--help" not in words:
        command.make_context(words[0], words[1:])
    return flags


def can_run(words):
    serves = words[0] == "view" and "--png" not in words
    serves |= words[0] == "proofread" and not {"--list", "--out", "--webknossos"} & set(words)
    slow = words[0] in ("demo", "bench")  # each has a test of its own
    return not (serves or slow or re.search(r"--scheduler|\$|://", " ".join(words)))


def scaled_down(words, flags):
    small, rest = [], iter(words)
    for word in rest:
        if word in SCALED_DOWN:
            value = "0" if next(rest) == "0" else SCALED_DOWN[word]
            small += [word, value] if value else []
        else:
            small.append(word)
    if words[0] == "train" and "--steps 0" not in " ".join(words):
        patch = "1,4,4" if "vd2d" in " ".join(words) else "8"
        small += ["--steps", "1", "--set", f"train.patch={patch}", "--set", "data.holdout=0"]
    writes = words[0] != "proofread" or {"--out", "--webknossos"} & set(words)
    if "--overwrite" in flags and "--shard" not in words and writes:  # a page may make one file twice
        small.append("--overwrite")
    return small + ["--engine", "direct"] * ("--engine" in flags)


@functools.cache
def samples(base):
    """A folder with the files that the examples take for granted."""
    (folder := base / "manual").mkdir()
    raw, labels = generate_tissue((10, 16, 24), 0)
    affinities = volnet.affinities_from_labels(labels)
    volumes = {
        "em.h5:/raw new.h5:/raw em.zarr slices/*.png stack.tif stacks/a.tif": raw,
        "em.h5:/labels new.h5:/labels labels.h5 labels.tif painted/a.tif truth.h5": labels,
        "sections.h5": labels * (np.arange(len(labels)) % 4 == 1)[:, None, None],
        "cremi.hdf:/volumes/labels/neuron_ids": labels,
        "affinities.h5 affinities.zarr": affinities,
        "theirs.h5": 1 - affinities,
        "membranes.tif": 1 - affinities.mean(0),
        "mask.h5": np.ones_like(raw),
    }
    for names, array in volumes.items():
        for name in names.split():
            size = None if name.endswith((".png", ".tif")) else (10, 10, 10)  # pictures seldom state one
            volnet.write_volume(f"{folder}/{name}", array, voxel_size=size)
    (folder / "tracings").mkdir()
    (folder / "tracings/axon.swc").write_text("1 0 15 85 55 1 -1\n2 0 225 85 55 1 1\n")
    two_inputs = {
        "nodes": {"image": {}, "prior": {}, "output": {"activation": "sigmoid"}},
        "edges": {
            name[0]: {"type": "conv", "from": name, "to": "output", "size": 1} for name in ("image", "prior")
        },
    }
    for name, spec in {
        "run": TINY,
        "runs/unet": TINY,
        "stage1": TINY,
        "stage2": {"network": two_inputs},
    }.items():
        (folder / "tiny.yaml").write_text(yaml.safe_dump(spec))
        volnet.train(folder / "tiny.yaml", steps=0, out=folder / name)
    return folder


def add_znn_files(shared):
    shutil.copy(shared / "znn/nets/N4_A_even.znn", "N4.znn")
    shutil.copy(shared / "znn/checkpoints/n4_affinity.h5", "net_current.h5")
    Path("config.cfg").write_text(
        "[parameters]\nfdata_spec = data.spec\nout_type = affinity\nis_bd_mirror = yes\ntrain_range = 1\n"
    )
    Path("data.spec").write_text(
        "[image1]\nfnames = stack.tif\npp_types = standard2D\n[label1]\nfnames = labels.tif\n"
        "[sample1]\ninput = 1\noutput = 1\n"
    )


def stand_in_for_the_page(words, cli):
    """Start the project, answer a question, and check a segment."""
    cli(*words, "--list", "0")
    project = Project(Path(words[1]))
    for question in project.questions():
        project.answer(question.a, question.b, True)
    project.check(int(project.sizes.argmax()))


def run_examples(text, cli, request):
    """Run a page's blocks of code in order, in a folder of their own."""
    tmp_path, monkeypatch = map(request.getfixturevalue, ("tmp_path", "monkeypatch"))
    given = samples(tmp_path.parent)
    monkeypatch.chdir(shutil.copytree(given, tmp_path / "page"))
    if "import-znn N4.znn" in text:
        add_znn_files(request.getfixturevalue("shared"))
    if "import-onnx theirs.onnx" in text:
        net = torch.nn.Sequential(torch.nn.Conv3d(1, 1, 3, padding=1), torch.nn.InstanceNorm3d(1))
        save_module("theirs.onnx", perturbed(net), (1, 8, 16, 16))
    for language, code in fenced(text):
        if language == "python":
            with monkeypatch.context() as block:  # a way to do the same, not a next step
                block.chdir(shutil.copytree(given, tmp_path / str(hash(code))))
                if "infer(" in code or 'write_volume("affinities' in code:
                    Path("affinities.h5").unlink()
                    shutil.rmtree("affinities.zarr")
                exec(code, {"volnet": volnet})
        elif language == "yaml" and "network:" in code:
            parse_spec(code)
        elif language == "yaml":  # some sections of a spec
            SpecFile.model_validate(TINY | yaml.safe_load(code))
        else:
            for words in commands_in(code):
                flags = check_usage(words)
                if can_run(words):
                    cli(*scaled_down(words, flags))
                elif words[0] == "proofread":
                    stand_in_for_the_page(words, cli)
