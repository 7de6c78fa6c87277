"""A ZNN `.cfg` as the `data`, `target` and `train` sections of a spec."""

import os
import re
from pathlib import Path
from typing import Any

from volnet.errors import InputError
from volnet.spec.document import Keys
from volnet.spec.graph import Graph
from volnet.spec.znn.dataset import Dataset
from volnet.spec.znn.ini import find_file, read_ini
from volnet.spec.znn.options import Options

OFFSETS = [[0, 0, -1], [0, -1, 0], [-1, 0, 0]]  # ZNN's channels are x, y, z

_OUT_TYPES = {"boundary": "boundary", "affinity": "affinities", "aff": "affinities"}
_LOSSES = {
    "square_loss": "square",
    "square_square_loss": "square_square",
    "binomial_cross_entropy": "bce",
    "multinomial_cross_entropy": "softmax",
    "softmax_loss": "softmax",
    "auto": "auto",
}
_REASONS = {
    "the command line chooses these": (
        "fnet_spec num_threads dtype train_net_prefix train_conv_mode forward_conv_mode forward_net "
        "forward_outsz output_prefix is_train_optimize is_forward_optimize force_fft"
    ),
    "volnet logs, validates and saves in its own way": (
        "logging is_stdio is_debug is_check is_visual num_iter_per_show num_iter_per_test test_num "
        "num_iter_per_save"
    ),
}


class Config:
    """`graph` is the net as its file has it. What cannot be carried over is added to `left_out`."""

    def __init__(self, path: Path, dataset: Path | None, graph: Graph, left_out: list[str]) -> None:
        sections = read_ini(path)
        if "parameters" not in sections:
            raise InputError(
                f'{path} has no "[parameters]" section. Name the .cfg file that ZNN was run with.'
            )
        self._options, self._graph, self._left_out = sections.pop("parameters"), graph, left_out
        left_out += [f"[{section.name}]: ZNN reads only [parameters]" for section in sections.values()]
        self.dataset = self._open_dataset(path, dataset)
        self.edge = "mirror" if self._options.switch("is_bd_mirror", True) else "valid"
        self._samples = {key: self._pick(f"{key}_range") for key in ("train", "test", "forward")}
        self._preferred = [sample for samples in self._samples.values() for sample in samples]
        if self.dataset and not self._preferred:
            self._preferred = list(self.dataset.samples.values())
        self._out_type = _OUT_TYPES[self._options.choice("out_type", _OUT_TYPES)]
        self.targets = {node: self._target(node) for node in graph.outputs}
        self.losses = {node: self._loss(node) for node in graph.outputs}

    def data(self) -> Keys:
        methods = {}
        for node in self._graph.inputs:
            methods[node] = self.dataset and self.dataset.normalization(node, self._preferred)
            if not methods[node]:
                methods[node] = "section"
                self._left_out.append(
                    f'the preprocessing of "{node}": no sample gives it, so standard2D is assumed'
                )
        usual = methods[self._graph.inputs[0]]
        data: dict[str, Any] = {"normalize": usual, "holdout": 0}
        data["normalize_inputs"] = {node: method for node, method in methods.items() if method != usual}
        if self.dataset:
            data["train"] = self.dataset.sources(self._samples["train"])
            data["validation"] = self.dataset.sources(self._samples["test"])
        return self._keys({key: (value, "fdata_spec") for key, value in data.items()})

    def train(self) -> Keys:
        options = self._options
        optimizer = {
            "type": ("znn", "eta"),
            "rate": (options.number("eta", 1e-4), "eta"),
            "momentum": (options.number("momentum", 0), "momentum"),
            "weight_decay": (options.number("weight_decay", 0), "weight_decay"),
        }
        schedule = {
            "decay": ("exponential", "anneal_factor"),
            "warmup": (0, "anneal_factor"),
            "factor": (options.number("anneal_factor", 1), "anneal_factor"),
            "every": (options.number("num_iter_per_annealing", 100), "num_iter_per_annealing"),
        }
        train: dict[str, tuple[Any, str]] = {
            "optimizer": (self._keys(optimizer), "eta"),
            "schedule": (self._keys(schedule), "anneal_factor"),
            "augment": (options.switch("is_data_aug", False) and {"intensity": 0}, "is_data_aug"),
            "balance": (self._balance(), "rebalance_mode"),
        }
        if "max_iter" in options:
            train["steps"] = options.number("max_iter", 0), "max_iter"
        if "train_outsz" in options:
            train["patch"] = options.size("train_outsz"), "train_outsz"
        if "margin" in options:
            train["margin"] = options.number("margin", 0), "margin"
        norm = options.choice("malis_norm_type", ("none", "frac", "num", "pair", "constrain"), "none")
        constrained = options.switch("is_constrained_malis", False)
        if self.malis:
            loss = self.losses[self._graph.outputs[0]].replace("softmax", "bce")
            zalis = {"constrained": constrained, "norm": norm.replace("constrain", "none"), "loss": loss}
            train["zalis"] = zalis, "is_malis"
            if constrained:
                self._left_out.append("ZNN's variant of constrained MALIS: the textbook form takes its place")
        return self._keys(train)

    @property
    def malis(self) -> bool:
        return self._options.switch("is_malis", False)

    def list_unused(self) -> None:
        """Call this last."""
        unused = self._options.unused()
        for reason, keys in _REASONS.items():
            if named := [key for key in unused if key in keys.split()]:
                self._left_out.append(f"{', '.join(named)}: {reason}")
            unused = [key for key in unused if key not in named]
        if unused:
            self._left_out.append(f"{', '.join(unused)}: volnet has no such option")
        if self.dataset:
            self.dataset.list_unused()

    def _keys(self, entries: dict[str, tuple[Any, str]]) -> Keys:
        """Each entry is a value, and the option whose line it should be blamed on."""
        keys = Keys(self._options.where)
        for key, (value, option) in entries.items():
            keys.put(key, value, self._options.at(option))
        return keys

    def _open_dataset(self, config: Path, given: Path | None) -> Dataset | None:
        named = self._options.text("fdata_spec", "")
        path = given or (find_file(named, [config.parent, Path()]) if named else None)
        if path is None or not (given or os.path.isfile(path)):  # noqa: PTH113 - never raises
            problem = f"{path} does not exist" if path else 'the config has no "fdata_spec"'
            self._left_out.append(f"the samples: {problem}. Name the data set's .spec with --dataset")
            return None
        return Dataset(path, [config.parent, path.parent, Path()], self._graph, self._left_out)

    def _pick(self, key: str) -> list[Options]:
        """The samples that a range such as `1,4-6` names."""
        picked: dict[int, Options] = {}
        for part in filter(None, "".join(self._options.text(key, "").split()).split(",")):
            if not (match := re.fullmatch("([0-9]{1,9})(?:-([0-9]{1,9}))?", part)):
                raise self._options.refusal(key, "Give sample numbers, as in 1,4-6.")
            if self.dataset:
                wanted = range(int(match[1]), int(match[2] or match[1]) + 1)
                found = {
                    number: sample for number, sample in self.dataset.samples.items() if number in wanted
                }
                if len(found) < len(wanted):
                    self._left_out.append(
                        f'"{part}" of "{key}": {self.dataset.path} lacks some of these samples'
                    )
                picked |= found
        return list(picked.values())

    def _target(self, node: str) -> str:
        target = (self.dataset and self.dataset.target(node, self._preferred)) or self._out_type
        if self._out_type == "affinities":  # ZNN derives affinities whatever the labels' section says
            target = "affinities"
        channels = self._graph.nodes[node].channels
        if target != "affinities" and channels <= 2:
            return "boundary" if channels == 2 else "interior"
        if target != "affinities" or channels != 3:
            raise self._options.refusal(
                "out_type",
                f'The net\'s output "{node}" has {channels} channels, where affinities have 3 and a '
                "boundary map 1 or 2. Name the config that belongs to this net, or none.",
            )
        return target

    def _loss(self, node: str) -> str:
        loss = _LOSSES[self._options.choice("cost_fn", _LOSSES, "auto")]
        if loss == "auto":
            loss = "bce" if self.targets[node] == "affinities" else "softmax"
        if loss == "softmax" and self._graph.nodes[node].channels == 1:
            self._left_out.append(f'the softmax after "{node}": over one channel it would always give 1')
            loss = "bce"
        if loss == "bce" and self._graph.squashing(node) != "sigmoid":
            self._left_out.append(
                f'cross-entropy for "{node}": it has no sigmoid, so it takes the square loss'
            )
            loss = "square"
        return loss

    def _balance(self) -> str:
        overall, patch = (self._options.switch(key, False) for key in ("is_rebalance", "is_patch_rebalance"))
        older = "patch" if patch else "global" if overall else "none"
        return self._options.choice("rebalance_mode", ("global", "patch", "none"), older).replace(
            "global", "overall"
        )
