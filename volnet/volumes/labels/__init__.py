"""The one gate for labels and masks: each is read as it was meant, or refused with its cause."""

from volnet.volumes.labels.gate import LabelOptions, Labels, read_labels, read_segments
from volnet.volumes.labels.values import as_labels, as_mask

__all__ = ["LabelOptions", "Labels", "as_labels", "as_mask", "read_labels", "read_segments"]
