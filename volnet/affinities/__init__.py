"""Affinities: their layouts, their checks, their symmetries, and ZALIS."""
