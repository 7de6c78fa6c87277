"""Learned merging: the stored `model`, its `features`, the `phases` that use it, and its `fitting`."""
