"""Fit the merging model to contacts whose answers are known."""

from collections.abc import Mapping

import numpy as np
from scipy.special import expit

from volnet.segmentation.learned.model import FEATURES, MergingModel

_RIDGE = 0.01  # on the weights of standardised features, against the mean loss
_MOST_STEPS = 25


def fit_model(features: Mapping[str, np.ndarray], same: np.ndarray, weights: np.ndarray) -> MergingModel:
    """By Newton's method. `same` is from 0 for two objects to 1 for one, and `weights` may have any scale."""
    values, shares = np.stack([features[name] for name in FEATURES], axis=1), weights / weights.sum()
    mean = shares @ values
    spread = np.sqrt(shares @ (values - mean) ** 2) + 1e-3
    design = np.column_stack([(values - mean) / spread, np.ones(len(values))])
    ridge, fitted = np.diag([_RIDGE] * len(FEATURES) + [1e-6]), np.zeros(len(FEATURES) + 1)
    for _ in range(_MOST_STEPS):
        found = expit(design @ fitted)
        curvature = (design.T * (shares * found * (1 - found))) @ design + ridge
        fitted += (step := np.linalg.solve(curvature, design.T @ (shares * (same - found)) - ridge @ fitted))
        if abs(step).max() < 1e-6:
            break
    slopes = fitted[:-1] / spread
    terms = np.stack([slopes, values.min(axis=0), values.max(axis=0)], axis=1).round(4)
    return MergingModel(round(float(fitted[-1] - slopes @ mean), 4), tuple(map(tuple, terms.tolist())))
