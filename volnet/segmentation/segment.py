from volnet.commands.segment import segment  # noqa: F401
