"""Options about true labels, which `init`, `train` and `evaluate` share."""

import click

from volnet.volumes.labels.gate import parse_ids

from . import options

IDS = options.Parsed("a,b,...", parse_ids)

zero = click.option(
    "--zero",
    type=click.Choice(["background", "unlabelled", "other"], case_sensitive=False),
    help="What label 0 means: no object, nothing known, or objects that were not painted.",
)
region = click.option(
    "--region", metavar="z0:z1,y0:y1,x0:x1", help="Use labels only in this box of the image."
)
meaning = options.together(
    click.option(
        "--foreground",
        type=IDS,
        default=(),
        help="The labels are a mask or a class map: each connected piece of these values is an object.",
    ),
    click.option("--ignore-ids", type=IDS, default=(), help="Labels that mark where nothing is known."),
    click.option("--per-section", is_flag=True, help="The labels' ids hold within one section only."),
    click.option("--trust-labels", is_flag=True, help="Take the labels as they are, and refuse none."),
)
