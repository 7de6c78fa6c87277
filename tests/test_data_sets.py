"""Each public data set has an entry and a shipped spec, which trains on files laid out like its download."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import yaml
from PIL import Image

from volnet.spec.load import load_spec
from volnet.synthetic import generate_tissue

ENTRIES = {
    path.stem: yaml.safe_load(path.read_text(encoding="utf-8"))
    for path in sorted((Path(__file__).parents[1] / "data").glob("*.yaml"))
}


def write_fib25(raw, labels):
    Path("validation_sample/grayscale_maps").mkdir(parents=True)
    for z, section in enumerate(raw):
        Image.fromarray(section).save(f"validation_sample/grayscale_maps/iso.{3490 + z:05}.png")
    with h5py.File("validation_sample/groundtruth.h5", "w") as file:
        file["stack"], file["transforms"] = labels, np.zeros((5, 2), np.uint64)


def write_isbi2012(raw, labels):
    inside = (labels == np.roll(labels, 1, 1)) & (labels == np.roll(labels, 1, 2))
    tifffile.imwrite("train-volume.tif", raw)
    tifffile.imwrite("train-labels.tif", inside * np.uint8(255))


def write_cremi(raw, labels):
    for sample in "ABC":
        with h5py.File(f"sample_{sample}_padded_20160501.hdf", "w") as file:
            file["volumes/raw"] = np.pad(raw, [(1, 1), (3, 3), (5, 5)])
            file["volumes/labels/neuron_ids"] = labels.astype(np.uint64)
            file["volumes/labels/neuron_ids"].attrs["offset"] = (40.0, 12.0, 20.0)
            for name in ("volumes/raw", "volumes/labels/neuron_ids"):
                file[name].attrs["resolution"] = (40.0, 4.0, 4.0)


def write_snemi3d(raw, labels):
    tifffile.imwrite("train-input.tif", raw)
    tifffile.imwrite("train-labels.tif", labels.astype(np.uint16))


@pytest.mark.parametrize("name", ENTRIES)
def test_the_spec_trains_in_the_folder_of_the_download(cli, tmp_path, monkeypatch, name):
    entry = ENTRIES[name]
    assert all(entry[key] for key in ("source", "credit", "terms"))
    monkeypatch.chdir(tmp_path)
    spec = load_spec(name)
    first = spec.data.train[0]
    listed = [
        (str(tmp_path / part["raw"]), f"{tmp_path}/{part['labels']}") for part in entry["layout"].values()
    ]
    assert (first.raw, first.labels) in listed

    globals()[f"write_{name}"](*generate_tissue((8, 48, 56), 0))
    quick = "--steps", 1, "--engine", "direct", "--set", "train.patch=8,16,16", "--set", "data.holdout=0"
    # The same graph with few channels, since validation reads its whole context however small the patch is.
    levels = 1 + sum(edge.type == "max_pool" for edge in spec.graph.edges.values())
    cli("train", name, *quick, "--set", f"network.unet.widths={[2] * levels}")
    assert json.loads(cli("describe", f"runs/{name}", "--json").stdout)["voxel_size"] == entry["voxel_size"]
