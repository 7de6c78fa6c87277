"""From affinities to labels."""
