"""Kernels for the table of objects."""
