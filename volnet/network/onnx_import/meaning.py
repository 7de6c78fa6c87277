"""What an output's channels mean, and the last layers that turn them into one of volnet's targets."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from volnet.affinities.layouts import CLASSES, DEFAULT_OFFSETS, UNSTATED, ZNN_OFFSETS, Offsets
from volnet.errors import InputError
from volnet.network.onnx_import.layers import Layer, combined
from volnet.spec.functions import Activation
from volnet.spec.targets import parse_targets

_OPPOSITES = {"foreground": "background", "interior": "boundary", "boundary": "interior"}


@dataclass(frozen=True)
class Meaning:
    """As the options of `import-onnx` with these names."""

    activation: str | None = None
    target: tuple[str, ...] = ()
    layout: str | None = None
    offsets: Offsets | None = None


class Output(NamedTuple):
    layer: Layer
    stamp: dict[str, Any]
    target: dict[str, Any] | None = None


def interpreted(layer: Layer, meaning: Meaning, name: str, *, flat: bool) -> Output:
    """`name` starts a message. A `flat` net is 2D."""
    words, squashing = list(meaning.target), _squashing(layer)
    if meaning.activation in ("sigmoid", "softmax"):
        if squashing:
            raise InputError(f"{name} ends in a {squashing} already. Leave out --activation.")
        layer = layer.then(activation=Activation(type=meaning.activation))
    elif words and not squashing and not meaning.activation:
        raise InputError(
            f"{name} ends in neither a sigmoid nor a softmax. Give --activation sigmoid or softmax, "
            "whichever its loss applied in training, or none if its values are probabilities as they are."
        )
    if not words:
        return Output(layer, {"layout": UNSTATED})
    if words == ["classes"]:
        return Output(layer, {"layout": CLASSES}, {"type": "classes", "classes": list(range(layer.channels))})
    offsets = meaning.offsets or (
        ZNN_OFFSETS[: 3 - flat] if meaning.layout == "znn" else DEFAULT_OFFSETS[flat:]
    )
    roles = np.repeat(words, [len(offsets) if word == "affinities" else 1 for word in words])
    if len(roles) != layer.channels:
        raise InputError(
            f"{name} has {layer.channels} channel{'s' * (layer.channels > 1)}, and --target names "
            f"{len(roles)}. Give a word for each, as in background,foreground or boundary,other, and "
            "--offsets for each affinity."
        )

    def probability(role: str) -> tuple[np.ndarray, bool] | None:
        """The channels whose sum is a role's probability, or its complement."""
        for word in (role, _OPPOSITES[role]):
            if word in roles:
                return roles == word, word != role
        return None

    foreground, interior = probability("foreground"), probability("interior")
    target: dict[str, Any]
    if "affinities" in roles:
        rows = [
            (row, meaning.layout == "elf") for row in np.eye(len(roles), dtype=bool)[roles == "affinities"]
        ]
        target, result = {"type": "affinities", "offsets": offsets}, _mixed(layer, rows, name)
        if foreground:
            result = combined([result, _mixed(layer, [foreground], name)], "product")
    elif foreground and interior:
        target, result = (
            {"type": "objects", "rim": [0 if flat else 4, 4, 4]},
            _mixed(layer, [foreground, interior], name),
        )
    else:
        kind = "boundary" if "boundary" in roles and "interior" not in roles else "interior"
        row = probability(kind) or foreground
        assert row, "the options refuse a target of nothing but other channels"
        target, result = {"type": kind, "offsets": DEFAULT_OFFSETS[flat:]}, _mixed(layer, [row], name)
    stamp = parse_targets(target).stamp(result.channels)
    if not interior and "affinities" not in roles:  # a foreground alone does not show where objects touch
        stamp |= {"method": "components", "threshold": 0.5}
    return Output(result, stamp, target)


def _squashing(layer: Layer) -> str | None:
    kind = layer.activation.type if layer.activation else None
    return kind if kind in ("sigmoid", "softmax") else None


def _mixed(layer: Layer, rows: list[tuple[np.ndarray, bool]], name: str) -> Layer:
    """A channel for each sum or complement. Where it can, it ends in a sigmoid, as a loss prefers."""
    picks, complements = np.array([row for row, _ in rows], float), np.array([each for _, each in rows])
    signs, squashing = np.where(complements, -1.0, 1.0)[:, None], _squashing(layer)
    if np.array_equal(picks * signs, np.eye(layer.channels)):
        return layer
    if squashing != "softmax" and picks.sum(1).max() > 1:
        raise InputError(
            f"{name} does not end in a softmax, so channels cannot be added up. Give each word once."
        )
    if squashing == "sigmoid" or (squashing and layer.channels == 2 and picks.sum(1).max() == 1):
        matrix = (picks if squashing == "sigmoid" else 2 * picks - 1) * signs
        return layer.links[0].source.mapped(matrix).then(activation=Activation(type="sigmoid"))
    return layer.mapped(picks * signs, complements.astype(float))
