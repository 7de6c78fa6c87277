"""volnet against what ZNN itself computed."""

import math

import numpy as np
import pytest
import torch
from conftest import SHARED

from volnet import import_znn, load_model, read_volume, write_volume
from volnet.network.build import build_network
from volnet.network.module import block_means, layer_of, state_key
from volnet.network.runtime import Runtime
from volnet.network.znn import decode_filters
from volnet.spec.znn.translate import translate
from volnet.training.optimizers import build_optimizer, optimizer_state

ENGINES = [("direct", 1e-5), ("auto", 1e-4)]
OPS = sorted(path.stem for path in SHARED.glob("znn/cases/ops_*.npz"))
FORWARD = {
    "forward_srini2d_boundary": ("srini2d.znn", "srini2d_boundary.h5", "boundary.cfg"),
    "forward_n4_affinity": ("N4_A_even.znn", "n4_affinity.h5", "affinity.cfg"),
}


def group(case, prefix):
    return {key.removeprefix(prefix): case[key] for key in case if key.startswith(prefix)}


def parameters(case, *prefixes):
    """ZNN's filters and biases under some prefixes, as entries of a state dict."""
    arrays = {name: array for prefix in prefixes for name, array in group(case, prefix).items()}
    return {
        state_key(name, "weight" if array.ndim == 5 else "bias"): torch.from_numpy(
            (decode_filters(array) if array.ndim == 5 else array).copy()
        )
        for name, array in arrays.items()
    }


def run(network, case):
    outputs = network({name: torch.from_numpy(x)[None] for name, x in group(case, "input/").items()})
    outputs = outputs if isinstance(outputs, dict) else {network.graph.outputs[0]: outputs}
    return {name: output[0] for name, output in outputs.items()}


def assert_match(ours, theirs, tolerance):
    theirs = {name: torch.as_tensor(array) for name, array in theirs.items()}
    torch.testing.assert_close(dict(ours), theirs, atol=tolerance, rtol=0)


def test_every_case_is_found(shared):
    assert len(OPS) == 28


@pytest.mark.parametrize(("engine", "tolerance"), ENGINES)
@pytest.mark.parametrize("name", OPS)
def test_outputs_and_update_steps(shared, tmp_path, name, engine, tolerance):
    case = np.load(shared / "znn/cases" / f"{name}.npz")
    (tmp_path / "net.znn").write_text(str(case["net"]))
    spec = translate(tmp_path / "net.znn").spec
    graph = spec.graph
    sizes = {name: x.shape[1:] for name, x in group(case, "input/").items()}
    assert graph.patches.input_sizes(case["output_shape"].tolist()) == sizes

    network = build_network(graph, Runtime(engine, "cpu")).train(str(case["phase"]) == "train")
    network.load_state_dict(parameters(case, "filters/", "biases/", "loaded/filters/"))
    with torch.no_grad():
        assert_match(run(network, case), group(case, "output/"), tolerance)
    if not network.training:
        return

    rates = {"rate": "eta", "momentum": "momentum", "weight_decay": "weight_decay"}
    given = {ours: float(case[theirs]) for ours, theirs in rates.items() if theirs in case}
    optimizer = build_optimizer(network, spec.train.optimizer.model_copy(update=given))
    for step in ("step1/", "step2/"):
        optimizer.zero_grad()
        outputs, gradients = run(network, case), group(case, step + "grad/")
        loss = sum((outputs[node] * torch.from_numpy(gradient)).sum() for node, gradient in gradients.items())
        (loss / math.prod(case["output_shape"])).backward()
        optimizer.step()
        assert_match(network.state_dict(), parameters(case, step + "filters/", step + "biases/"), tolerance)
        assert_match(run(network, case), group(case, step + "output/"), tolerance)

        state, theirs = optimizer_state(optimizer, network), parameters(case, step + "momentum_vol/")
        ours = {key.removeprefix("velocity/"): value for key, value in state.items()}
        for key in [key for key, value in theirs.items() if value.ndim == 5]:
            # Of a repeated kernel's momentum, only the block means ever reach the weights.
            theirs[key] = block_means(theirs[key], graph.edges[layer_of(key)].repeat)
            if given.get("momentum") == 0:  # ZNN then leaves a filter's momentum unwritten
                del ours[key], theirs[key]
        assert_match(ours, theirs, tolerance)


@pytest.mark.parametrize(("engine", "tolerance"), ENGINES)
@pytest.mark.parametrize("name", FORWARD)
def test_checkpoints_as_they_stand(shared, tmp_path, name, engine, tolerance):
    case, (net, weights, _) = np.load(shared / "znn/cases" / f"{name}.npz"), FORWARD[name]
    import_znn(shared / "znn/nets" / net, tmp_path / "model", weights=shared / "znn/checkpoints" / weights)
    network = load_model(tmp_path / "model", engine=engine)
    assert network.graph.patches.field_of_view() == tuple(case["fov"])
    with torch.no_grad():
        assert_match(run(network, case), group(case, "output/"), tolerance)


@pytest.mark.parametrize(("engine", "tolerance"), ENGINES)
@pytest.mark.parametrize("name", FORWARD)
def test_infer_from_the_raw_image(shared, tmp_path, cli, name, engine, tolerance):
    """The config brings ZNN's preprocessing, mirroring and softmax."""
    znn, (net, weights, config) = shared / "znn", FORWARD[name]
    case = np.load(znn / "cases" / f"{name}.npz")
    files = ["--weights", znn / "checkpoints" / weights, "--config", znn / "configs" / config]
    cli(
        "import-znn",
        znn / "nets" / net,
        *files,
        "--dataset",
        znn / "configs/test.spec",
        "--out",
        tmp_path / "m",
    )
    write_volume(tmp_path / "raw.h5", case["raw"])
    cli("infer", tmp_path / "m", tmp_path / "raw.h5", tmp_path / "out.h5", "--engine", engine)
    expected = case["final/output"]
    if config == "affinity.cfg":  # the x, y and z edges that leave the volume are 0 in volnet
        expected[0, :, :, 0] = expected[1, :, 0] = expected[2, 0] = 0
    np.testing.assert_allclose(read_volume(tmp_path / "out.h5"), expected, atol=tolerance, rtol=0)


def test_the_diverged_checkpoint_is_refused_by_layer(shared, tmp_path, cli):
    znn = shared / "znn"
    weights = znn / "checkpoints/srini2d_diverged.h5"
    result = cli(
        "import-znn", znn / "nets/srini2d.znn", "--weights", weights, "--out", tmp_path / "m", code=2
    )
    assert "NaN or infinite values in conv1, conv2, conv3" in result.stderr
    assert not (tmp_path / "m").exists()
