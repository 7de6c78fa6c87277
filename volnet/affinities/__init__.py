"""Affinities: their layouts, their targets from labels, and ZALIS."""
