"""Blocks never show in the result, whatever the net."""

import numpy as np
import pytest
from inference_samples import NEAREST, chain, conv, in_one_pass, infer, ramp, run, save_model, standard

import volnet
from volnet.volumes import open_volume

VALID_UNET = {"unet": {"widths": [3, 4], "padding": "valid"}}
POOLING = chain(conv(3), {"type": "max_pool", "size": 2}, conv(3), {"type": "conv_transpose", "size": 2})
SAME_UNET = {"unet": {"widths": [3, 4], "padding": "same"}}


def random_network(random):
    """A graph of every kind of local edge, with skips, and up to two inputs and two outputs."""
    nodes, edges = {"input": {"channels": int(random.integers(1, 3))}}, {}

    def sizes(most):
        return random.integers(1, most + 1, 3).tolist()

    def add(source, edge, **node):
        name = f"n{len(nodes)}"
        nodes[name] = node | ({"channels": 2, "activation": "tanh"} if "conv" in edge["type"] else {})
        edges[f"e{len(edges)}"] = {"from": source, "to": name, **edge}
        return name

    def padding():
        return str(random.choice(["valid", "same"]))

    def local(source):
        kind = random.choice(["conv", "conv", "max_filter"])
        return add(source, {"type": str(kind), "size": sizes(3), "dilation": sizes(2), "padding": padding()})

    def down(source, by):
        kinds = [{"type": "max_pool", "size": by}, {"type": "average_pool", "size": by}]
        return add(source, random.choice([*kinds, conv(3, stride=by, padding=padding())]))

    def up(source, by):
        wide = {"type": "conv_transpose", "size": [2 * n for n in by], "stride": by, "padding": padding()}
        kinds = [{"type": "upsample", "size": by, "mode": mode} for mode in ("nearest", "linear")]
        return add(source, random.choice([*kinds, {"type": "conv_transpose", "size": by}, wide]))

    def join(source, target, edge):
        edges[f"e{len(edges)}"] = {"from": source, "to": target, **edge}

    node = add("input", conv(sizes(3), padding=padding()))
    if random.random() < 0.4:
        nodes["second"] = {"channels": 1}
        join(local("second"), node, conv(sizes(4)))
    for _ in range(random.integers(1, 3)):
        by, step = sizes(3), random.choice(["local", "u", "u", "down"])
        if step == "u":
            below = add(up(local(down(node, by)), by), conv([n + 3 for n in by]))
            join(node, below, {"type": "crop"})
            node = below
        else:
            node = local(node) if step == "local" else down(node, sizes(2))
    add(node, conv(sizes(2), padding=padding()))
    if random.random() < 0.4:
        add(down(node, sizes(2)), conv(sizes(3)))
    return {"nodes": nodes, "edges": edges}


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_in_random_blocks_equal_one_pass(tmp_path, seed):
    random = np.random.default_rng(seed)
    net = save_model(tmp_path / "model", random_network(random), normalize="none")
    shape, graph = random.integers(1, 20, 3), net.graph
    images = {node: random.normal(size=(graph.nodes[node].channels, *shape)) for node in graph.inputs}
    images = {node: image.astype(np.float32) for node, image in images.items()}
    for node, image in images.items():
        np.save(tmp_path / f"{node}.npy", image)
    inputs = {node: tmp_path / f"{node}.npy" for node in graph.inputs}
    outputs = {node: tmp_path / f"{node}.npy" for node in graph.outputs}
    volnet.infer(
        tmp_path / "model", inputs, outputs, block=random.integers(3, 9, 3), engine="direct", axes="czyx"
    )
    for node, expected in in_one_pass(net, images, beyond=24).items():
        np.testing.assert_allclose(np.load(outputs[node]), expected, atol=2e-5)


@pytest.mark.parametrize(("network", "shape"), [(POOLING, (37, 101, 103)), (SAME_UNET, (11, 21, 23))])
def test_a_brightness_ramp_shows_no_seams_at_three_block_sizes(tmp_path, network, shape):
    np.save(tmp_path / "in.npy", image := ramp(shape))
    net = save_model(tmp_path / "model", network)
    whole = infer(tmp_path, "whole.npy", block=200)
    np.testing.assert_allclose(
        whole, in_one_pass(net, {"input": standard(image)[None]}, 12)["output"], atol=1e-5
    )
    for index, block in enumerate(np.array(shape) // [(1, 2, 2), (2, 1, 3), (3, 2, 1)]):
        np.testing.assert_allclose(infer(tmp_path, f"{index}.npy", block=block), whole, atol=1e-5)


def test_the_tuned_engine_agrees_in_blocks(tmp_path):
    np.save(tmp_path / "in.npy", ramp((9, 21, 23)))
    save_model(tmp_path / "model", SAME_UNET)
    tuned = infer(tmp_path, "tuned.npy", block=(9, 12, 8), engine="auto")
    np.testing.assert_allclose(tuned, infer(tmp_path, "direct.npy"), atol=1e-4)


def test_mirroring_is_znns_with_the_odd_voxel_after(tmp_path):
    np.save(tmp_path / "in.npy", image := ramp((5, 8, 9)))
    net = save_model(tmp_path / "model", chain(conv([2, 4, 3]), conv([1, 3, 3])))
    padded = np.pad(standard(image), [(0, 1), (2, 3), (2, 2)], "symmetric")
    np.testing.assert_allclose(infer(tmp_path, "out.npy", block=4), run(net, padded), atol=1e-5)


def test_a_volume_smaller_than_the_field_of_view_keeps_its_shape(tmp_path):
    np.save(tmp_path / "in.npy", image := ramp((5, 40, 40)))
    net = save_model(tmp_path / "model", chain(conv(3, dilation=[12, 1, 1])))
    padded = np.pad(standard(image), [(12, 12), (1, 1), (1, 1)], "symmetric")
    np.testing.assert_allclose(infer(tmp_path, "out.npy"), run(net, padded), atol=1e-5)


@pytest.mark.parametrize(
    ("network", "used", "corner"),
    [
        (VALID_UNET, (22, 24, 26), 8),
        (chain(conv([1, 4, 3]), {"type": "max_pool", "size": 2}, conv(2)), (22, 23, 26), (1, 2, 2)),
        (chain(conv(3), {"type": "crop", "offset": 2}), (23, 24, 27), 3),
    ],
    ids=["unet", "subsampling", "crop"],
)
def test_valid_edges_give_the_net_on_the_volume_as_it_is(tmp_path, network, used, corner):
    volnet.write_volume(tmp_path / "in.h5", image := ramp((23, 24, 27)), voxel_size=10, offset=(0, 100, 200))
    net = save_model(tmp_path / "model", network)
    expected = run(net, standard(image)[: used[0], : used[1], : used[2]])
    np.testing.assert_allclose(infer(tmp_path, "out.h5", "in.h5", edge="valid", block=4), expected, atol=1e-5)
    with open_volume(tmp_path / "out.h5") as output:
        assert output.info.offset == tuple(np.add((0, 100, 200), np.multiply(corner, 10)))


def test_valid_edges_leave_out_what_padding_touches(tmp_path):
    np.save(tmp_path / "in.npy", image := ramp((8, 9, 10)))
    net = save_model(tmp_path / "model", chain(conv(3, padding="same"), conv([1, 3, 5], padding="same")))
    expected = run(net, standard(image))[:, 1:-1, 2:-2, 3:-3]
    np.testing.assert_allclose(infer(tmp_path, "out.npy", edge="valid", block=3), expected, atol=1e-5)


@pytest.mark.parametrize("normalize", ["section", "volume", "range"])
@pytest.mark.parametrize("region", ["7:9,3:10,1:", "0:1,:,12:13", "17:,5:6,:"])
def test_a_region_is_a_crop_of_the_whole(tmp_path, normalize, region):
    np.save(tmp_path / "in.npy", ramp((19, 12, 13)))
    save_model(tmp_path / "model", POOLING, normalize=normalize, offsets=NEAREST)
    infer(tmp_path, "whole.npy")
    expected = volnet.read_volume(tmp_path / "whole.npy", region=region)
    np.testing.assert_allclose(infer(tmp_path, "part.npy", region=region, block=4), expected, atol=1e-5)


def test_a_coarser_second_input_is_read_on_its_own_grid(tmp_path):
    nodes = {
        "input": {"channels": 1},
        "coarse": {"channels": 1},
        "wide": {"channels": 2},
        "output": {"channels": 2},
    }
    edges = {
        "near": {"from": "input", "to": "output", **conv(3)},
        "far": {"from": "coarse", "to": "wide", **conv(5)},
        "up": {"from": "wide", "to": "output", "type": "upsample", "size": [1, 2, 2]},
    }
    net = save_model(tmp_path / "model", {"nodes": nodes, "edges": edges})
    images = {"input": ramp((7, 15, 18)), "coarse": ramp((7, 8, 9), seed=1)}
    names = {node: tmp_path / f"{node}.h5" for node in images}
    volnet.write_volume(names["input"], images["input"], voxel_size=(40, 4, 4))
    volnet.write_volume(names["coarse"], images["coarse"], voxel_size=(40, 8, 8))
    expected = in_one_pass(net, {node: standard(image)[None] for node, image in images.items()}, 4)["output"]
    volnet.infer(tmp_path / "model", names, tmp_path / "mirror.npy", block=4, engine="direct")
    np.testing.assert_allclose(np.load(tmp_path / "mirror.npy"), expected, atol=1e-5)
    volnet.infer(tmp_path / "model", names, tmp_path / "valid.npy", block=4, engine="direct", edge="valid")
    np.testing.assert_allclose(np.load(tmp_path / "valid.npy"), expected[:, 2:-2, 4:12, 4:14], atol=1e-5)
