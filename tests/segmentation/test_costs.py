"""A dry run's hours come from this machine's clock."""

import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest

from volnet import write_volume
from volnet.segmentation import costs


@pytest.mark.parametrize(
    "name, options", [("l.h5", ["--save-graph=g.csv"]), ("l.npy", ["--method=components"])]
)
def test_each_stage_takes_twice_the_hours_on_a_machine_half_as_fast(
    cli, tmp_path, monkeypatch, name, options
):
    monkeypatch.chdir(tmp_path)
    affinities = np.random.default_rng(0).random((3, 9, 10, 11), np.float32)
    write_volume("a.h5", affinities, offsets=[(-1, 0, 0), (0, -1, 0), (0, 0, -1)])
    hours = []
    for slowness in (1, 2):
        ticks = (slowness * tick**2 for tick in itertools.count())  # so that each interval outlasts the last
        monkeypatch.setattr(costs, "time", SimpleNamespace(perf_counter=ticks.__next__))
        report = cli("segment", "a.h5", name, "--threshold=0.8", *options, "--dry-run", "--json").stdout
        hours.append(np.array([stage["hours"] for stage in json.loads(report)["stages"]]))
    assert hours[0].min() > 0 and hours[1] == pytest.approx(2 * hours[0])
    assert [path.name for path in tmp_path.iterdir()] == ["a.h5"]
