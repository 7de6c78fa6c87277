"""A model made from ZNN's files, and the record by which a repeated import knows it."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import torch

from volnet.files.recipe import Recipe, Stamp, fingerprint
from volnet.network.model import Model, check_finite, pack_tensors, read_extra, write_model
from volnet.network.module import Network, block_means, state_key
from volnet.network.output import ModelOutput
from volnet.spec.dump import dump_spec
from volnet.spec.edges import Conv
from volnet.spec.znn.checkpoint import Arrays, read_checkpoint
from volnet.spec.znn.translate import Translation
from volnet.volumes import Name

MOMENTA, RECORD = "momenta.safetensors", "import.json"


class Import:
    """A translated net, whose weights are untrained until it is given a checkpoint."""

    def __init__(self, translation: Translation) -> None:
        self.translation, self.graph = translation, translation.spec.graph
        self.left_out = translation.net.left_out
        self.weights = Network(self.graph).state_dict()
        self.files: dict[str, bytes] = {}

    def load(self, path: Path) -> list[str]:
        """Take what fits from a checkpoint, and say how it differs from the net."""
        checkpoint = read_checkpoint(path, self.graph, self.translation.net)
        self.weights |= self._tensors(checkpoint.parameters, path)
        if checkpoint.momenta:
            self.files[MOMENTA] = pack_tensors(self._tensors(checkpoint.momenta, path))
        self.left_out += [f"{path}: {line}" for line in checkpoint.mismatches]
        if checkpoint.declined:
            self.left_out.append(f"the weights of {', '.join(checkpoint.declined)}: they start untrained")
        return checkpoint.mismatches

    def write(self, folder: Path, inputs: Iterable[Name | None], *, overwrite: bool) -> bool:
        """Whether the model was written, and was not there already."""
        spec, edge = self.translation.spec, self.translation.edge
        model = Model(spec, self.weights, outputs=self.translation.outputs, edge=edge)
        momenta = [hashlib.sha256(content).hexdigest() for content in self.files.values()]
        values = {"weights": model.digest(), "spec": dump_spec(spec), "edge": edge, "momenta": momenta}
        recipe = Recipe("import-znn", 1, values=values, version_1=fingerprint(*values.values()))
        record = json.dumps(vars(recipe.stamp) | {"left_out": self.left_out}, indent=2) + "\n"
        output = ModelOutput(
            folder, recipe, _stamp, overwrite=overwrite, inputs=inputs, extra_files=[MOMENTA, RECORD]
        )
        with output.hold():
            if not output.finished:
                write_model(folder, model, self.files | {RECORD: record.encode()})
        return not output.finished

    def _tensors(self, arrays: Arrays, path: Path) -> dict[str, torch.Tensor]:
        tensors = {}
        for (layer, part), array in arrays.items():
            tensor = torch.from_numpy(array)
            if part == "weight" and isinstance(edge := self.graph.edges[layer], Conv):
                tensor = block_means(tensor, edge.repeat)
            tensors[state_key(layer, part)] = tensor
        check_finite(tensors, path)
        return tensors


def _stamp(folder: Path) -> Stamp:
    record = json.loads(read_extra(folder, RECORD) or "{}")
    return Stamp(record.get("fingerprint", ""), record.get("parts", {}))
