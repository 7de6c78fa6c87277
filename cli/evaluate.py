"""`volnet evaluate`: score labels or affinities against true labels."""

import contextlib
import csv
import sys
from typing import Any

import click

from volnet.metrics.titles import (
    EDGE_TITLES,
    SCORE_TITLES,
    SWEEP_TITLES,
    ZALIS_TITLES,
    format_options,
    format_score,
)

from . import affinity_options, label_options, options, volume_options
from .console import print_json, print_table, progress_bar

Report = dict[str, Any]

_MARKS = {"headline": " *", "best": " best on this truth"}


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    if isinstance(value, float):
        return format_score(value)
    return "-" if value is None else str(value)


def _print_rows(title: str, columns: dict[str, str], rows: list[tuple[str, Report]]) -> None:
    if rows:
        print_table(
            [
                [title, *columns.values()],
                *([name, *(_cell(row[key]) for key in columns)] for name, row in rows),
            ]
        )
        click.echo()


def _print_errors(title: str, errors: list[Report], whole: str, parts: str) -> None:
    rows = [[title, "Bits", "Share", "Look at z,y,x", f"Its {parts} (voxels)"]]
    for error in errors:
        shown = [f"{name} ({size})" for name, size in zip(error[parts][:3], error["voxels"], strict=False)]
        rest = [f"{error['parts'] - len(shown)} more"] * (error["parts"] > len(shown))
        cells = (
            _cell(error["bits"]),
            f"{error['share']:.0%}",
            _cell(error["position"]),
            ", ".join(shown + rest),
        )
        rows.append([f"{whole} {error[whole]}", *cells])
    if errors:
        click.echo()
        print_table(rows)


def _print_report(report: Report) -> None:
    if "sweep" in report:
        _print_rows("Edges at offset", EDGE_TITLES, [(_cell(row["offset"]), row) for row in report["edges"]])
        _print_rows("ZALIS", ZALIS_TITLES, list(report.get("zalis", {}).items()))
        rows = [
            (f"{row['threshold']:g}" + "".join(mark * row[key] for key, mark in _MARKS.items()), row)
            for row in report["sweep"]
        ]
        _print_rows("Threshold", SWEEP_TITLES, rows)
        if report["threshold"] is None:
            click.echo("With these options, segment needs a --threshold.")
        else:
            click.echo(f"* What segment gives, by {report['method']} at threshold {report['threshold']:g}:")
    if report["voi"] is not None:
        print_table([[label, _cell(report[key])] for key, label in SCORE_TITLES.items()])
    click.echo(f"Options: {format_options(report['options'])}")
    _print_errors("Worst splits", report.get("worst_splits", []), "object", "segments")
    _print_errors("Worst merges", report.get("worst_merges", []), "segment", "objects")


def _print_csv(report: Report) -> None:
    columns = list(SCORE_TITLES)
    if "sweep" in report:
        columns = ["threshold", *columns[:-2], "best", *columns[-2:], "headline"]
    shaped = {"options": format_options(report["options"])}
    writer = csv.DictWriter(sys.stdout, [*columns, *shaped], extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(row | shaped for row in report.get("sweep", [report]))


@click.command("evaluate")
@click.argument("prediction")
@click.argument("truth")
@click.option("--mask", metavar="VOLUME", help="Score only where this is not 0.")
@label_options.meaning
@click.option("--tolerance", default=0.0, metavar="NM", help="Ignore voxels this near to another true id.")
@click.option(
    "--worst", default=5, show_default=True, metavar="N", help="List the N worst splits and merges."
)
@options.as_json
@click.option(
    "--csv", "as_csv", is_flag=True, help="Print the scores as CSV: for affinities, a row for each threshold."
)
@affinity_options.segmenting
@affinity_options.layout
@click.option(
    "--zalis/--no-zalis",
    default=None,
    help="Whether affinities get ZALIS errors, which need the whole volume at once.  [default: if it fits]",
)
@click.option("--save-zalis", metavar="VOLUME", help="Write the merger and the splitter count of each edge.")
@click.option(
    "--zalis-form",
    type=click.Choice(["plain", "constrained"], case_sensitive=False),
    default="plain",
    show_default=True,
    help="Which counts --save-zalis writes.",
)
@click.option(
    "--report",
    "page",
    metavar="FILE.html",
    help="Write a page with the scores, the sweep and pictures of the worst errors.",
)
@click.option("--raw", metavar="VOLUME", help="The image, to draw under the report's pictures.")
@options.overwrite
@options.memory
@click.option(
    "--block", type=options.TRIPLE, help="Voxels to take at a time.  [default: planned from --memory]"
)
@click.option(
    "--scratch",
    type=volume_options.FOLDER,
    help="Where blocks of fragments wait while affinities are scored.  [default: the temporary folder]",
)
@volume_options.region
@volume_options.reading
@options.threads
@options.verbosity
def command(
    prediction: str, truth: str, as_json: bool, as_csv: bool, page: str | None, raw: str | None, **given: Any
) -> None:
    """Score labels or affinities against true labels.

    The scores of segments are errors, so 0 is perfect. VOI is in bits. Voxels where the truth is 0 are
    ignored. Affinities get the scores of what `volnet segment` would give, a sweep over thresholds, and
    scores of single edges.
    Volumes of any size are read in blocks, which change no score, except for mutex with --block.

    \b
    Examples:
      volnet evaluate labels.h5 truth.h5
      volnet evaluate labels.h5 cremi.hdf:/volumes/labels/neuron_ids --tolerance 25 --json
      volnet evaluate affinities.h5 truth.h5 --save-zalis weights.h5
      volnet evaluate labels.zarr truth.zarr --memory 2G --report scores.html --raw em.zarr
    """
    if as_json and as_csv:
        raise click.UsageError("--json and --csv both choose how to print. Give one.")
    if raw and not page:
        raise click.UsageError(
            "--raw is the image for the pictures of --report. Give that too, or leave it out."
        )

    from volnet.metrics.job import evaluate_files

    with contextlib.ExitStack() as stack:
        inspect = None
        if page:
            from volnet.report.evaluation import score_page

            inspect = stack.enter_context(score_page(page, prediction, truth, raw, given))
        progress = stack.enter_context(progress_bar())
        report = evaluate_files(prediction, truth, raw=raw, progress=progress, inspect=inspect, **given)
    (print_json if as_json else _print_csv if as_csv else _print_report)(report)
