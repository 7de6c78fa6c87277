"""`volnet describe`"""

import contextlib
import re
from pathlib import Path

import click

from volnet.geometry import Triple
from volnet.volumes import ReadOptions

from . import options, volume_options


@click.command("describe")
@click.argument("name", metavar="SPEC|MODEL|VOLUME")
@click.option(
    "--patch", type=options.TRIPLE, help="The output size to show shapes for.  [default: the spec's]"
)
@click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Change a value of the spec.")
@click.option("--dot", is_flag=True, help="Print the net as a Graphviz graph.")
@options.as_json
@volume_options.reading
@options.verbosity
def command(
    name: str,
    patch: Triple | None,
    overrides: tuple[str, ...],
    dot: bool,
    as_json: bool,
    read_options: ReadOptions,
) -> None:
    """Show what a spec, a model or a volume holds.

    For a net: each node's shape, dilation and parameters, the field of view, the valid patch sizes, the
    operations and the memory. For a volume: its shape, type, voxel size, chunks and values.

    \b
    Examples:
      volnet describe unet --patch 64
      volnet describe runs/unet --dot | dot -Tsvg > unet.svg
      volnet describe em.h5:/raw --json
    """
    from volnet.network.manifest import is_model

    if dot and as_json:
        raise click.UsageError("Give either --dot or --json.")
    model = is_model(name) or Path(name).name in ("model.json", "weights.safetensors")
    if model or _is_spec(name):
        from .describe_net import describe_net

        describe_net(name, is_model=model, overrides=overrides, patch=patch, as_json=as_json, dot=dot)
    elif dot or patch or overrides:
        raise click.UsageError(
            f'--dot, --patch and --set are for nets, and "{name}" is not a spec or a model.'
        )
    else:
        from .describe_volume import describe_volume

        describe_volume(name, read_options, as_json)


def _is_spec(name: str) -> bool:
    """By its extension; as a bare word that names no volume; or as a text file with a `network` key."""
    path = Path(name)
    if path.suffix.lower() in (".yaml", ".yml", ".znn"):
        return True
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return bool(re.search(rb"(?m)^network:", file.read(2**16)))
        if re.fullmatch(r"[\w-]+", name):
            from volnet.spec.load import shipped_specs

            return name.lower() in shipped_specs() or not path.exists()
    return False
