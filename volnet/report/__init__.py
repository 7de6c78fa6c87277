"""Pages, pictures and the viewer."""
