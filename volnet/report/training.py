"""The page of a training run."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from volnet.geometry import format_shape
from volnet.metrics.titles import MAIN_TITLES
from volnet.report.charts import Curve, chart, chart_row
from volnet.report.colours import Panel
from volnet.report.history import History
from volnet.report.markup import Markup, join, tag
from volnet.report.net import draw_net
from volnet.report.page import headlines, number, panel_row, section, table, write_page
from volnet.spec.costs import parameters
from volnet.spec.load import Spec

_RELOAD_SECONDS = 60
_MOST_ROWS = 50


@dataclass(frozen=True)
class Standing:
    """How far a run is: `share` is 1 at its end. `validation` has the scores of the step that was `kept`."""

    step: int
    seconds: float
    share: float
    workers: int
    kept: int
    validation: Mapping[str, Any]


def sample_section(about: str, rows: Mapping[str, Sequence[Panel]]) -> Markup:
    """A row of pictures for each output."""
    named = len(rows) > 1
    pictures = (join(tag("h3", node) if named else None, panel_row(row)) for node, row in rows.items())
    return section("sample", "Prediction", about, pictures)


def earlier_sample(path: Path) -> Markup | None:
    """The pictures in the page that a run left, which its resumption shows until it has better ones."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    found = re.search('<section id="sample">.*?</section>', text, re.DOTALL)
    return Markup(found[0]) if found else None


def net_section(spec: Spec) -> Markup:
    seen = spec.graph.patches.field_of_view()
    about = f"{parameters(spec.graph):,} parameters"
    about += f", and a field of view of {format_shape(seen)} voxels" if seen else ""
    return section("net", "Net", f"{about}. The shapes are those of one patch.", draw_net(spec))


def write_training_page(
    path: Path, spec: Spec, standing: Standing, history: History, sample: Markup | None, net: Markup
) -> None:
    running = standing.share < 1
    state = (
        f"Unfinished: {math.floor(100 * standing.share)}% done at the last save," if running else "Finished"
    )
    speed = history.speed()
    write_page(
        path,
        f"Training {spec.name}",
        tag("p", f"{state} on {time.strftime('%Y-%m-%d at %H:%M:%S %Z')}."),
        _headlines(spec, standing, speed and speed[1]),
        sample,
        _curves(standing, history) if standing.step else None,
        _pace(history, speed and speed[0]) if standing.step else None,
        net,
        _settings(spec, standing.workers),
        reload_seconds=_RELOAD_SECONDS if running else None,
    )


def _headlines(spec: Spec, standing: Standing, speed: float | None) -> Markup:
    figures = {"Steps": (number(standing.step), f"in {standing.seconds / 60:,.1f} minutes")}
    if validation := standing.validation:
        figures["Kept weights"] = f"Step {standing.kept:,}", f"validation loss {number(validation['loss'])}"
        for node, scores in validation["outputs"].items():
            of = f" of {node}" * (len(validation["outputs"]) > 1)
            parts = f"{scores['voi_split']:.3f} split + {scores['voi_merge']:.3f} merge"
            figures[f"VOI{of}"] = f"{scores['voi']:.3f}", parts
            figures[f"Adapted Rand error{of}"] = (
                f"{scores['adapted_rand_error']:.3f}",
                f"at threshold {scores['threshold']:g}",
            )
    if speed:
        voxels = speed * standing.workers * spec.train.batch * math.prod(spec.train.patch or ())
        figures["Speed"] = f"{speed:.3g} steps/s", f"{voxels:,.0f} voxels/s"
    return headlines(figures)


def _curves(standing: Standing, history: History) -> Markup:
    checks, terms = history.validations, history.losses()
    losses = {"training": history.curve("loss")}
    if checks:
        losses["validation"] = (
            [each["step"] for each in checks],
            [each["validation"]["loss"] for each in checks],
        )
    mark = (standing.kept, "kept") if checks else None
    charts = [chart("Loss", "step", losses, mark=mark)]
    if len(terms) > 1:
        charts.append(chart("Terms of the training loss", "step", terms))
    tables = []
    nodes = dict.fromkeys(node for each in checks for node in each["validation"]["outputs"])
    for node in nodes:
        scored = {each["step"]: each["validation"]["outputs"].get(node) for each in checks}
        rows = {step: scores for step, scores in scored.items() if scores}
        curves = {
            label: (list(rows), [row[name] for row in rows.values()]) for name, label in MAIN_TITLES.items()
        }
        of = f" of {node}" * (len(nodes) > 1)
        charts.append(chart(f"Validation scores{of}", "step", curves, mark=mark))
        tables.append(_score_table(f"The scores{of} as a table", rows, standing.kept))
    about = "Lower is better. Validation uses averaged weights, and data that training never sees."
    return section("curves", "Learning", about if checks else None, chart_row(*charts), tables)


def _score_table(title: str, rows: Mapping[int, Mapping[str, float]], kept: int) -> Markup:
    steps = [step for index, step in enumerate(rows) if step == kept or index >= len(rows) - _MOST_ROWS]
    cells = (
        [number(step), f"{rows[step]['threshold']:g}", *(number(rows[step][name]) for name in MAIN_TITLES)]
        for step in steps
    )
    best = steps.index(kept) if kept in steps else None
    return tag(
        "details",
        tag("summary", title),
        table(["Step", "Threshold", *MAIN_TITLES.values()], cells, best=best),
    )


def _pace(history: History, speed: Curve | None) -> Markup:
    pace = chart("Steps a second", "step", {"without the pauses for validation": speed}) if speed else None
    rate = chart("Learning rate", "step", {"as a share of the full rate": history.curve("rate")})
    return section("speed", "Speed and schedule", None, chart_row(pace, rate))


def _settings(spec: Spec, workers: int) -> Markup:
    rows = [["Patches a step", f"{spec.train.batch} of {format_shape(spec.train.patch or ())} voxels"]]
    rows[0][1] += f", on each of {workers} workers" * (workers > 1)
    rows.append(["Seed", str(spec.train.seed)])
    for use, sources in (("Training", spec.data.train), ("Validation", spec.data.validation)):
        for source in sources:
            for kind, names in (("image", source.raw), ("labels", source.labels), ("mask", source.mask)):
                listed = [names] if isinstance(names, str) else (names or {}).values()
                rows += [[f"{use} {kind}", name] for name in listed]
    return section(
        "data", "Data", "spec.yaml, beside this page, has every setting.", table([], rows, prose=True)
    )
