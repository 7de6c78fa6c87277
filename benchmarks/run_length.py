"""Check `volnet evaluate --skeletons` against the Allen Institute's segmentation-skeleton-metrics.

    pip install -r benchmarks/requirements-run-length.txt
    python benchmarks/run_length.py

Random trees are cut into segments, and some large ones are merged. The peer forgives a merger of up to 50
nodes, and follows only one connected run of a segment, so the cases have neither. It divides by the length of
all runs, and volnet by that of the skeletons, so its figure is scaled by their ratio.
"""

import tempfile
from pathlib import Path

import numpy as np
from segmentation_skeleton_metrics.datamodules.graph_classes import LabeledGraph
from segmentation_skeleton_metrics.skeleton_metrics import (
    ERLMetric,
    MergedEdgePercentMetric,
    SplitCountMetric,
)

import volnet

SIZE, TREES, NODES = (30, 6, 8), 8, 600


def case(seed, folder):
    """Labels, and the peer's graphs of the skeletons that are written into the folder."""
    rng, labels, graphs = np.random.default_rng(seed), np.zeros((5, 5 * TREES, NODES), np.uint32), {}
    for tree in range(TREES):
        voxels = np.column_stack(
            [*(rng.integers(0, 5, (2, NODES)) + np.array([[0], [5 * tree]])), range(NODES)]
        )
        parents = np.maximum(np.arange(NODES) - rng.integers(1, 4, NODES), 0)
        ids = 1000 * (tree + 1) + np.arange(NODES)
        for node in np.flatnonzero(rng.random(NODES) > 0.015):
            ids[node] = ids[parents[node]]
        if tree % 2 and (sizes := np.bincount(ids)).max() > 50:
            ids[ids == sizes.argmax()] = 1
        labels[*voxels.T] = ids
        nodes = enumerate(zip((voxels + 0.5) * SIZE, parents + 1, strict=True), 1)
        lines = (f"{at} 0 {x} {y} {z} 1 {parent if at > 1 else -1}\n" for at, ((z, y, x), parent) in nodes)
        (folder / f"{tree}.swc").write_text("".join(lines))
        graphs[tree] = graph = LabeledGraph(SIZE[::-1])
        graph.add_edges_from(list(enumerate(parents))[1:])
        graph.set_voxels(voxels)
        graph.node_label = ids.astype(str).astype(object)
    return labels, graphs


for seed in range(5):
    with tempfile.TemporaryDirectory() as folder:
        labels, graphs = case(seed, Path(folder))
        ours = volnet.evaluate(labels, skeletons=folder, voxel_size=SIZE)
    MergedEdgePercentMetric(verbose=False).detect_label_intersections(graphs)
    squares = sum(ERLMetric.compute_graph_erl(each) * each.labeled_run_length for each in graphs.values())
    theirs = squares / sum(each.cable_length(set(each)) for each in graphs.values())
    splits = SplitCountMetric(verbose=False)(graphs).to_numpy().sum()
    print(f"{ours['run_length_nm']:.4f} nm and {ours['skeleton_splits']} splits; {theirs:.4f} and {splits}")
    assert np.isclose(ours["run_length_nm"], theirs, 1e-9) and ours["skeleton_splits"] == splits
    assert ours["skeleton_mergers"] == 1
