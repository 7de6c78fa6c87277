"""Moved to `volnet.files.atomic`."""

from volnet.files.atomic import move_file, saving, sync, write_json

__all__ = ["move_file", "saving", "sync", "write_json"]
