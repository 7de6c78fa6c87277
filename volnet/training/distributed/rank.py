"""To be deleted."""

Rank = object
