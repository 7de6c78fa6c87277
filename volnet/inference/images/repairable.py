"""Which inputs are repaired. A recipe says so, and must not wait for what the repairs import."""

from volnet.inference.options import PredictionOptions
from volnet.network.model import Model
from volnet.spec.normalization import Normalization
from volnet.volumes import Volume
from volnet.volumes.cutting import read_samples
from volnet.volumes.kinds import likely_kind


def can_repair(volume: Volume, normalization: Normalization, *, first: bool) -> bool:
    """Further inputs are often predictions, whose flat parts and thin lines mean something."""
    if not normalization.repair or normalization.method == "none":
        return False
    if first or not normalization.measured:
        return first
    blocks = read_samples(volume)
    return likely_kind(volume.info, blocks) == "image" and any(((b < 0) | (b > 1)).any() for b in blocks)


def is_repaired(model: Model, node: str, volume: Volume, options: PredictionOptions) -> bool:
    if options.normalize == "none" or options.defects == "keep":
        return False
    asked = model.normalization[node].model_copy(update={"repair": options.defects == "repair"})
    return node in model.images or can_repair(volume, asked, first=node == model.spec.graph.inputs[0])
