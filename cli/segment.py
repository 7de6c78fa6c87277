"""`volnet segment`: turn affinities into labels."""

from pathlib import Path
from typing import Any

import click

from . import affinity_options, cluster_options, options, volume_options
from .console import progress_bar

_GRAPH = click.Path(path_type=Path)


@click.command("segment")
@click.argument("names", nargs=-1, metavar="AFFINITIES OUTPUT")
@affinity_options.segmenting
@affinity_options.layout
@click.option("--mask", metavar="VOLUME", help="Segment only where this is not 0. The rest gets label 0.")
@click.option("--fragments", metavar="VOLUME", help="Agglomerate these fragments, and not the watershed's.")
@click.option(
    "--graph", type=_GRAPH, metavar="CSV", help="With --fragments: cut this saved graph, without AFFINITIES."
)
@click.option("--save-fragments", metavar="VOLUME", help="Also write the fragments.")
@click.option(
    "--save-graph", type=_GRAPH, metavar="CSV", help="Also write the contacts and merges of the fragments."
)
@click.option(
    "--dtype",
    type=volume_options.DTYPE,
    help="The type of the labels.  [default: uint32, or uint64 if need be]",
)
@options.memory
@click.option(
    "--block",
    type=options.TRIPLE,
    help="Voxels per block.  [default: planned from --memory, but for mutex the whole volume]",
)
@cluster_options.cluster
@volume_options.region
@volume_options.reading
@volume_options.writing
@options.threads
@options.verbosity
def command(names: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Turn affinities, or a boundary map, into labels.

    With no --method and --threshold, those that training chose are read from the file. Failing that,
    fragments are agglomerated at 0.5. Several thresholds need {threshold} in the output's name.

    The labels are the same for any blocks and workers, except that mutex with --block is an approximation.
    The stages are fragments, graph and labels. Repeat an interrupted command to finish it.

    \b
    Examples:
      volnet segment affinities.h5 labels.h5
      volnet segment affinities.zarr labels.zarr --workers 4 --memory 8G
      volnet segment affinities.h5 'labels_{threshold}.h5' --threshold 0.3,0.5,0.7
      volnet segment membranes.tif labels.tif --layout boundary --min-size 100
      volnet segment affinities.h5 labels.h5 --save-fragments f.h5 --save-graph g.csv
      volnet segment --fragments f.h5 --graph g.csv --threshold 0.6 labels_0.6.h5
    """
    if len(names) != (1 if given["graph"] else 2):
        raise click.UsageError(
            "Give AFFINITIES and OUTPUT or, to cut again, --fragments, --graph and only OUTPUT."
        )

    from volnet.segmentation.job import segment_files

    with progress_bar() as progress:
        report = segment_files(None if given["graph"] else names[0], names[-1], progress=progress, **given)
    cluster_options.show(report, as_json)
