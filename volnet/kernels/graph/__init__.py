"""Kernels on the voxel graph: union-find, sorting, segmentation and counting."""
