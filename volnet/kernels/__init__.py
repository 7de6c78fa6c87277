"""Compiled loops. They know arrays and addresses, and nothing of files, specs or PyTorch."""
