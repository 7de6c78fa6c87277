"""`volnet import-znn`: make a model from ZNN's files."""

import logging
from dataclasses import dataclass
from pathlib import Path

from volnet.errors import InputError
from volnet.options import OVERWRITE, Options, option, takes, text
from volnet.volumes import Name

log = logging.getLogger(__name__)


def _path(name: Name) -> Path:
    return Path(text(name))


@dataclass(frozen=True)
class ImportOptions(Options):
    weights: Path | None = option(None, "ZNN's checkpoint.  [default: untrained weights]", _path, "FILE.h5")
    config: Path | None = option(
        None, "ZNN's config, for preprocessing, target, loss and rates.", _path, "FILE.cfg"
    )
    dataset: Path | None = option(
        None, "The data set, instead of the config's fdata_spec.", _path, "FILE.spec"
    )
    allow_mismatch: bool = option(False, "Take a checkpoint whose layers or options differ from the net's.")
    overwrite: bool = OVERWRITE.field()

    def check(self) -> None:
        if self.dataset and not self.config:
            raise InputError("A data set's samples are picked by a config. Give --config too.")


@takes(ImportOptions)
def import_znn(net: Name, out: Name, *, options: ImportOptions) -> list[str]:
    """Write the model `out` from a `.znn` net, and return what could not be carried over."""
    from volnet.network.znn import Import
    from volnet.spec.znn.translate import translate

    imported = Import(translate(Path(net), options.config, options.dataset))
    if options.weights:
        mismatches = imported.load(options.weights)
        if mismatches and not options.allow_mismatch:
            raise InputError(
                f"{options.weights} is not a checkpoint of {net}: {'; '.join(mismatches[:3])}. Name the "
                "net and checkpoint of one run or, to train on from what fits, give --allow-mismatch."
            )
    inputs = [net, options.weights, options.config, options.dataset]
    if imported.write(Path(out), inputs, overwrite=options.overwrite):
        log.info("Wrote %s%s.", out, "" if options.weights else ", with untrained weights")
    else:
        log.info("%s is already imported from these files.", out)
    if left_out := imported.left_out:
        log.warning("Not carried over:%s", "".join(f"\n  - {line}" for line in left_out))
    return left_out
