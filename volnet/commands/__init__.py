"""One file for each command: its options, and the function that both the command line and Python call."""
