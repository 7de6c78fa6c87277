"""`--set key.key=value`: change one value of a spec before it is checked."""

from typing import Any

from volnet.errors import InputError
from volnet.spec.document import MOST_DEPTH, Keys, Reader


def apply_override(reader: Reader, root: Keys, override: str) -> Keys:
    """A copy of `root` with the change."""
    where = f"--set {override}"
    key, equals, text = override.partition("=")
    steps = key.strip().replace("[", ".").replace("]", "").split(".")
    if not equals or not all(steps) or len(steps) > MOST_DEPTH:
        raise InputError(f"{where}: Write key=value, as in --set train.steps=500.")
    return _changed(root, steps, reader.read(text, where, lines=False), where)


def _changed(old: Any, steps: list[str], value: Any, where: str) -> Any:
    """Containers are copied on the way down, since an alias may share them with other places."""
    if not steps:
        return value
    step, *rest = steps
    if isinstance(old, list):
        if step not in map(str, range(len(old) + 1)):
            raise InputError(
                f'{where}: "{step}" is not a place in a list. Give a number from 0 to {len(old)}.'
            )
        index = int(step)
        return [*old[:index], _changed([*old, None][index], rest, value, where), *old[index + 1 :]]
    if old is None and step == "0":
        return _changed([], steps, value, where)
    if old is not None and not isinstance(old, Keys):
        raise InputError(
            f'{where}: The spec has the short form "{old}" there, which has no key "{step}". '
            "Set the whole value, as in key={a: 1, b: 2}."
        )
    new = Keys(where) if old is None else old.copy()
    changed = _changed(new.get(step), rest, value, where)
    new.put(step, changed, new.places.get(step, where) if rest else where)
    return new
