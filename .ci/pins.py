"""Print a constraints file for the dependencies in pyproject.toml.

python .ci/pins.py installed > constraints.txt    the versions in this environment, with all they need
python .ci/pins.py oldest                         the declared lower bounds
"""

import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def declared(*, dev: bool) -> list[Requirement]:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if dev or name != "dev"]
    groups = [project["dependencies"], *extras]
    return [Requirement(line) for group in groups for line in group if not line.startswith("volnet")]


def oldest() -> dict[str, str]:
    return {each.name: bound.version for each in declared(dev=False) for bound in each.specifier}


def installed() -> dict[str, str]:
    todo, versions = declared(dev=True), {}
    while todo:
        wanted = todo.pop()
        name = canonicalize_name(wanted.name)
        if name in versions and not wanted.extras:
            continue
        versions[name] = metadata.version(name).split("+")[0]  # so that torch's pin fits any of its builds
        for needed in map(Requirement, metadata.requires(name) or []):
            if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ("", *wanted.extras)):
                todo.append(needed)
    return versions


if __name__ == "__main__":
    versions, title = {"installed": (installed, "tested"), "oldest": (oldest, "oldest")}[sys.argv[1]]
    pins = versions()
    print(f"# The {title} versions, on Python 3.11. pyproject.toml declares the open ranges.")
    print(*(f"{name}=={version}" for name, version in sorted(pins.items())), sep="\n")
