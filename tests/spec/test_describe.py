import json
import re

import numpy as np
import pytest

from volnet import write_volume


def test_a_spec_as_a_table_and_as_json(cli):
    facts = json.loads(cli("describe", "n4", "--json", "--patch", "1,2,3").stdout)
    assert facts["nodes"]["input"]["shape"] == [1, 1, 96, 97]
    assert facts["nodes"]["b"] == {
        "shape": [48, 1, 84, 85],
        "dilation": [1, 2, 2],
        "parameters": 48 * 48 * 25 + 48,
        "steps": ["conv 1,5,5", "relu"],
    }
    assert facts["valid_patches"] == {"smallest": [1, 1, 1], "step": [1, 1, 1]}
    assert facts["operations_per_voxel"] == 2 * (facts["parameters"] - 4 * 48 - 200 - 2)

    text = cli("describe", "n4", "--patch", "1,2,3").stdout
    assert re.search(r"(?m)^b +48 x 1 x 84 x 85 +1,2,2 +57,648 +conv 1,5,5 > relu$", text)
    assert re.search(r"Field of view +1 x 95 x 95", text)
    assert re.search(r"Memory +[0-9.]+ MB", text)


def test_an_invalid_patch_names_the_nearest(cli):
    assert "1,8,8 and 1,16,16" in cli("describe", "rsunet", "--patch", "1,9,9", code=2).stderr


def test_names_stay_text_in_dot(cli, tmp_path):
    name = 'a"]; evil [label="\\N&amp;'
    edges = {"e": {"type": "conv", "from": "in", "to": name, "size": 3}}
    (tmp_path / "a.yaml").write_text(json.dumps({"network": {"nodes": {"in": {}, name: {}}, "edges": edges}}))
    lines = cli("describe", tmp_path / "a.yaml", "--dot").stdout.splitlines()
    assert lines[3] == r'  n1 [label="a\"]; evil [label=\"\\N&amp;amp;\n3 x 1 x 1 x 1"];'
    assert lines[4] == r'  n0 -> n1 [label="e\nconv 3,3,3", style=bold];'


def test_a_net_whose_output_is_not_a_volume(cli, tmp_path):
    edges = "{e: {type: reduce, from: a, to: b, axes: [z, y, x]}}"
    (tmp_path / "spec.txt").write_text(f"network: {{nodes: {{a, b}}, edges: {edges}}}")
    assert json.loads(cli("describe", tmp_path / "spec.txt", "--json").stdout)["valid_patches"] is None
    assert "Depends on the block" in cli("describe", tmp_path / "spec.txt").stdout


def test_volumes_go_their_own_way(cli, tmp_path):
    write_volume(tmp_path / "v.h5", np.zeros((2, 3, 4), np.uint8))
    assert json.loads(cli("describe", tmp_path / "v.h5", "--json").stdout)["shape"] == [2, 3, 4]
    assert "are for nets" in cli("describe", tmp_path / "v.h5", "--dot", code=2).stderr
    assert 'Did you mean "unet"?' in cli("describe", "unte", code=2).stderr


@pytest.mark.parametrize("kind", ["spec", "volume"])
def test_no_torch(imports_torch, tmp_path, kind):
    write_volume(tmp_path / "v.npy", np.zeros((2, 3, 4), np.uint8))
    assert not imports_torch("describe", "unet" if kind == "spec" else tmp_path / "v.npy")
