"""A ZNN data set `.spec`: its samples, and how their images and labels are prepared."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from volnet.errors import InputError, did_you_mean
from volnet.spec.graph import Graph
from volnet.spec.znn.options import Options, find_file, read_ini

_METHODS = {"standard2d": "section", "standard3d": "volume", "symetric_rescale": "range", "none": "none"}
_AFFINITIES = ("affinity", "aff")
_LABEL_KINDS = ("binary_class", "one_class", *_AFFINITIES, "auto", "none")


class Dataset:
    def __init__(self, path: Path, folders: list[Path], graph: Graph, left_out: list[str]) -> None:
        self.path, self._folders, self._graph, self._left_out = path, folders, graph, left_out
        self._sections = read_ini(path)
        matches = [(re.fullmatch("sample([0-9]{1,9})", name), each) for name, each in self._sections.items()]
        self.samples = {int(match[1]): sample for match, sample in matches if match}
        if not self.samples:
            raise InputError(f'{path} has no "[sample1]" section. Name the .spec file of a ZNN data set.')

    def normalization(self, node: str, samples: list[Options]) -> str | None:
        """The method of an input, as the first of these samples has it."""
        kinds = self._preparations(node, "image", samples, _METHODS)
        if len(kinds) > 1:
            self._left_out.append(
                f'"pp_types" {", ".join(kinds[1:])} of "{node}": an input has only one, here {kinds[0]}'
            )
        return _METHODS[kinds[0]] if kinds else None

    def asks_for_affinities(self, node: str, samples: list[Options]) -> bool:
        kinds = self._preparations(node, "label", samples, _LABEL_KINDS)
        if "none" in kinds:
            self._left_out.append(f'"pp_types" none of "{node}": targets are always derived from labels')
        return bool(kinds) and kinds[0] in _AFFINITIES

    def sources(self, samples: list[Options]) -> list[dict[str, Any]]:
        """The samples as entries of a spec's `data` section."""
        sources = []
        for sample in samples:
            raw = self._files(sample, "image", "fnames", self._graph.inputs)
            labels = self._files(sample, "label", "fnames", self._graph.outputs)
            masks = self._files(sample, "label", "fmasks", self._graph.outputs)
            if len(raw) < len(self._graph.inputs) or not labels:
                self._left_out.append(f"[{sample.name}]: it lacks an image for each input, or labels")
            elif any(len(files) > 1 for part in (raw, labels, masks) for files in part.values()):
                self._left_out.append(
                    f"[{sample.name}]: it has a file per channel. Join them with volnet convert --concat c"
                )
            else:
                parts = {"raw": raw, "labels": labels, "mask": masks}
                named = {key: self._names(part, key) for key, part in parts.items() if part}
                sources.append(named | {"zero": "background", "weight": 1})  # ZNN draws samples evenly
        return sources

    def list_unused(self) -> None:
        crops = [each.name for each in self._sections.values() if each.switch("is_auto_crop", False)]
        if crops:
            self._left_out.append(
                f'"is_auto_crop" of {", ".join(crops)}: an image and its labels need one shape'
            )
        for each in self._sections.values():
            known = ("fnames", "fmasks", "pp_types", *map(str.lower, self._graph.nodes))
            if unknown := [key for key in each.unused() if key not in known]:
                self._left_out.append(f"{', '.join(unknown)} of [{each.name}]: the net has no use for it")

    def _names(self, files: dict[str, list[str]], key: str) -> str | dict[str, str]:
        names = {node: str(find_file(each[0], self._folders)) for node, each in files.items()}
        nodes = self._graph.inputs if key == "raw" else self._graph.outputs
        return names if nodes[1:] else names[nodes[0]]

    def _section(self, sample: Options, node: str, kind: str) -> Options | None:
        """The image or label section that a sample gives a node."""
        key = node.lower()
        if key not in sample and kind == "label" and len(self._graph.outputs) == 1:
            key = "output"
        if key not in sample:
            return None
        name = kind + sample.text(key)
        if name not in self._sections:
            alike = [each for each in self._sections if each.startswith(kind)]
            raise sample.refusal(key, f"There is no [{name[:60]}]. {did_you_mean(name, alike)}")
        return self._sections[name]

    def _files(self, sample: Options, kind: str, key: str, nodes: tuple[str, ...]) -> dict[str, list[str]]:
        sections = {node: self._section(sample, node, kind) for node in nodes}
        files = {node: _items(section.text(key, "")) for node, section in sections.items() if section}
        return {node: names for node, names in files.items() if names}

    def _preparations(
        self, node: str, kind: str, samples: list[Options], valid: Collection[str]
    ) -> list[str]:
        found = []
        for section in filter(None, (self._section(sample, node, kind) for sample in samples)):
            for word in _items(section.text("pp_types", "none" if kind == "image" else "auto").lower()):
                if word not in valid:
                    raise section.refusal("pp_types", did_you_mean(word, sorted(valid)))
                found.append(word)
        return list(dict.fromkeys(found))


def _items(text: str) -> list[str]:
    return [item.strip() for item in re.split(r"[,\n]", text) if item.strip()]
