"""A table with a row for each object: its size, place, shape and intensities."""
