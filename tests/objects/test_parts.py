"""What the jobs on objects share: reading labels, bringing parts together, and a folder as the output."""

import functools

import numpy as np
import pytest
from scipy import ndimage

from volnet.errors import InputError
from volnet.files.recipe import Recipe
from volnet.jobs.folder_output import FolderOutput
from volnet.jobs.job import TemporaryJob
from volnet.jobs.runner import run_job
from volnet.jobs.tiling import Tiling
from volnet.objects.options import ObjectOptions
from volnet.objects.parts import PartFiles, Parts
from volnet.objects.source import open_objects, plan_block, read_objects
from volnet.volumes import ArrayVolume
from volnet.volumes.labels import LabelOptions
from volnet.volumes.labels.pieces import connected_pieces


def list_voxels(labels, folder, options, job):
    """A job that writes a file of each object's voxels."""

    def find(box, block):
        where = np.argwhere(block)
        order = block[block != 0].argsort(kind="stable")
        ids, counts = np.unique(block[block != 0], return_counts=True)
        return Parts(ids, {"voxels": where[order] + box.start, "size": counts}, {"voxels": counts})

    def files(_, parts):
        return [
            (f"{id}.txt", f"{own.arrays['size'].sum()} {sorted(own.arrays['voxels'].tolist())}".encode())
            for id, own in parts.objects()
        ]

    volume = open_objects(labels, options, job)
    recipe = Recipe("list", 1, {"labels": volume})
    details = {"names": r"\d+\.txt", "protected": [labels], "overwrite": options.overwrite}
    output = job.add(FolderOutput(job, folder, recipe=recipe, **details))
    if job.finished:
        return []
    tiling = Tiling(volume.info.box, plan_block(volume, options, job, lambda block: 1))
    parts = PartFiles(job, len(tiling))
    groups = parts.group_stages("Writing", 3, files, lambda _, each: output.write(each))
    return [parts.block_stage("Listing", tiling, volume.read, find), *groups]


@pytest.fixture
def listed(tmp_path):
    def run(labels=None, **given):
        if labels is not None:
            np.save(tmp_path / "labels.npy", labels)
        options = ObjectOptions.of(given)
        opener = functools.partial(list_voxels, tmp_path / "labels.npy", tmp_path / "out", options)
        run_job(opener, options.cluster)
        return {path.name: path.read_text() for path in (tmp_path / "out").glob("*.txt")}

    return run


def test_every_object_gets_all_its_parts(listed):
    ids = np.array([0, 0, 1, 7, 2**53 + 1, 2**63 + 5, 2**64 - 1], np.uint64)
    labels = np.random.default_rng(0).choice(ids, (5, 6, 7))
    labels[:3, :4, :4] = 0
    expected = {f"{id}.txt": f"{(labels == id).sum()} {np.argwhere(labels == id).tolist()}" for id in ids[2:]}
    assert listed(labels, block=(3, 4, 4)) == expected
    assert listed(overwrite=True) == expected
    assert listed(np.zeros((2, 3, 4), np.uint32), overwrite=True) == {}


def test_groups_come_in_order_and_cut_no_object():
    with TemporaryJob() as job:
        files, rng = PartFiles(job, 4), np.random.default_rng(1)
        blocks = [rng.permutation(50)[:count] + 1 for count in (30, 0, 45, 10)]
        for block, ids in enumerate(blocks):
            files.save(block, Parts(ids, {"block": np.full(len(ids), block)}))
        index = files.index(group_bytes=100)
        groups = [files.group(index, group) for group in range(index[-1, 0] + 1)]
    found = [(id, own.arrays["block"].tolist()) for group in groups for id, own in group.objects()]
    assert len(groups) == 7
    assert found == [
        (id, [b for b in range(4) if id in blocks[b]]) for id in np.unique(np.concatenate(blocks))
    ]


def test_a_folder_replaces_only_what_volnet_wrote(listed, tmp_path):
    labels = np.arange(4, dtype=np.uint32).reshape(1, 2, 2)
    listed(labels)
    (tmp_path / "out/notes.md").write_text("mine")
    with pytest.raises(InputError, match="another labels"):
        listed(labels * 2)
    assert sorted(listed(overwrite=True)) == ["2.txt", "4.txt", "6.txt"]
    assert (tmp_path / "out/notes.md").read_text() == "mine"
    (tmp_path / "out/2.txt").rename(tmp_path / "out/9.txt")
    with pytest.raises(InputError, match=r"did not write, such as 9\.txt"):
        listed(overwrite=True)
    (tmp_path / "out/9.txt").unlink()
    with pytest.raises(InputError, match="lost some of its files"):
        listed()


@pytest.mark.parametrize(
    ("dtype", "value", "options", "expected"),
    [
        ("uint8", 255, {}, [1, 2]),
        ("bool", 1, {}, [1, 2]),
        ("uint8", 7, {}, [7, 7]),
        ("uint32", 1, {}, [1, 1]),
        ("uint32", 1, {"foreground": 1}, [1, 2]),
        ("int32", -1, {}, [0, 0]),
        ("uint16", 7, {"per_section": True}, [7, 2_000_007]),
    ],
)
def test_a_mask_becomes_pieces_and_ids_stay(dtype, value, options, expected):
    stored = np.zeros((3, 4, 5), dtype)
    stored[0, 0, 0] = stored[2, 3, 4] = value
    ids = read_objects(ArrayVolume(stored), LabelOptions(**options)).read()
    assert [ids[0, 0, 0], ids[2, 3, 4]] == expected


@pytest.mark.parametrize("block", [(2, 3, 4), (5, 2, 9), None])
def test_the_pieces_of_a_mask_are_numbered_alike_in_any_chunks(block):
    mask = (np.random.default_rng(0).random((5, 8, 9)) < 0.25).astype(np.int16)
    mask[:2, :3, :4] = 0
    pieces = connected_pieces(ArrayVolume(mask), False, block=block)
    np.testing.assert_array_equal(pieces.read(), ndimage.label(mask)[0])
