"""Scores of labels and affinities against true labels."""
