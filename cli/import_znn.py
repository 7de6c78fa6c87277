"""`volnet import-znn`"""

from typing import Any

import click

from . import options


@click.command("import-znn")
@click.argument("net", metavar="NET.znn")
@click.option("--weights", metavar="FILE.h5", help="ZNN's checkpoint.  [default: untrained weights]")
@click.option("--config", metavar="FILE.cfg", help="ZNN's config, for preprocessing, target, loss and rates.")
@click.option("--dataset", metavar="FILE.spec", help="The data set, instead of the config's fdata_spec.")
@click.option(
    "--allow-mismatch", is_flag=True, help="Take a checkpoint whose layers or options differ from the net's."
)
@click.option("--out", metavar="MODEL", required=True, help="The model folder to write.")
@options.overwrite
@options.verbosity
def command(net: str, out: str, **given: Any) -> None:
    """Turn a ZNN net and its checkpoint into a model.

    The net becomes a readable spec, MODEL/spec.yaml. Options that cannot be carried over are listed.
    Without --config the net is imported as it stands, and inputs are not normalised.

    \b
    Example:
      volnet import-znn N4.znn --weights net_current.h5 --config config.cfg --out n4
      volnet infer n4 stack.tif boundaries.h5
    """
    from volnet.network.znn import import_znn

    import_znn(net, out, **given)
