"""Kernels that find centre lines. They check nothing: their callers do."""
