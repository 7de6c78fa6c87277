"""The tuned engine: a net's layers on the vector kernels, forward and backward."""

from volnet.spec import edges


def has_tuned_convolution(edge: edges.Edge) -> bool:
    """A subclass does not count, since it may compute something else."""
    plain = type(edge) is edges.Conv or (type(edge) is edges.ConvTranspose and edge.size == edge.stride)
    return plain and getattr(edge, "groups", 1) == 1


def has_tuned_maximum(edge: edges.Edge) -> bool:
    return type(edge) in (edges.MaxPool, edges.MaxFilter)
