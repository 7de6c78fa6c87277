"""What each output is trained towards: losses and their weights."""
