"""Ready specs, found by name."""
