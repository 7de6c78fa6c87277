"""A ZNN data set `.spec`: its samples, and how their images and labels are prepared."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from volnet.errors import InputError, did_you_mean
from volnet.spec.graph import Graph
from volnet.spec.znn.options import Options, read_ini

_METHODS = {"standard2d": "section", "standard3d": "volume", "symetric_rescale": "range", "none": "none"}
_AFFINITIES = ("affinity", "aff")
_LABEL_KINDS = ("binary_class", "one_class", *_AFFINITIES, "auto", "none")


class Dataset:
    """The samples that the `options` of `cfg` pick, if any. What cannot be carried over goes to `notes`."""

    def __init__(self, file: Path | None, cfg: Path, options: Options, net: Graph, notes: list[str]) -> None:
        self._graph, self._note, self._folders = net, notes.append, [cfg.parent, Path()]
        self._sections: dict[str, Options] = {}
        named = options.text("fdata_spec", "")
        self._path = path = file or (self._find(named) if named else None)
        if path and (file or os.path.isfile(path)):  # noqa: PTH113 - never raises
            self._sections, self._folders = read_ini(path), [cfg.parent, path.parent, Path()]
            if not self._samples():
                raise InputError(f'{path} has no "[sample1]" section. Name the .spec file of a ZNN data set.')
        else:
            problem = f"{path} does not exist" if path else 'the config has no "fdata_spec"'
            self._note(f"the samples: {problem}. Name the data set's .spec with --dataset")
        self._train, self._test = self._pick(options, "train_range"), self._pick(options, "test_range")
        picked = self._train + self._test + self._pick(options, "forward_range")
        self._preferred = picked or list(self._samples().values())

    def data(self) -> dict[str, Any]:
        """A spec's `data` section."""
        methods = {node: self._normalization(node) for node in self._graph.inputs}
        usual = methods[self._graph.inputs[0]]
        return {
            "normalize": usual,
            "normalize_inputs": {node: method for node, method in methods.items() if method != usual},
            "holdout": 0,
            "train": list(filter(None, map(self._source, self._train))),
            "validation": list(filter(None, map(self._source, self._test))),
        }

    def asks_for_affinities(self, node: str) -> bool:
        kinds = self._preparations(node, "label", _LABEL_KINDS)
        if "none" in kinds:
            self._note(f'"pp_types" none of "{node}": targets are always derived from labels')
        return bool(kinds) and kinds[0] in _AFFINITIES

    def list_unused(self) -> None:
        if crops := [each.name for each in self._sections.values() if each.switch("is_auto_crop", False)]:
            self._note(f'"is_auto_crop" of {", ".join(crops)}: an image and its labels need one shape')
        known = ("fnames", "fmasks", "pp_types", *map(str.lower, self._graph.nodes))
        for each in self._sections.values():
            if unknown := [key for key in each.unused() if key not in known]:
                self._note(f"{', '.join(unknown)} of [{each.name}]: the net has no use for it")

    def _find(self, name: str) -> Path:
        """ZNN's paths start from wherever it was run, so take the first folder that has the file."""
        paths = [os.path.normpath(folder.absolute() / os.path.expanduser(name)) for folder in self._folders]  # noqa: PTH111
        return Path(next(filter(os.path.exists, paths), paths[0]))

    def _samples(self) -> dict[int, Options]:
        matches = filter(None, (re.fullmatch("sample([0-9]{1,9})", name) for name in self._sections))
        return {int(match[1]): self._sections[match[0]] for match in matches}

    def _pick(self, options: Options, key: str) -> list[Options]:
        """The samples that a range such as `1,4-6` names."""
        picked: dict[int, Options] = {}
        for part in filter(None, "".join(options.text(key, "").split()).split(",")):
            if not (match := re.fullmatch("([0-9]{1,9})(?:-([0-9]{1,9}))?", part)):
                raise options.refusal(key, "Give sample numbers, as in 1,4-6.")
            wanted = range(int(match[1]), int(match[2] or match[1]) + 1)
            found = {number: sample for number, sample in self._samples().items() if number in wanted}
            if self._sections and len(found) < len(wanted):
                self._note(f'"{part}" of "{key}": {self._path} lacks some of these samples')
            picked |= found
        return list(picked.values())

    def _normalization(self, node: str) -> str:
        """The method of an input, as the first sample has it."""
        if not (kinds := self._preparations(node, "image", _METHODS)):
            self._note(f'the preprocessing of "{node}": no sample gives it, so standard2D is assumed')
            return "section"
        if others := ", ".join(kinds[1:]):
            self._note(f'"pp_types" {others} of "{node}": an input has only one, here {kinds[0]}')
        return _METHODS[kinds[0]]

    def _source(self, sample: Options) -> dict[str, Any] | None:
        """A sample as an entry of the `data` section, if it can be one."""
        inputs, outputs = self._graph.inputs, self._graph.outputs
        parts = {
            "raw": self._files(sample, "image", "fnames", inputs),
            "labels": self._files(sample, "label", "fnames", outputs),
            "mask": self._files(sample, "label", "fmasks", outputs),
        }
        if len(parts["raw"]) < len(inputs) or not parts["labels"]:
            self._note(f"[{sample.name}]: it lacks an image for each input, or labels")
            return None
        source: dict[str, Any] = {"zero": "background", "weight": 1}  # ZNN draws samples evenly
        for key, files in parts.items():
            if any(len(each) > 1 for each in files.values()):
                advice = "Join them with volnet convert --concat c"
                self._note(f"[{sample.name}]: it has a file per channel. {advice}")
                return None
            if names := {node: str(self._find(each[0])) for node, each in files.items()}:
                nodes = inputs if key == "raw" else outputs
                source[key] = names if nodes[1:] else names[nodes[0]]
        return source

    def _section(self, sample: Options, node: str, kind: str) -> Options | None:
        """The image or label section that a sample gives a node."""
        key = node.lower()
        if key not in sample and kind == "label" and len(self._graph.outputs) == 1:
            key = "output"
        if key not in sample:
            return None
        if (name := kind + sample.text(key)) not in self._sections:
            alike = [each for each in self._sections if each.startswith(kind)]
            raise sample.refusal(key, f"There is no [{name[:60]}]. {did_you_mean(name, alike)}")
        return self._sections[name]

    def _files(self, sample: Options, kind: str, key: str, nodes: tuple[str, ...]) -> dict[str, list[str]]:
        sections = {node: self._section(sample, node, kind) for node in nodes}
        files = {node: _items(section.text(key, "")) for node, section in sections.items() if section}
        return {node: names for node, names in files.items() if names}

    def _preparations(self, node: str, kind: str, valid: Collection[str]) -> list[str]:
        found = []
        for sample in self._preferred:
            if (section := self._section(sample, node, kind)) is not None:
                for word in _items(section.text("pp_types", "none" if kind == "image" else "auto").lower()):
                    if word not in valid:
                        raise section.refusal("pp_types", did_you_mean(word, sorted(valid)))
                    found.append(word)
        return list(dict.fromkeys(found))


def _items(text: str) -> list[str]:
    return [item.strip() for item in re.split(r"[,\n]", text) if item.strip()]
