"""A ZNN `.cfg` as the `data`, `target` and `train` sections of a spec."""

import os
import re
from pathlib import Path
from typing import Any

from volnet.affinities.layouts import DEFAULT_OFFSETS, ZNN_OFFSETS
from volnet.errors import InputError
from volnet.spec.document import Keys
from volnet.spec.graph import Graph
from volnet.spec.znn.dataset import Dataset
from volnet.spec.znn.options import Options, find_file, read_ini
from volnet.targets import Target
from volnet.targets.affinities import AffinityTarget
from volnet.targets.boundary import BoundaryTarget
from volnet.targets.interior import InteriorTarget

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
        self.malis = self._options.switch("is_malis", False)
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
        return self._options.translated(data, dict.fromkeys(data, "fdata_spec"))

    def train(self) -> Keys:
        options = self._options
        optimizer = {
            "type": "znn",
            "rate": options.number("eta", 1e-4),
            "momentum": options.number("momentum", 0),
            "weight_decay": options.number("weight_decay", 0),
        }
        schedule = {
            "decay": "exponential",
            "warmup": 0,
            "factor": options.number("anneal_factor", 1),
            "every": options.number("num_iter_per_annealing", 100),
        }
        train: dict[str, Any] = {
            "optimizer": options.translated(optimizer, {"rate": "eta"}),
            "schedule": options.translated(
                schedule, {"factor": "anneal_factor", "every": "num_iter_per_annealing"}
            ),
            "augment": options.switch("is_data_aug", False) and {"intensity": 0},
            "balance": self._balance(),
        }
        if "max_iter" in options:
            train["steps"] = options.number("max_iter", 0)
        if "train_outsz" in options:
            train["patch"] = options.size("train_outsz")
        if "margin" in options:
            train["margin"] = options.number("margin", 0)
        norm = options.choice("malis_norm_type", ("none", "frac", "num", "pair", "constrain"), "none")
        constrained = options.switch("is_constrained_malis", False)
        if self.malis:
            loss = self.losses[self._graph.outputs[0]].replace("softmax", "bce")
            train["zalis"] = {
                "constrained": constrained,
                "norm": norm.replace("constrain", "none"),
                "loss": loss,
            }
            if constrained:
                self._left_out.append("ZNN's variant of constrained MALIS: the textbook form takes its place")
        return options.translated(train, {"steps": "max_iter", "patch": "train_outsz"})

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

    def _target(self, node: str) -> Target:
        """ZNN derives affinities if either the config or the labels' section asks for them."""
        affinities = self._options.choice("out_type", ("boundary", "affinity", "aff")) != "boundary"
        affinities |= bool(self.dataset and self.dataset.asks_for_affinities(node, self._preferred))
        channels = self._graph.nodes[node].channels
        if channels not in ((3,) if affinities else (1, 2)):
            raise self._options.refusal(
                "out_type",
                f'The net\'s output "{node}" has {channels} channels, where affinities have 3 and a '
                "boundary map 1 or 2. Name the config that belongs to this net, or none.",
            )
        if affinities:
            return AffinityTarget(offsets=ZNN_OFFSETS)
        # A net that sees one section cannot tell where its objects end along z.
        views = (self._graph.patches.field_of_view(each, node) for each in self._graph.inputs)
        offsets = DEFAULT_OFFSETS if any(view and view[0] > 1 for view in views) else DEFAULT_OFFSETS[1:]
        return BoundaryTarget(offsets=offsets) if channels == 2 else InteriorTarget(offsets=offsets)

    def _loss(self, node: str) -> str:
        loss = _LOSSES[self._options.choice("cost_fn", _LOSSES, "auto")]
        if loss == "auto":
            loss = "bce" if self._graph.nodes[node].channels == 3 else "softmax"  # affinities, or a map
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
        mode = self._options.choice("rebalance_mode", ("global", "patch", "none"), older)
        return mode.replace("global", "overall")
