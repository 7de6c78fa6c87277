"""Self-training: a 2D net learns a few painted sections, and labels a volume for the 3D net to learn from."""
