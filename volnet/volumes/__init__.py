"""Volumes on disk, read and written by region."""
