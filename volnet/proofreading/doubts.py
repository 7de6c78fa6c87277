"""How likely a split or a merger is to be wrong: a logistic regression for each, on any affinities.

`questions.py` has the features. `benchmarks/proofreading_weights.py` fitted the weights, on predictions for
the training volumes of FIB-25 and SNEMI3D and for gala's volume.
"""

from collections.abc import Mapping

import numpy as np
from scipy.special import expit

Features = dict[str, np.ndarray]

SPLIT = {
    "bias": 2.02,
    "mean": 3.73,
    "edges": -0.35,
    "small_size": -0.37,
    "small_surface": -0.15,
    "small_rest": -0.17,
    "large_size": 0.38,
    "large_surface": -0.16,
    "large_rest": -2.25,
}
MERGER = {
    "bias": -6.89,
    "mean": -1.43,
    "edges": 0.4,
    "small_size": -0.07,
    "large_size": 0.04,
    "small_part": 0.33,
    "large_part": 0.21,
    "own_mean": 0.19,
    "own_edges": -0.95,
    "own_size": -0.17,
}


def odds(probability: np.ndarray) -> np.ndarray:
    return np.log((probability + 0.01) / (1.01 - probability))


def probability(weights: Mapping[str, float], features: Features) -> np.ndarray:
    return expit(sum(weight * features.get(name, 1) for name, weight in weights.items()))
