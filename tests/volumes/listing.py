from pathlib import Path


def entries(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())
