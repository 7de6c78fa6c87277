"""Files on disk: atomic writes, locks, versioned records, and what an output may replace."""
