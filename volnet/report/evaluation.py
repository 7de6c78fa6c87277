"""The page of `volnet evaluate --report`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from volnet.geometry import Box
from volnet.metrics.titles import EDGE_TITLES, SCORE_TITLES, SWEEP_TITLES, ZALIS_TITLES, format_options
from volnet.report.charts import chart, chart_row
from volnet.report.files import check_target
from volnet.report.layers import make_layer
from volnet.report.markup import Markup, tag
from volnet.report.mistakes import Compared, mistake_sections
from volnet.report.page import headlines, number, section, table, write_page
from volnet.volumes import AS_STATED, Name, Volume, align, open_volume

Scores = Mapping[str, Any]
Inspect = Callable[[Scores, Volume, Volume, Volume, Box], None]

_MEANINGS = {
    "voi_split": "In bits: how much true objects are cut up.",
    "voi_merge": "In bits: how much segments mix true objects.",
    "voi": "Their sum, the variation of information.",
    "adapted_rand_error": "1 minus the F-score on pairs of voxels.",
    "rand_split": "The share of the pairs within an object that are parted.",
    "rand_merge": "The share of the pairs within a segment that should be parted.",
    "rand_error": "The share of all pairs that are wrongly parted or joined.",
    "cremi_score": "The geometric mean of VOI and the adapted Rand error.",
    "unlabelled": "The share of the scored voxels where the prediction is 0, which counts as one segment.",
    "missed": "The true objects that are mostly 0 in the prediction.",
}


@contextlib.contextmanager
def score_page(
    name: Name, prediction: Name, truth: Name, raw: Name | None, options: Mapping[str, Any]
) -> Iterator[Inspect]:
    """The callback with which `evaluate_files` writes the page. `options` are those that it is given."""
    inputs = prediction, truth, raw, options.get("mask"), options.get("region_of")
    path = check_target(name, (".html", ".htm"), overwrite=options.get("overwrite", False), inputs=inputs)
    reading = options.get("read_options", AS_STATED)
    with open_volume(raw, reading.secondary()) if raw else contextlib.nullcontext() as image:
        if image:  # refuse before any work an image that does not lie under the prediction
            with open_volume(prediction, reading) as first:
                align(first, image, resample=True)

        def write(scores: Scores, whole: Volume, segments: Volume, truth: Volume, box: Box) -> None:
            under = make_layer(whole, image, "image") if image else None
            size = whole.info.voxel_size or truth.info.voxel_size
            compared = Compared(segments, truth, under, box, size, scores["options"]["per_section"])
            write_page(
                path,
                f"Scores of {whole.name}",
                tag("p", _conditions(truth, box, scores)),
                None if scores["voi"] is None else _headlines(scores),
                _sweep(scores) if "sweep" in scores else None,
                mistake_sections(scores, compared),
                None if scores["voi"] is None else _all_scores(scores),
                _edges(scores) if scores.get("edges") else None,
            )

        yield write


def _conditions(truth: Volume, box: Box, scores: Scores) -> str:
    text = f"Against {truth.name}, in the voxels {box} (z,y,x), with {format_options(scores['options'])}"
    return f"{text}. Voxels where the truth is 0 do not count. Every score is an error, so 0 is perfect."


def _headlines(scores: Scores) -> Markup:
    figures = {
        "VOI": (number(scores["voi"]), f"{scores['voi_split']:.3f} split + {scores['voi_merge']:.3f} merge"),
        "Adapted Rand error": (number(scores["adapted_rand_error"]), f"on {scores['voxels']:,} voxels"),
        "Segments": (number(scores["segments"]), f"for {scores['objects']:,} true objects"),
    }
    if "threshold" in scores:
        figures["Threshold"] = f"{scores['threshold']:g}", f"by {scores['method']}, as segment would cut"
    if scores["missed"]:
        figures["Missed objects"] = number(scores["missed"]), "mostly 0 in the prediction"
    return headlines(figures)


def _all_scores(scores: Scores) -> Markup:
    rows = ([SCORE_TITLES[key], number(scores[key]), meaning] for key, meaning in _MEANINGS.items())
    return section("scores", "All scores", None, table([], rows, prose=True))


def _sweep(scores: Scores) -> Markup:
    rows, used = scores["sweep"], scores["threshold"]
    mark = None if used is None else (used, "segment")
    thresholds = [row["threshold"] for row in rows]

    def draw(title: str, *keys: str) -> Markup:
        curves = {SCORE_TITLES[key]: (thresholds, [row[key] for row in rows]) for key in keys}
        return chart(title, "threshold", curves, mark=mark)

    cells = ([f"{row['threshold']:g}", *(number(row[key]) for key in SWEEP_TITLES)] for row in rows)
    header = ["Threshold", *SWEEP_TITLES.values()]
    listing = table(header, cells, best=next((at for at, row in enumerate(rows) if row["headline"]), None))
    best = next(row for row in rows if row["best"])
    return section(
        "sweep",
        "Threshold sweep",
        f"A higher threshold merges less. The best on this very truth is {best['threshold']:g}, with a VOI "
        f"of {number(best['voi'])}. "
        + (f"The rest of this page is about {used:g}." if mark else "With these options, segment needs one."),
        chart_row(
            draw("Variation of information, in bits", "voi_split", "voi_merge", "voi"),
            draw("Rand errors", "rand_split", "rand_merge", "adapted_rand_error"),
        ),
        tag("details", tag("summary", "The sweep as a table"), listing),
    )


def _edges(scores: Scores) -> Markup:
    rows = (
        [",".join(map(str, row["offset"])), *(number(row[key]) for key in EDGE_TITLES)]
        for row in scores["edges"]
    )
    forms = [
        [form, *(number(row[key]) for key in ZALIS_TITLES)] for form, row in scores.get("zalis", {}).items()
    ]
    return section(
        "edges",
        "Single edges",
        "Each affinity on its own, cut at 0.5. In the first table, 1 is perfect.",
        table(["Offset (z,y,x)", *EDGE_TITLES.values()], rows),
        table(["ZALIS", *ZALIS_TITLES.values()], forms) if forms else None,
    )
