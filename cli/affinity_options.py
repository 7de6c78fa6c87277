"""Options about the layout of affinities and about how to segment them."""

import re

import click

from volnet.affinities.layouts import EDGE_LAYOUTS, LAYOUTS, check_offsets
from volnet.errors import InputError
from volnet.segmentation.settings import FAVOUR_SMALL, METHODS, SINGLETONS

from . import options


def _parse_numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(float(part) for part in re.split(r"\s*,\s*|\s+", text.strip("[]() ")))
    except ValueError:
        raise InputError(f'"{text}" is not a number, or numbers with commas between them.') from None


_NUMBERS = options.Parsed("number[,...]", _parse_numbers)

layout = options.together(
    click.option(
        "--layout",
        type=click.Choice(LAYOUTS, case_sensitive=False),
        help="What the channels mean. volnet and waterz: edges along z, y, x. znn: along x, y, z. "
        "elf: 1 means boundary. boundary and interior: one probability for each voxel.  "
        "[default: as the file states, else znn for a raw tensor and volnet for others]",
    ),
    click.option(
        "--offsets",
        type=options.Parsed("offsets", lambda text: check_offsets(text, f'"{text}"')),
        help='Each channel\'s offset as z,y,x, like "-1,0,0 0,-1,0 0,0,-1 0,0,-4".',
    ),
)

to_layout = click.option(
    "--to-layout",
    type=click.Choice(EDGE_LAYOUTS, case_sensitive=False),
    help="Write affinities in this layout.",
)

segmenting = options.together(
    click.option(
        "--method",
        type=click.Choice(METHODS, case_sensitive=False),
        help="How to segment.  [default: as the file states, else agglomerate]",
    ),
    click.option(
        "--threshold",
        "thresholds",
        type=_NUMBERS,
        multiple=True,
        callback=lambda ctx, param, lists: [each for numbers in lists for each in numbers],
        help="One or more affinities from 0 to 1. A higher one merges less.",
    ),
    click.option(
        "--min-size", default=0, metavar="VOXELS", help="Smaller segments join their best neighbour."
    ),
    click.option(
        "--singletons",
        type=click.Choice(SINGLETONS, case_sensitive=False),
        default="keep",
        show_default=True,
        help="Whether a segment of one voxel keeps an id, or becomes 0 as in ZNN.",
    ),
    click.option(
        "--background",
        type=float,
        metavar="LEVEL",
        help="Voxels with no edge above this get label 0. With -1, none do.  "
        "[default: as the file states, else 0.5 for objects on a background and 0 for dense ones]",
    ),
    click.option(
        "--fragments-per-section",
        is_flag=True,
        default=None,
        help="watershed, agglomerate: keep each fragment within its section.",
    ),
    click.option(
        "--quantile",
        type=float,
        metavar="Q",
        help="agglomerate: score a contact by this quantile of its affinities.  [default: their mean]",
    ),
    click.option(
        "--favour-small",
        type=int,
        metavar="VOXELS",
        help="agglomerate: double the odds of a merge for a segment of this size, and more for smaller ones. "
        f"0 favours none.  [default: from the size of the objects, up to {FAVOUR_SMALL}]",
    ),
    click.option(
        "--long-range/--no-long-range",
        default=None,
        help="agglomerate: whether long-range channels count in a contact's score.  [default: they do not]",
    ),
    click.option(
        "--bias",
        type=_NUMBERS,
        help="mutex: add this to the long-range channels, or one number to each channel. Below 0 parts more.",
    ),
    click.option("--strides", type=options.TRIPLE, help="mutex: use only every so many long-range edges."),
)
