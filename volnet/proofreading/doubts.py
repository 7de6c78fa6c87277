"""How likely a split or a merger is to be wrong: a logistic regression for each, on any affinities."""

from collections.abc import Mapping

import numpy as np
from scipy.special import expit

Features = dict[str, np.ndarray]

SPLIT = {"bias": 0.0, "mean": 2.0}
MERGER = {"bias": 0.0, "mean": -2.0}


def odds(probability: np.ndarray) -> np.ndarray:
    return np.log((probability + 0.01) / (1.01 - probability))


def probability(weights: Mapping[str, float], features: Features) -> np.ndarray:
    return expit(sum(weight * features.get(name, 1) for name, weight in weights.items()))
