"""The tuned engine: a net's layers on the vector kernels, forward and backward."""
