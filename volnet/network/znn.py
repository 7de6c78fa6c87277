"""Make a model from ZNN's files."""

import hashlib
import json
import logging
import os
from pathlib import Path

import torch

from volnet.errors import InputError
from volnet.network.claim import claim_folder
from volnet.network.initialise import block_means
from volnet.network.manifest import is_model
from volnet.network.model import Model, check_finite, pack_tensors, read_extra, write_model
from volnet.network.module import Network, state_key
from volnet.spec.dump import dump_spec
from volnet.spec.edges import Conv
from volnet.spec.graph import Graph
from volnet.spec.znn.checkpoint import Arrays, read_checkpoint
from volnet.spec.znn.translate import translate
from volnet.volumes import fingerprint

MOMENTA, RECORD = "momenta.safetensors", "import.json"

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def import_znn(
    net: PathLike,
    out: PathLike,
    *,
    weights: PathLike | None = None,
    config: PathLike | None = None,
    dataset: PathLike | None = None,
    allow_mismatch: bool = False,
    overwrite: bool = False,
) -> list[str]:
    """Write a model from a `.znn` net, and return what could not be carried over.

    `weights` is an HDF5 checkpoint, `config` a `.cfg`, and `dataset` the `.spec` to use instead of the
    one that the config names. Without weights the net is initialised as its file says. A checkpoint
    with other layers or options than the net is refused, but for `allow_mismatch`.
    """
    if dataset and not config:
        raise InputError("A data set's samples are picked by a config. Give --config too.")
    translation = translate(Path(net), Path(config) if config else None, Path(dataset) if dataset else None)
    graph, left_out = translation.spec.graph, translation.net.left_out
    state, extra_files = Network(graph).state_dict(), {}
    if weights:
        checkpoint = read_checkpoint(Path(weights), graph, translation.net)
        state |= _tensors(checkpoint.parameters, graph, weights)
        if checkpoint.momenta:
            extra_files[MOMENTA] = pack_tensors(_tensors(checkpoint.momenta, graph, weights))
        if checkpoint.mismatches and not allow_mismatch:
            raise InputError(
                f"{weights} is not a checkpoint of {net}: {'; '.join(checkpoint.mismatches[:3])}. Name the "
                "net and checkpoint of one run or, to train on from what fits, give --allow-mismatch."
            )
        left_out += [f"{weights}: {line}" for line in checkpoint.mismatches]
        if checkpoint.declined:
            left_out.append(f"the weights of {', '.join(checkpoint.declined)}: they start untrained")
    model = Model(translation.spec, state, outputs=translation.outputs, edge=translation.edge)

    digests = [hashlib.sha256(content).hexdigest() for content in extra_files.values()]
    record = {
        "fingerprint": fingerprint(model.digest(), dump_spec(model.spec), model.edge, digests),
        "left_out": left_out,
    }
    with claim_folder(Path(out), [MOMENTA, RECORD], inputs=[net, weights, config, dataset]):
        if overwrite or not is_model(out):
            write_model(out, model, extra_files | {RECORD: json.dumps(record, indent=2).encode() + b"\n"})
            log.info("Wrote %s%s.", out, "" if weights else ", with untrained weights")
        elif json.loads(read_extra(out, RECORD) or "{}").get("fingerprint") == record["fingerprint"]:
            log.info("%s is already imported from these files.", out)
        else:
            raise InputError(f"{out} holds another model. Choose another --out, or add --overwrite.")
    if left_out:
        log.warning("Not carried over:%s", "".join(f"\n  - {line}" for line in left_out))
    return left_out


def _tensors(arrays: Arrays, graph: Graph, path: PathLike) -> dict[str, torch.Tensor]:
    tensors = {}
    for (layer, part), array in arrays.items():
        tensor = torch.from_numpy(array)
        if part == "weight" and isinstance(edge := graph.edges[layer], Conv):
            tensor = block_means(tensor, edge.repeat)
        tensors[state_key(layer, part)] = tensor
    check_finite(tensors, path)
    return tensors
