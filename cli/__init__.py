"""The commands: options, progress bars and exit codes."""
