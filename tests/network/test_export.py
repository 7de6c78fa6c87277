"""ONNX Runtime gives what PyTorch gives."""

import dataclasses
import json
import shutil
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from network.random_nets import named, net, random_graph, random_inputs

from volnet import export
from volnet.network.model import Model, read_model, write_model
from volnet.network.module import Network
from volnet.spec.load import Spec, load_spec


def exported(spec, folder, seed=0):
    network = Network(spec.graph, seed).eval()
    generator = torch.Generator().manual_seed(seed)
    for key, value in network.state_dict().items():
        if "/norm." in key and value.ndim:
            value.uniform_(0.5, 1.5, generator=generator)
    write_model(folder / "model", Model(spec, network.state_dict()))
    return network


def assert_same_results(spec, folder, inputs):
    network = exported(spec, folder)
    export(folder / "model", folder / "net.onnx")
    onnx.checker.check_model(folder / "net.onnx", full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "net.onnx", options)
    for given in inputs:
        expected = named(spec.graph, network(given))
        results = session.run(list(expected), {name: value.numpy() for name, value in given.items()})
        for ours, theirs in zip(results, expected.values(), strict=True):
            torch.testing.assert_close(
                torch.from_numpy(ours), theirs, rtol=0, atol=1e-4 * theirs.abs().max().item()
            )


# An export takes seconds. These have every type of edge, combination, norm and activation between them.
@pytest.mark.parametrize("seed", [208, 216, 219, 223, 226, 230, 237])
def test_random_graphs_at_two_sizes(tmp_path, seed):
    graph = random_graph(seed, local=False)
    inputs = [random_inputs(graph, (3, 4, 5)), random_inputs(graph, (7, 6, 9), batch=2)]
    assert_same_results(Spec("random", graph), tmp_path, inputs)


@pytest.mark.parametrize("name", ["unet", "vd2d3d"])
def test_shipped_specs(tmp_path, name):
    spec = load_spec(name)
    assert_same_results(spec, tmp_path, [random_inputs(spec.graph, (2, 8, 8))])


def test_shared_weights_arguments_and_a_spatial_concatenation(tmp_path):
    conv = {"type": "conv", "from": "a", "size": [1, 2, 4]}
    nodes = {"a": {}, "b": {"activation": {"type": "tanh", "args": [2, 3]}, "channels": 2}}
    nodes["c"] = {"combine": "concat", "axis": -1, "activation": {"type": "linear", "args": [2, 3]}}
    edges = {
        "one": {**conv, "to": "b", "repeat": [1, 2, 2]},
        "two": {**conv, "to": "c", "share": "one"},
        "row": {"type": "reduce", "from": "b", "to": "c", "axes": "c,y", "op": "min"},
    }
    assert_same_results(Spec("net", net(nodes, edges)), tmp_path, [{"a": torch.randn(2, 1, 3, 5, 7)}])


def test_nodes_named_like_operators_and_outputs_that_are_one_value(tmp_path):
    nodes = {"conv3d": {}, "x": {"activation": "relu", "channels": 2}, "y": {}, "relu": {}, "add": {}}
    edges = {"first": {"type": "conv", "from": "conv3d", "to": "x", "size": 2}}
    edges["second"] = {"type": "max_filter", "from": "x", "to": "y", "size": 2}
    edges |= {name: {"type": "identity", "from": "y", "to": name} for name in ("relu", "add")}
    assert_same_results(Spec("net", net(nodes, edges)), tmp_path, [{"conv3d": torch.randn(1, 1, 3, 5, 7)}])
    assert b".py" not in (tmp_path / "net.onnx").read_bytes()


def test_the_command_can_be_repeated(tmp_path, cli):
    spec, output = Spec("random", random_graph(1)), tmp_path / "new/net.onnx"
    exported(spec, tmp_path)
    cli("export", tmp_path / "model", output)
    first = output.read_bytes()
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(output).metadata_props}
    assert metadata["normalization"]["n0"]["method"] == "volume"
    assert "already" in cli("export", tmp_path / "model", output).stderr

    exported(spec, tmp_path, seed=1)
    assert "--overwrite" in cli("export", tmp_path / "model", output, code=2).stderr
    assert output.read_bytes() == first
    cli("export", tmp_path / "model", output, "--overwrite")
    assert output.read_bytes() != first
    assert "ends in .onnx" in cli("export", tmp_path / "model", tmp_path / "model/spec.yaml", code=2).stderr
    assert "Cannot write" in cli("export", tmp_path / "model", output / "below.onnx", code=2).stderr


def test_a_file_that_version_1_exported_counts_as_done_only_for_its_own_weights(tmp_path, cli):
    old, folder = (
        Path(__file__).parent / "version_1.onnx",
        Path(__file__).parents[1] / "compatibility/version_1/model",
    )
    output, model = Path(shutil.copy(old, tmp_path)), read_model(folder)
    assert "already" in cli("export", folder, output).stderr
    changes = [{"weights": {**model.weights, key: w + 1}} for key, w in model.weights.items() if w.ndim]
    for change in [*changes, {"voxel_size": (1, 1, 1)}]:
        write_model(tmp_path / "other", dataclasses.replace(model, **change))
        assert "--overwrite" in cli("export", tmp_path / "other", output, code=2).stderr
    assert output.read_bytes() == old.read_bytes()
    output.write_bytes(old.read_bytes()[:-9])
    assert "--overwrite" in cli("export", folder, output, code=2).stderr
