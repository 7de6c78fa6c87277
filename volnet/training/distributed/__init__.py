"""Training one net in several processes."""
