"""The INI files of ZNN's Python front end: `.cfg` and the data set's `.spec`."""

import configparser
import os
import re
from pathlib import Path

from volnet.errors import InputError
from volnet.spec.text import read_text
from volnet.spec.znn.options import Options


def read_ini(path: Path) -> dict[str, Options]:
    """The sections by name. Names and keys are in lower case."""
    text = read_text(path)
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
    try:
        parser.read_string(text)
    except (configparser.DuplicateOptionError, configparser.DuplicateSectionError) as error:
        name = getattr(error, "option", error.section)
        raise InputError(f'{path}:{error.lineno}: "{name}" is given twice. Remove one.') from None
    except configparser.ParsingError as error:
        line = getattr(error, "lineno", None) or error.errors[0][0]
        raise InputError(f'{path}:{line}: Expected "[section]", or "key = value" below one.') from None

    lines, section = dict[tuple[str, str], int](), ""
    for number, line_text in enumerate(text.split("\n"), 1):  # configparser keeps no lines
        header = re.match(r"\s*\[(.+)\]", line_text)
        section = header[1] if header else section
        lines.setdefault((section, "" if header else re.split("[=:]", line_text)[0].strip().lower()), number)
    sections = {}
    for name in parser.sections():
        start = lines.get((name, ""), 1)
        options = sections[name.strip().lower()] = Options("section", name, f"{path}:{start}")
        for key, value in parser.items(name):
            options.add(key, value, f"{path}:{lines.get((name, key), start)}")
    return sections


def find_file(name: str, folders: list[Path]) -> Path:
    """ZNN's paths start from wherever it was run, so take the first folder that has the file."""
    paths = [Path(os.path.normpath(folder.absolute() / os.path.expanduser(name))) for folder in folders]  # noqa: PTH111
    return next(filter(os.path.exists, paths), paths[0])
