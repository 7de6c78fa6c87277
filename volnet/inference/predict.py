"""Predict into arrays, with a net that is already in memory."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from volnet.geometry import Box
from volnet.inference.costs import default_memory, plan_memory
from volnet.inference.images.scaling import Scaling
from volnet.inference.layout import Layout, regrid
from volnet.inference.plan import best_plan
from volnet.inference.predictor import Predictor
from volnet.jobs.executors.local import run_stage
from volnet.jobs.stages import block_stage
from volnet.network.module import Network
from volnet.progress import Progress, silent
from volnet.volumes import Volume


def predict(
    network: Network,
    volumes: Mapping[str, Volume],
    scalings: Mapping[str, Scaling],
    *,
    region: Box | None = None,
    memory: int | None = None,
    progress: Progress = silent,
) -> dict[str, np.ndarray]:
    """Each output as float32 `(c, z, y, x)`, over the voxels that `region` of the first input touches.

    All volumes start at one point. Context comes from outside the region, and is mirrored beyond a volume.
    Affinities that leave the volume are not zeroed.
    """
    graph = network.graph
    boxes = {node: Box.of(volumes[node].info.shape) for node in graph.inputs}
    first = graph.inputs[0]
    layout = Layout(graph, boxes, regrid(graph, region or boxes[first], first, graph.outputs[0]))
    needs = functools.partial(plan_memory, network, layout, graph.outputs)
    plan = best_plan(layout, memory or default_memory(network), needs)
    predictor = Predictor(network, layout, volumes, scalings, graph.outputs, plan)
    whole = {node: layout.share(layout.region, node) for node in graph.outputs}
    results = {
        node: np.empty((graph.nodes[node].channels, *box.shape), np.float32) for node, box in whole.items()
    }

    def write(box: Box, computed: Mapping[str, Callable[[], np.ndarray]]) -> None:
        for node, fetch in computed.items():
            results[node][:, *layout.share(box, node).relative_to(whole[node]).slices] = fetch()

    steps: dict[str, Any] = {"read": predictor.read, "compute": predictor.compute, "write": write}
    stage = block_stage("predict", "Predicting", plan.tiling, **steps)
    training = network.training
    try:
        network.eval()
        run_stage(stage, progress)
    finally:
        network.train(training)
    return results
