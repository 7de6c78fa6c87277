"""The graph as a PyTorch module, its engines and the model folder."""
