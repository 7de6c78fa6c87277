"""To be deleted."""

from volnet.training.dataset import volume_names  # noqa: F401
