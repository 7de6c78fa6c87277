"""Kernels that make, smooth and simplify triangle meshes. They check nothing: their callers do."""
