"""`predict --measure` writes the table that `measure` would."""

from pathlib import Path

import pytest
from inference_samples import save_membrane_finder, tissue

import volnet


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_membrane_finder("model")
    for seed, name in enumerate("ab"):
        volnet.write_volume(f"stacks/{name}.tif", tissue((9, 20, 24), seed), voxel_size=(20, 10, 10))


def predict(source="stacks/*.tif", output="out/{name}.tif", **options):
    return volnet.predict("model", source, output, engine="direct", measure="table.csv", **options)


def assert_table_of(labels, raw="stacks/{name}.tif"):
    volnet.measure(labels, "expected.csv", raw=raw, overwrite=True)
    assert Path("table.csv").read_text() == Path("expected.csv").read_text()
    assert len(Path("table.csv").read_text().splitlines()) > 3


def test_one_stack_or_a_part_of_it():
    for _ in range(2):
        assert predict("stacks/a.tif", "a.tif", region="2:,:,5:")["outputs"] == ["a.tif", "table.csv"]
    assert_table_of("a.tif", "stacks/a.tif")
    with pytest.raises(volnet.InputError, match="not the table of these labels"):
        predict("stacks/b.tif", "b.tif")
    assert not Path("b.tif").exists()


def test_a_batch_has_one_table_of_what_is_finished():
    Path("stacks/c.tif").write_text("broken")
    with pytest.raises(volnet.InputError, match="1 of 3 inputs failed"):
        predict()
    assert_table_of("out/*.tif")
    volnet.write_volume("stacks/c.tif", tissue((9, 20, 24), 2), voxel_size=(20, 10, 10), overwrite=True)
    assert [each["status"] for each in predict()["inputs"]] == ["skipped", "skipped", "done"]
    assert_table_of("out/*.tif")


def test_the_last_shard_writes_it():
    predict(dry_run=True)
    predict(shard="1/2")
    assert not Path("table.csv").exists()
    predict(shard="0/2")
    assert_table_of("out/*.tif")
