"""`volnet proofread`"""

from typing import Any

import click

from volnet.commands.proofread import ProofreadOptions, proofread

from . import job_report, options
from .console import progress_bar

_COLUMNS = "a", "b", "z", "y", "x"


@click.command("proofread")
@click.argument("folder")
@options.declared(ProofreadOptions)
@options.as_json
def command(folder: str, as_json: bool, **given: Any) -> None:
    """Answer questions about the doubtful places of a segmentation, and write the corrected labels.

    --affinities starts a project in FOLDER, from the labels that segment would give with the same options.
    Without --list and --out, it prints the address of a page that asks the questions. Any program may answer
    too, by adding rows to FOLDER/answers.csv: two fragment ids, and 1 for the same object or 0 for different.

    \b
    Examples:
      volnet proofread project --affinities affinities.h5 --raw em.h5:/raw
      volnet proofread project --list 20
      volnet proofread project --out corrected.h5
      volnet proofread project --out improved.h5 --learn
      volnet proofread project --webknossos agglomerates/proofread
    """
    with progress_bar() as progress:
        report = proofread(folder, progress=progress, announce=click.echo, **given)
    job_report.show(report, as_json)
    if not as_json and "questions" in report:
        rows = (",".join(str(each[column]) for column in _COLUMNS) for each in report["questions"])
        click.echo("\n".join([",".join(_COLUMNS), *rows]))
