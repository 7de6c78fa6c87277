"""Read the files of ZNN: nets, configs, data sets and checkpoints."""
