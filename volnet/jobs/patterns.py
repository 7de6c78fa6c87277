"""The volumes that a pattern such as `stacks/*.tif` or `a/*.h5:/raw@c=1` names, and what each is called."""

import contextlib
import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from volnet.errors import InputError
from volnet.volumes import AS_STATED, Name, parse_name
from volnet.volumes.formats import NO_FORMAT
from volnet.volumes.names import ENDING, enclosing_store, format_of_folder, format_of_suffix
from volnet.volumes.time_series import open_series

# What the system and volnet leave beside people's files. Hidden ones are left out too.
_CLUTTER = re.compile(r"thumbs\.db|desktop\.ini|volnet\.json|.*\.(volnet-)?partial", re.IGNORECASE)
_SIDE_FILE = re.compile(r"(.+?)(\.volnet\.json|\.json|\.size)")


def is_pattern(name: Name) -> bool:
    """Square brackets alone make no pattern, and a file of that very name is meant, whatever it holds."""
    parsed = parse_name(name)
    return not parsed.remote and bool(re.search("[*?]", parsed.location)) and not os.path.lexists(parsed.path)


def expand(names: Sequence[Name]) -> list[str]:
    """Each volume once, in the order given, and those of a pattern sorted."""
    found = [each for name in names for each in (_matches(name) if is_pattern(name) else [os.fspath(name)])]
    if len(found) > 1:  # a shell's own expansion brings the same clutter
        places = {parse_name(each).path for each in found}
        found = [each for each in found if not _is_clutter(parse_name(each).path, places)]
    return list(dict.fromkeys(found))


def stacks_in(name: Name) -> list[str]:
    """The volumes that a pattern or a plain folder holds, unless they can be the slices of one."""
    parsed = parse_name(name)
    is_store = parsed.format or enclosing_store(parsed.location) or format_of_folder(parsed.path)
    if is_pattern(name):
        found = _matches(name)
    elif parsed.remote or is_store or not parsed.path.is_dir():
        return []
    else:
        picks = _picks(parsed.text)
        paths = (path for path in sorted(parsed.path.iterdir()) if not path.name.startswith("."))
        found = [f"{path}{picks}" for path in paths if format_of_suffix(path.name)]
    # Most files decide, since a snapshot may lie among stacks, or a stack among its own slices.
    tried = found[:: len(found) // 5 + 1]
    return found if 2 * sum(map(_is_slice, tried)) < len(tried) else []


def _is_slice(name: str) -> bool:
    if not (format_of_suffix(parse_name(name).location) or NO_FORMAT).may_be_slice:
        return False
    with contextlib.suppress(InputError), open_series(name, AS_STATED.secondary()) as frames:
        return len(frames) == frames[0].info.shape[0] == 1
    return True  # whoever reads it will say what is wrong


def _picks(text: str) -> str:
    return "".join(re.findall(rf"(?:{ENDING})+\Z", text))


def _matches(pattern: Name) -> list[str]:
    name = parse_name(pattern)
    before = name.text[: name.text.index("://") + 3] if name.format else ""
    after = (f":{name.dataset}" if name.dataset else "") + _picks(name.text)
    # As for slices: square brackets stand for themselves if they can, and .TIF is .tif.
    for location in (name.location.replace("[", "[[]"), name.location):
        any_case = re.sub(
            r"\.\w+\Z", lambda end: "".join(f"[{c.lower()}{c.upper()}]" for c in end[0]), location
        )
        if paths := glob.glob(any_case, recursive=True):  # noqa: PTH207 - pathlib's takes no absolute pattern
            return [f"{before}{path}{after}" for path in sorted(paths)]
    raise InputError(f"{name} matches no file. Check the pattern, and the folder that the command runs in.")


def _is_clutter(path: Path, beside: set[Path]) -> bool:
    if path.name.startswith("._") or _CLUTTER.fullmatch(path.name):
        return True
    side = _SIDE_FILE.fullmatch(path.name)
    return side is not None and path.with_name(side[1]) in beside


def fields_of(name: Name) -> dict[str, object]:
    """`name` is the file's or the store's, without the endings of its format, and `folder` its folder's."""
    parsed = parse_name(name)
    store = enclosing_store(parsed.location)
    path = Path(store[1] if store else parsed.location)
    path = path if parsed.remote else Path(os.path.abspath(path))  # noqa: PTH100 - a link keeps its own name
    stem = path.name
    if format := format_of_suffix(stem):
        stem = stem[: -max(len(end) for end in format.suffixes if stem.lower().endswith(end))]
        stem = re.sub(r"(?i)\.ome\Z", "", stem)
    elif path.is_file():
        stem = path.stem
    return {"name": stem or path.name, "folder": path.parent.name}
