"""Timing the engines against plain PyTorch."""
