"""Surfaces of objects: how labels become them, and their files."""
