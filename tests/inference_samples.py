"""Small models and volumes for the tests of inference, and what a net gives without any blocks."""

import json

import numpy as np
import torch
from scipy import ndimage

import volnet
from volnet.geometry import Box
from volnet.inference.predict import Predictor
from volnet.network.model import Model, write_model
from volnet.network.module import Network
from volnet.spec.load import parse_spec
from volnet.spec.normalization import Normalization

NEAREST = [[-1, 0, 0], [0, -1, 0], [0, 0, -1]]


def chain(*edges, channels=3, hidden=None, activation="sigmoid"):
    """The network section for edges in a row."""
    names = ["input", *(f"n{i}" for i in range(1, len(edges))), "output"]
    nodes = {name: {} for name in names} | {"input": {"channels": 1}}
    for name, edge in zip(names[1:], edges, strict=True):
        if edge["type"].startswith("conv"):
            nodes[name] = {"channels": 3, "activation": "tanh", **(hidden or {})}
    nodes["output"] = {"channels": channels, "activation": activation}
    links = {f"e{i}": {"from": names[i], "to": names[i + 1], **edge} for i, edge in enumerate(edges)}
    return {"nodes": nodes, "edges": links}


def conv(size=3, **options):
    return {"type": "conv", "size": size, **options}


def spec_of(network):
    return parse_spec(json.dumps({"network": network}))


def save_model(
    path, network, *, normalize="volume", offsets=None, voxel_size=None, seed=0, weights=None, **more
):
    """Write a model, and return its net in plain PyTorch. `offsets` are those of the first output."""
    spec = spec_of(network)
    net = Network(spec.graph, seed).eval()
    if weights:
        net.load_state_dict(net.state_dict() | weights)
    scaling = {node: Normalization.model_validate(normalize) for node in spec.graph.inputs}
    attrs = {spec.graph.outputs[0]: {"offsets": offsets, "threshold": 0.4}} if offsets else {}
    write_model(path, Model(spec, net.state_dict(), scaling, voxel_size, **({"outputs": attrs} | more)))
    return net


def save_membrane_finder(path, threshold=0.7, seed=0, **more):
    """A model whose affinities are low on the dark sheets of `tissue`, so that it finds many segments."""
    (key, weight), _ = sorted(
        Network(spec_of(net := chain(conv())).graph, seed).state_dict().items(),
        key=lambda each: -each[1].ndim,
    )
    stamp = {"offsets": NEAREST, "threshold": threshold, "favour_small": 0}
    save_model(path, net, weights={key: 0.1 + weight / 10}, outputs={"output": stamp}, **more)


def ramp(shape, seed=0):
    """Noise that brightens along every axis, so that statistics of a block differ from the volume's."""
    slope = sum(axis / size for axis, size in zip(np.indices(shape), shape, strict=True))
    return (50 * slope + np.random.default_rng(seed).integers(0, 100, shape)).astype(np.uint8)


def tissue(shape, seed=0):
    """Dark winding sheets in a bright, noisy volume, alike in every section."""
    random = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(random.standard_normal(shape), 3, mode="wrap")
    return (170 - 80 * np.exp(-((3 * field / field.std()) ** 2)) + random.normal(0, 6, shape)).astype(
        np.uint8
    )


def standard(image):
    return ((image - image.mean()) / image.std()).astype(np.float32)


def run(net, image):
    with torch.no_grad():
        return net(torch.from_numpy(image.copy())[None, None])[0].numpy()


def in_one_pass(net, images, beyond=40):
    """Every output over the first input, from one pass over `(c, z, y, x)` images mirrored far `beyond`."""
    patches, first = net.graph.patches, images[net.graph.inputs[0]].shape[1:]
    wanted = np.ceil(np.divide(first, np.array(patches.scale(net.graph.outputs[0]), float))).astype(int)
    margin = -(-np.array(beyond) // patches.step) * patches.step
    boxes = patches.place(Box.of(patches.round_up(wanted + 2 * margin), -margin))
    inputs = {}
    for node, image in images.items():
        box = boxes[node]
        widths = [(0, 0), *zip(np.negative(box.start), np.subtract(box.stop, image.shape[1:]), strict=True)]
        inputs[node] = torch.from_numpy(np.pad(image, widths, "symmetric"))[None]
    with torch.no_grad():
        outputs = net(inputs)
    outputs = outputs if isinstance(outputs, dict) else {net.graph.outputs[0]: outputs}
    kept = {node: patches.on_grid(Box.of(wanted), node).relative_to(boxes[node]) for node in outputs}
    return {node: value[0, :, *kept[node].slices].numpy() for node, value in outputs.items()}


def infer(folder, name, source="in.npy", **options):
    """Run the model that was saved in `folder`, in plain PyTorch unless told, and read the result."""
    volnet.infer(folder / "model", folder / source, folder / name, **({"engine": "direct"} | options))
    return volnet.read_volume(folder / name)


def interrupt_at_block(monkeypatch, number):
    """Press Ctrl-C as that block, counted from 1, begins. Returns the list of the blocks that have begun."""
    computed, compute = [], Predictor.compute

    def interrupted(*args):
        computed.append(args[1])
        if len(computed) == number:
            raise KeyboardInterrupt
        return compute(*args)

    monkeypatch.setattr(Predictor, "compute", interrupted)
    return computed
