"""How likely a split or a merger is to be wrong: a logistic regression for each, on any affinities.

`questions.py` has the features. `benchmarks/proofreading_weights.py` fitted the weights, on predictions for
the training volumes of FIB-25 and SNEMI3D and for gala's volume.
"""

from collections.abc import Mapping

import numpy as np
from scipy.special import expit

Features = dict[str, np.ndarray]

SPLIT = {
    "bias": 0.4,
    "mean": 3.41,
    "edges": -0.22,
    "small_size": -0.58,
    "small_surface": 0.06,
    "small_rest": -0.44,
    "large_size": 0.28,
    "large_surface": 0.08,
    "large_rest": -1.64,
}
MERGER = {
    "bias": -5.73,
    "mean": -2.18,
    "edges": -0.08,
    "small_size": -0.01,
    "large_size": 0.12,
    "small_part": 0.26,
    "large_part": -0.04,
    "own_mean": 0.68,
    "own_edges": -0.51,
    "own_size": 0.17,
}


def odds(probability: np.ndarray) -> np.ndarray:
    return np.log((probability + 0.01) / (1.01 - probability))


def probability(weights: Mapping[str, float], features: Features) -> np.ndarray:
    return expit(sum(weight * features.get(name, 1) for name, weight in weights.items()))
