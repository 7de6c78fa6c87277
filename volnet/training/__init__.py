"""Training a net on labelled volumes."""
