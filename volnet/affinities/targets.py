from volnet.targets.codes import OTHER, UNKNOWN  # noqa
