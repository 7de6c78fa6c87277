"""A package's test: what a model gives for small images, scaled as `infer` scales a clean one."""

from collections.abc import Sequence

import numpy as np
import torch

from volnet.inference.images.scaling import measure_scaling, read_normalized
from volnet.network.model import Model
from volnet.network.runtime import Runtime
from volnet.volumes import ArrayVolume


def run_example(model: Model, images: Sequence[np.ndarray]) -> list[np.ndarray]:
    """From each input's `(c, z, y, x)` to each output's, on the reference module."""
    graph, given = model.spec.graph, {}
    for node, image in zip(graph.inputs, images, strict=True):
        volume, stated = ArrayVolume(image), model.normalization[node].model_copy(update={"dtype": None})
        given[node] = torch.from_numpy(
            read_normalized(volume, measure_scaling(volume, stated), volume.info.box)
        )[None]
    with torch.inference_mode():
        found = model.network(Runtime("direct", "cpu"))(given)
    return [
        each[0].numpy()
        for each in ([found[n] for n in graph.outputs] if isinstance(found, dict) else [found])
    ]
