"""The stacks that `--raw`, `--labels` and `--mask` name: one, several, or those of a pattern or a folder."""

import os
from collections.abc import Sequence
from pathlib import Path

from volnet.errors import InputError
from volnet.jobs.patterns import expand, stacks_in
from volnet.spec.training import Names
from volnet.training.data.project_labels import names_project
from volnet.training.options import SpecOptions, Volumes
from volnet.volumes import relative_name


def stack_names(
    options: SpecOptions, inputs: Sequence[str], outputs: Sequence[str]
) -> list[dict[str, Names]]:
    """For each stack, its "raw", "labels" and "mask", as far as they were given."""
    listed = {
        key: _names(given, nodes, f"--{key}")
        for key, nodes in (("raw", inputs), ("labels", outputs), ("mask", outputs))
        if (given := getattr(options, key))
    }
    count = len(listed.get("raw", [None]))
    for key, names in listed.items():
        if len(names) != count:
            raise InputError(
                f"--raw names {count} stack{'s' * (count > 1)}, and --{key} {len(names)}. "
                f"Give --{key} once for each, in the same order."
            )
        if count > max(len(options.raw), 1):
            _check_pairs(listed["raw"], names)
    return [{key: names[index] for key, names in listed.items()} for index in range(count)]


def _check_pairs(images: Sequence[Names], others: Sequence[Names]) -> None:
    """Patterns are paired in sorted order, so their files must be named alike, apart from a common part."""

    def own_parts(names: Sequence[Names]) -> list[str]:
        texts = list(map(str, names))
        both_ways = texts, [text[::-1] for text in texts]
        start, end = (len(os.path.commonprefix(each)) for each in both_ways)  # noqa: RUF071
        return [text[start : len(text) - end] for text in texts]

    for image, other, own, theirs in zip(images, others, own_parts(images), own_parts(others), strict=True):
        if own != theirs:
            raise InputError(
                f"That would pair {image} with {other}, whose names do not match. Rename the files, "
                "or give --raw and --labels once for each pair."
            )


def _names(given: Volumes, nodes: Sequence[str], flag: str) -> list[Names]:
    """Those of each stack."""
    if isinstance(given, tuple):
        pairs = [text.partition("=") for text in given]
        if not any(equals and node in nodes for node, equals, _ in pairs):  # a path may hold "=" too
            return [
                relative_name(each, Path.cwd())
                for name in given
                for each in ([name] if names_project(name) else expand(stacks_in(name)) or [name])
            ]
        given = {node: name for node, equals, name in pairs if equals}
        if len(given) < len(pairs):
            raise InputError(
                f"{flag} is given {len(pairs)} times. Write it as NODE=VOLUME, once for each of: "
                f'{", ".join(nodes)}. For several stacks of such a net, list them under "data" in a spec.'
            )
    return [{node: relative_name(name, Path.cwd()) for node, name in given.items()}]
