"""Read the text files of ZNN: nets, configs and data sets."""
