"""A spec planned from the data and the minutes: what the data are, the net for that, and its text."""
