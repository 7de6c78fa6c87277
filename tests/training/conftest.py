import contextlib
import json

import numpy as np
import pytest
import yaml

import volnet
from volnet.progress import silent
from volnet.spec.load import load_spec
from volnet.synthetic import generate_tissue
from volnet.training.data.loading import load_stacks
from volnet.training.data.sampling import Sampler
from volnet.training.data.stacks import open_stacks
from volnet.training.data.voxel_index import split_data
from volnet.training.objectives.objective import plan_objectives


@pytest.fixture(autouse=True)
def without_report(monkeypatch):
    """Drawing it is most of a tiny run's time, and tests/report has its tests."""
    for method in ("watch", "update"):
        monkeypatch.setattr(f"volnet.training.reporting.reporter.Reporter.{method}", lambda *_: None)


@pytest.fixture(scope="session")
def tissue():
    return generate_tissue((24, 40, 56), 0)


@pytest.fixture
def write_spec(tmp_path, tissue):
    """Write a spec of a tiny net on generated tissue. Keywords replace or extend its sections."""

    def write(*, raw=tissue[0], labels=tissue[1], mask=None, source=None, data=None, train=None, **sections):
        entry = {"voxel_size": 10}
        for key, array in {"raw": raw, "labels": labels, "mask": mask}.items():
            if array is not None:
                volnet.write_volume(tmp_path / f"{key}.npy", array, overwrite=True)
                entry[key] = f"{key}.npy"
        spec = {
            "network": {"unet": {"widths": [4, 6], "convs": 1, "padding": "same"}},
            "data": {"train": [entry | (source or {})], "holdout": 0} | (data or {}),
            "train": {"patch": 12, "steps": 4, "schedule": {"warmup": 2}} | (train or {}),
        }
        (path := tmp_path / "tiny.yaml").write_text(yaml.safe_dump(spec | sections, sort_keys=False))
        return path

    return write


@pytest.fixture
def train(tmp_path):
    def run(spec, out="run", **options):
        return volnet.train(spec, out=tmp_path / out, **{"engine": "direct", "threads": 1} | options)

    return run


@pytest.fixture
def make_sampler():
    """The sampler that training would use for a spec file, and the parts that it would validate on."""
    with contextlib.ExitStack() as closer:

        def make(path, memory=1 << 30):
            spec = load_spec(path)
            objectives = plan_objectives(spec)
            normalizations = {node: spec.data.normalization(node) for node in spec.graph.inputs}
            stacks = load_stacks(open_stacks(spec, objectives, closer), normalizations, memory, silent)
            training, validation = split_data(spec, stacks)
            return Sampler(spec, objectives, training), validation

        yield make


@pytest.fixture
def read_log(tmp_path):
    def read(out="run", key="loss"):
        entries = map(json.loads, (tmp_path / out / "log.jsonl").read_text().splitlines())
        return [entry for entry in entries if key in entry]

    return read


@pytest.fixture
def numbered():
    """A volume whose voxels hold their flat index, so that a patch shows where it came from."""
    return np.arange(1, 1 + 19 * 23 * 29, dtype=np.float32).reshape(19, 23, 29)
