"""`volnet evaluate`"""

import csv
import sys
from collections.abc import Mapping
from typing import Any

import click

from volnet.commands.evaluate import evaluate
from volnet.commands.evaluate_options import EvaluateOptions
from volnet.metrics import titles
from volnet.metrics.options import USUAL_WORST
from volnet.metrics.titles import OBJECT_TITLES, SEGMENT_TITLES, Report, format_options, format_score

from . import job_report, options
from .console import print_json, print_table, progress_bar


def _print_rows(heading: str, columns: Mapping[str, str], rows: Mapping[str, Report]) -> None:
    if rows:
        cells = ([name, *(format_score(row[key]) for key in columns)] for name, row in rows.items())
        print_table([[heading, *columns.values()], *cells])
        click.echo()


def _print_errors(kind: str, errors: list[Report]) -> None:
    (whole, part), by_voi = titles.ERROR_SIDES[kind], kind in titles.VOI_ERRORS
    costs = ("Bits", "Share") if by_voi else ("Voxels", "Best IoU")
    rows = [[kind.replace("_", " ").capitalize(), *costs, "Look at z,y,x", f"Its {part}s (voxels)"]]
    for error in errors:
        if by_voi:
            costs = format_score(error["bits"]), f"{error['share']:.0%}"
        else:
            costs = str(error["size"]), f"{error['iou']:.2f}"
        place = ",".join(map(str, error["position"]))
        rows.append([f"{whole} {error[whole]}", *costs, place, titles.format_parts(error, part)])
    click.echo()
    print_table(rows)


def _marked(row: Report) -> str:
    return f"{row['threshold']:g}" + " *" * row["headline"] + " best on this truth" * row["best"]


def _print_edges(report: Report) -> None:
    edges = {",".join(map(str, row["offset"])): row for row in report.get("edges", ())}
    _print_rows("Edges at offset", titles.EDGE_TITLES, edges)
    _print_rows("ZALIS", titles.ZALIS_TITLES, report.get("zalis", {}))


def _print_sweep(report: Report, columns: Mapping[str, str]) -> None:
    columns = {**columns, **titles.skeleton_sweep_titles(report)}
    _print_rows("Threshold", columns, {_marked(row): row for row in report["sweep"]})
    if report["threshold"] is None:
        click.echo("With these options, segment needs a --threshold.")
    else:
        click.echo(f"* What segment gives, by {report['method']} at threshold {report['threshold']:g}:")


def _print_run_lengths(report: Report, worst: int) -> None:
    print_table([[title, format_score(report[key])] for key, title in titles.skeleton_titles(report).items()])
    for kind in ("splits", "mergers"):
        rows = [
            [
                titles.describe_skeleton_error(error),
                titles.format_length(error["cost"], titles.length_unit(report)),
                ",".join(map(str, error["position"])),
            ]
            for error in report[f"worst_skeleton_{kind}"][:worst]
        ]
        if rows:
            click.echo()
            print_table([[f"Worst {kind} along skeletons", "Cost", "Look at z,y,x"], *rows])


def _print_report(report: Report, worst: int) -> None:
    if "voi" in report:
        _print_against_truth(report)
    elif "sweep" in report:
        _print_sweep(report, {})
    if report.get("skeletons"):
        click.echo("\n" * ("voi" in report), nl=False)
        _print_run_lengths(report, worst)


def _print_against_truth(report: Report) -> None:
    if not (background := titles.on_background(report)):
        _print_edges(report)
    if "sweep" in report:
        _print_sweep(report, titles.OBJECT_SWEEP_TITLES if background else titles.SWEEP_TITLES)
    if report["voi"] is not None:
        dense = titles.SCORE_TITLES if "iou" in report["options"] else SEGMENT_TITLES
        shown = OBJECT_TITLES | titles.COUNT_TITLES if background else dense
        print_table([[title, format_score(report[key])] for key, title in shown.items()])
    if background:
        click.echo("The truth's 0 counts as background. For VOI, which ignores it, give --zero unlabelled.")
    click.echo(f"Options: {format_options(report['options'])}")
    for kind in titles.OBJECT_ERRORS if background else titles.VOI_ERRORS:
        if report.get(kind):
            _print_errors(kind, report[kind])
    if background and report.get("edges"):
        click.echo()
        _print_edges(report)


def _print_csv(report: Report) -> None:
    columns = list(SEGMENT_TITLES)
    if "sweep" in report:
        columns = ["threshold", *columns[:-2], "best", *columns[-2:], "headline"]
    shaped = {"options": format_options(report["options"])}
    rows = report.get("sweep", [report])
    columns += [*OBJECT_TITLES, *shaped, *titles.skeleton_titles(rows[0])]
    if "voi" not in report:
        columns = [column for column in columns if column in rows[0] | shaped]
    writer = csv.DictWriter(sys.stdout, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(row | shaped for row in rows)


@click.command("evaluate")
@click.argument("prediction")
@click.argument("truth", required=False)
@options.as_json
@click.option(
    "--csv", "as_csv", is_flag=True, help="Print the scores as CSV: for affinities, a row for each threshold."
)
@options.declared(EvaluateOptions)
def command(prediction: str, truth: str | None, as_json: bool, as_csv: bool, **given: Any) -> None:
    """Score labels or affinities against true labels, or along traced skeletons.

    Objects on a background, such as nuclei, get F1, panoptic quality, SEG and foreground IoU, where 1 is
    perfect. Dense tissue gets VOI in bits and Rand errors, where 0 is perfect and the truth's 0 is ignored.
    --json and --csv have them all. Affinities get the scores of what `volnet segment` would give, a sweep
    over thresholds, and scores of single edges. --skeletons adds the expected run length, splits and
    mergers, and needs no TRUTH.
    Volumes of any size are read in blocks, which change no score, except for mutex with --block.

    \b
    Examples:
      volnet evaluate labels.h5 truth.h5
      volnet evaluate nuclei.tif truth.tif --iou 0.75
      volnet evaluate labels.h5 cremi.hdf:/volumes/labels/neuron_ids --tolerance 25 --json
      volnet evaluate labels.zarr --skeletons tracings/ --workers 4
      volnet evaluate affinities.h5 truth.h5 --save-zalis weights.h5
      volnet evaluate labels.zarr truth.zarr --memory 2G --report scores.html --raw em.zarr
    """
    if as_json and as_csv:
        raise click.UsageError("--json and --csv both choose how to print. Give one.")
    with progress_bar() as progress:
        report = evaluate(prediction, truth, progress=progress, **given)
    if "finished" in report:
        job_report.show(report, as_json)
    elif as_json or as_csv:
        (print_json if as_json else _print_csv)(report)
    else:
        _print_report(report, given["worst"] or USUAL_WORST)
