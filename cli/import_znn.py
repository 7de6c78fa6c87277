"""`volnet import-znn`"""

from typing import Any

import click

from volnet.commands.import_znn import ImportOptions, import_znn

from . import options


@click.command("import-znn")
@click.argument("net", metavar="NET.znn")
@click.option("--out", metavar="MODEL", required=True, help="The model folder to write.")
@options.declared(ImportOptions)
def command(net: str, out: str, **given: Any) -> None:
    """Turn a ZNN net and its checkpoint into a model.

    The net becomes a readable spec, MODEL/spec.yaml. Options that cannot be carried over are listed.
    Without --config the net is imported as it stands, and inputs are not normalised.

    \b
    Example:
      volnet import-znn N4.znn --weights net_current.h5 --config config.cfg --out n4
      volnet infer n4 stack.tif boundaries.h5
    """
    import_znn(net, out, **given)
