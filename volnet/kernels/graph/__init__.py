"""Kernels on the graph of voxels and on the graph of regions. They check nothing: their callers do."""
