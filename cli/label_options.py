"""Options about training labels, which `init` and `train` share."""

import click

zero = click.option(
    "--zero",
    type=click.Choice(["background", "unlabelled", "other"], case_sensitive=False),
    help="What label 0 means: no object, nothing known, or objects that were not painted.",
)
region = click.option(
    "--region", metavar="z0:z1,y0:y1,x0:x1", help="Use labels only in this box of the image."
)
