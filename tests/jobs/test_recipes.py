"""What a recipe tells apart, what it does not, and the records that hold one."""

import dataclasses
import json
import os
from pathlib import Path

import numpy as np
import pytest
from staged_job import CENTRED, centre, computed

from volnet import InputError, read_volume
from volnet.files.recipe import Recipe, Stamp
from volnet.files.records import DamagedError, RecordFormat
from volnet.jobs.cluster import Cluster
from volnet.jobs.file_output import FileOutput
from volnet.jobs.runner import run_job
from volnet.jobs.stages import Stage
from volnet.options import Options, number, option
from volnet.volumes import parse_name
from volnet.volumes.partial import job_folder, make_folder


@dataclasses.dataclass(frozen=True)
class Earlier(Options):
    size: int = option(1, "", number(int), shapes=True)


@dataclasses.dataclass(frozen=True)
class Later(Earlier):
    smooth: bool = option(False, "", shapes=True)
    quiet: bool = option(False, "")


def test_a_new_option_changes_no_fingerprint_until_it_is_used():
    stored = Recipe("cut", 1, {"image": "a"}, Earlier(size=2).shaping()).stamp
    inputs = {"mask": None, "image": "a"}
    assert Recipe("cut", 1, inputs, Later(size=2, quiet=True).shaping()).stamp == stored
    changed = Recipe("cut", 1, inputs, Later(smooth=True).shaping())
    assert not changed.made(stored) and changed.differences(stored) == ["size", "smooth"]


def test_a_stored_fingerprint_stays_what_it_is():
    assert (
        Recipe("cut", 1, {"image": "a"}, {"size": (2, 0.5)}).stamp.fingerprint
        == "3f793d55ca7dee341e052a8dce3f68b6"
    )


def test_version_1_counts_for_the_first_revision_alone():
    assert [Recipe("cut", each, version_1="old").made(Stamp("old")) for each in (1, 2)] == [True, False]


def test_another_revision_is_never_mixed_into_an_unfinished_output():
    centre("o.zarr", shard="0/2")
    for cluster in ({}, {"shard": "1/2"}, {"dry_run": True}):
        with pytest.raises(InputError, match=r"unfinished.*another revision of the algorithm"):
            centre("o.zarr", revision=2, **cluster)
    Path("computed").unlink()
    centre("o.zarr", revision=2, writing={"overwrite": True})
    assert computed("sum") == list(range(12))
    np.testing.assert_array_equal(read_volume("o.zarr"), CENTRED)


def save_table(text, *, stage=None, overwrite=False, current=True):
    def open_job(job):
        table = FileOutput(
            job,
            Path("table.csv"),
            recipe=Recipe(
                "list", 1, values={"text": text}, version_1="old", version_1_is_current=lambda: current
            ),
            saved_as="table",
            stamp_of=lambda path: Stamp(path.read_text().split()[0]),
            protected=["in.npy"],
            overwrite=overwrite,
        )
        job.add(table)

        def save(index, _):
            with job.saving("table") as file:
                file.write(f"{table.partial.stamp.fingerprint} {text}".encode())

        return [Stage("list", "Listing", 1, compute=save)]

    return run_job(open_job, Cluster(stage=stage))


def test_a_plain_file_follows_the_rule_of_volumes():
    assert save_table("a")["stages"] and not save_table("a")["stages"]
    with pytest.raises(InputError, match=r"other inputs.*--overwrite"):
        save_table("b")
    save_table("b", stage="plan", overwrite=True)
    assert Path("table.csv").read_text().endswith(" a")
    with pytest.raises(InputError, match="other inputs"):
        save_table("c")
    save_table("b")
    assert Path("table.csv").read_text().endswith(" b")
    assert sorted(path.name for path in Path().iterdir()) == ["in.npy", "table.csv"]


def test_what_version_1_finished_is_kept_only_while_it_is_current():
    Path("table.csv").write_text("old a")
    assert not save_table("a")["stages"]
    with pytest.raises(InputError, match=r"volnet 1.*--overwrite"):
        save_table("a", current=False)


def test_a_folder_that_another_shard_makes_meanwhile_is_not_the_users(monkeypatch):
    def listdir(folder):
        make_folder(folder)
        raise FileNotFoundError

    name = parse_name("o.h5")
    monkeypatch.setattr(os, "listdir", listdir)
    assert job_folder(name).name == "o.h5.partial"


def test_a_record_is_migrated_step_by_step_and_a_newer_or_damaged_one_is_refused():
    steps = {1: lambda old: {"b": old["a"] + 1}, 2: lambda old: {"c": old["b"] * 2}}

    def read(stored):
        return RecordFormat(3, "Mend it.", migrations=steps).read(stored, "r.json", lambda new: new["c"])

    stored = [{"version": 1, "a": 1}, {"version": 2, "b": 2}, {"version": 3, "c": 4}]
    assert [read(json.dumps(each)) for each in stored] == [4, 4, 4]
    with pytest.raises(InputError, match=r"version 4.*Upgrade"):
        read({"version": 4})
    for damaged in ("{", "[]", '{"version": "1"}', '{"version": 1}', b"\xff"):
        with pytest.raises(DamagedError, match=r"r\.json is damaged\. Mend it"):
            read(damaged)
