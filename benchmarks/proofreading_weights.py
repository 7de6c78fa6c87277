"""Fit the weights in volnet/proofreading/doubts.py, on predictions for training volumes.

    python benchmarks/proofreading_weights.py FOLDER --case affinities.h5 'fib25.h5:/train/labels#120:170,:,:'

A question's target is the share of its stake that the true answer removes.
"""

import argparse
from pathlib import Path

import numpy as np
from proofreading import Case
from scipy import optimize, sparse
from scipy.special import expit, xlogy

from volnet.proofreading.graph import best_of
from volnet.proofreading.questions import Candidates, Ranking

STAKE_POWER, RIDGE = 0.75, 0.003
Examples = tuple[Candidates, np.ndarray]


def cost(voxels: sparse.csr_array) -> np.ndarray:
    """What each row, a segment's voxels by object, adds to VOI's sum, but for a constant."""
    sizes, own = voxels.sum(axis=1), voxels.tocsr(copy=True)
    own.data = xlogy(own.data, own.data)
    return (xlogy(sizes, sizes) - 2 * own.sum(axis=1)) / np.log(2)


def one_hot(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)


def examples(case: Case) -> tuple[Examples, Examples]:
    """Of splits and of mergers."""
    forest, count = case.project.forest, len(case.true_ids)
    ranking, fragments = Ranking(forest), np.arange(count)
    voxels = one_hot(forest.segments, fragments, (forest.id_count, count)) @ case.voxels
    borders = ranking.borders[:, ranking.borders[0] != 0]
    splits, (a, b) = ranking.splits(borders), borders[:2]
    true_ids = case.true_ids[best_of(forest.segments, forest.graph.sizes, forest.id_count)]
    joining = (cost(voxels[a]) + cost(voxels[b]) - cost(voxels[a] + voxels[b])) * (true_ids[a] == true_ids[b])

    linked, mergers = ranking.mergers(fragments[1:])
    largest, differs = fragments.tolist(), np.zeros(count, bool)
    for node in linked[np.argsort(forest.graph.tree.order[linked])]:
        ends = [node, forest.parent[node]]
        for side in (0, 1):
            while largest[ends[side]] != ends[side]:
                ends[side] = largest[ends[side]]
        small, large = sorted(ends, key=forest.graph.sizes.__getitem__)
        largest[small], differs[node] = large, not case.same(small, large)
    cut, down = np.flatnonzero(differs), one_hot(forest.parent[linked], linked, (count, count))
    below = step = one_hot(np.arange(len(cut)), cut, (len(cut), count))
    while (step := step @ down).nnz:
        below = below + step
    whole, part, parting = voxels[forest.segments[cut]], below @ case.voxels, np.zeros(count)
    parting[cut] = cost(whole) - cost(part) - cost(whole - part)
    return (splits, joining / splits.stake), (mergers, parting[linked] / mergers.stake)


def fit(found: list[Examples]) -> dict[str, float]:
    """Every case weighs the same."""
    names = list(found[0][0].features)
    values = np.concatenate([np.column_stack([each.features[name] for name in names]) for each, _ in found])
    targets = np.concatenate([shares for _, shares in found]).clip(0, 1)
    stakes = [each.stake**STAKE_POWER for each, _ in found]
    weights = np.concatenate([each / each.sum() for each in stakes])
    mean = np.average(values, axis=0, weights=weights)
    spread = np.sqrt(np.average((values - mean) ** 2, axis=0, weights=weights))
    design = np.column_stack([np.ones(len(values)), (values - mean) / spread])
    weights, ridge = weights / (weights @ targets), np.array([0] + [RIDGE] * len(names))

    def loss(fitted: np.ndarray) -> tuple[float, np.ndarray]:
        odds = design @ fitted
        value = weights @ (np.logaddexp(0, odds) - targets * odds) + ridge @ fitted**2 / 2
        return value, (weights * (expit(odds) - targets)) @ design + ridge * fitted

    bias, *slopes = optimize.minimize(loss, np.zeros(len(ridge)), jac=True, method="L-BFGS-B").x
    terms = np.array([bias - slopes / spread @ mean, *(slopes / spread)])
    return dict(zip(["bias", *names], terms.round(2).tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for a project")
    parser.add_argument("--case", nargs=2, action="append", required=True, metavar=("AFFINITIES", "TRUTH"))
    arguments = parser.parse_args()
    found = [examples(Case(arguments.folder / "fitting", *names)) for names in arguments.case]
    for name, each in zip(("SPLIT", "MERGER"), zip(*found, strict=True), strict=True):
        print(name, "=", fit(list(each)))


if __name__ == "__main__":
    main()
