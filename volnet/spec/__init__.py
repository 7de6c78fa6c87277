"""Specs: from YAML to a checked graph with shapes."""
