from volnet.affinities.stored import translated  # noqa: F401
