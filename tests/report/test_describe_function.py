"""`volnet.describe`"""

import json

import numpy as np

import volnet


def test_the_function_returns_what_json_prints(cli, tmp_path):
    volnet.write_volume(name := tmp_path / "a.npy", np.ones((2, 3, 4), np.uint8))
    assert volnet.describe(name, voxel_size=4) == json.loads(
        cli("describe", name, "--voxel-size", 4, "--json").stdout
    )
    assert volnet.describe("n4", patch=2) == json.loads(cli("describe", "n4", "--patch", 2, "--json").stdout)


def test_a_net_takes_no_options_for_volumes(cli):
    assert "are for volumes" in cli("describe", "n4", "--voxel-size", 4, code=2).stderr
