"""Vector kernels for a net's layers."""
