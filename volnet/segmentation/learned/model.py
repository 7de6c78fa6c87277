"""The merging model: a logistic regression on the features of a contact. It holds only names and numbers.

It is an attribute of a model's output, and so of every prediction. Its version also stands for the features
and the phases, since weights mean nothing with others.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from volnet.files.records import RecordFormat

ATTRIBUTE = "merging"
THRESHOLD = 0.45  # a probability, so no small volume has to choose it. On held-out tissue, 0.5 split more
FORMAT = RecordFormat(1, "Predict again, or leave out --learned.")
FEATURES = (
    *("mean", "mean_odds", "peak_odds", "edges", "mean_by_size", "favour"),
    *(f"{side}_{name}" for side in ("small", "large") for name in ("size", "share", "thickness")),
    *(f"{side}_{name}" for side in ("small", "large") for name in ("rival", "rest", "pull")),
    *("elongation", "depth", "parallel", "tip_distance", "tip_in_line", "centre_distance", "centre_in_line"),
)


def log(x: np.ndarray) -> np.ndarray:
    """To 2e-4, by operations that every processor rounds alike. NumPy's own differs with the vector width."""
    fraction, exponent = np.frexp(x)
    s = (fraction - 1) / (fraction + 1)
    return exponent * 0.6931471805599453 + s * (2 + s * s * (2 / 3 + s * s * 0.4))


_HALFWAY = np.arange(0.5, 255)
_ODDS_BETWEEN_LEVELS = log(_HALFWAY / (255 - _HALFWAY))


@dataclass(frozen=True)
class MergingModel:
    """`terms` has each feature's weight, and the least and greatest value that fitting saw.

    Features are clipped to those, so the far larger segments of a large volume count as the largest seen.
    """

    bias: float
    terms: tuple[tuple[float, float, float], ...]

    def levels(self, features: Mapping[str, np.ndarray]) -> np.ndarray:
        """For each contact, the probability that its segments are one object, in 255ths."""
        terms = zip(FEATURES, self.terms, strict=True)
        odds = sum(weight * features[name].clip(low, high) for name, (weight, low, high) in terms) + self.bias
        return np.searchsorted(_ODDS_BETWEEN_LEVELS, np.asarray(odds))

    def record(self) -> dict[str, Any]:
        terms = {name: list(term) for name, term in zip(FEATURES, self.terms, strict=True)}
        return {"version": FORMAT.version, "bias": self.bias, "terms": terms}

    @classmethod
    def read(cls, stored: Any, name: str) -> "MergingModel":
        """From the `record` that the volume `name` holds."""

        def parse(fields: Mapping[str, Any]) -> "MergingModel":
            bias, terms = float(fields["bias"]), [map(float, fields["terms"][each]) for each in FEATURES]
            model = cls(bias, tuple((weight, low, high) for weight, low, high in terms))
            if not math.isfinite(bias + sum(weight * (high - low) for weight, low, high in model.terms)):
                raise ValueError
            return model

        return FORMAT.read(stored, f"The merging model of {name}", parse)
