"""Sizes, regions, amounts of memory and the cache folder."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from volnet import machine
from volnet.errors import InputError
from volnet.geometry import Box, parse_region, parse_triple

corners = st.tuples(*[st.integers(0, 6)] * 3)


@given(corners, corners, corners, corners)
def test_an_intersection_holds_the_voxels_of_both(start, shape, other_start, other_shape):
    first, second = Box.of(shape, start), Box.of(other_shape, other_start)
    counts = np.zeros((12, 12, 12))
    for box in (first, second):
        counts[box.slices] += 1
    both = first.intersect(second)
    assert both.size == (counts == 2).sum() == (counts[both.slices] == 2).sum()


@pytest.mark.parametrize("text", ["1,3,5", " 1, 3, 5", "[1,3,5]", "1x3x5", "1 3 5"])
def test_sizes_as_people_type_them(text):
    assert parse_triple(text) == (1, 3, 5)


@pytest.mark.parametrize("text", ["", "1,2", "1,2,3,4", "a", "1.5", "0", "1,-2,3"])
def test_what_is_no_size(text):
    with pytest.raises(InputError, match="z,y,x"):
        parse_triple(text)


def test_regions():
    assert parse_region("1:3, :4, 2:", (5, 6, 7)) == Box((1, 0, 2), (3, 4, 7))
    for text, cause in {"1:3,2:4": "not a region", "3:3,:,:": "empty", ":,:,:8": "outside"}.items():
        with pytest.raises(InputError, match=cause):
            parse_region(text, (5, 6, 7))


def test_amounts_of_memory():
    assert [machine.parse_bytes(text) for text in ("4G", "512mb", "1.5 GiB")] == [2**32, 2**29, 3 * 2**29]
    assert [machine.format_bytes(count) for count in (1023, 3 * 2**29)] == ["1023 bytes", "1.5 GB"]
    with pytest.raises(InputError, match="with a unit"):
        machine.parse_bytes("4")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {"job/memory.max": "1048576", "job/step/memory.max": "max", "job/cpu.max": "50000 100000"},
        ),
        (
            "4:memory:/job/step\n2:cpu,cpuacct:/job\n0::/",
            {
                "memory/job/memory.limit_in_bytes": "1048576",
                "cpu/job/cpu.cfs_quota_us": "50000",
                "cpu/job/cpu.cfs_period_us": "100000",
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_the_limits_of_a_container_or_batch_job_count(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_limits", machine._limits.__wrapped__)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    assert (machine.usable_cores(), machine.usable_memory()) == (1, 2**20)


@pytest.mark.parametrize(
    ("caches", "kilobytes"),
    [
        (["1 Data 48K 00,11", "1 Instruction 64K 00,11", "2 Unified 2048K 00,11", "3 Unified 32768K ff,ff"],
         (24, 1024, 2048)),
        (["1 Data 64K 1", "2 Unified 1024K 1", "3 Unified 32768K ffffffff,ffffffff"], (64, 1024, 1024)),
        (["1 Data", "2 Unified"], (32, 512, 2048)),
    ],
)  # fmt: skip
def test_a_thread_counts_on_its_share_of_each_cache(tmp_path, monkeypatch, caches, kilobytes):
    for index, cache in enumerate(caches):
        (tmp_path / f"index{index}").mkdir()
        for name, text in zip(("level", "type", "size", "shared_cpu_map"), cache.split(), strict=False):
            (tmp_path / f"index{index}" / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CACHES", tmp_path)
    monkeypatch.setattr(machine.sys, "platform", "linux")
    assert machine.cache_sizes.__wrapped__() == tuple(size << 10 for size in kilobytes)


def test_the_caches_of_a_mac_are_those_of_its_fast_cores(monkeypatch):
    m1 = {"l1dcachesize": 128 << 10, "l2cachesize": 12 << 20, "cpusperl2": 4}
    monkeypatch.setattr(machine, "_sysctl", lambda name: m1.get(name.removeprefix("hw.perflevel0."), 0))
    monkeypatch.setattr(machine.sys, "platform", "darwin")
    assert machine.cache_sizes.__wrapped__() == (128 << 10, 3 << 20, 3 << 20)


def test_a_cache_that_cannot_be_written_moves_to_the_temporary_folder(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VOLNET_CACHE", str(tmp_path / "file/cache"))
    monkeypatch.setattr(machine.tempfile, "tempdir", str(tmp_path))
    folder = machine.cache_folder.__wrapped__()
    assert folder.is_dir() and folder.parent == tmp_path
