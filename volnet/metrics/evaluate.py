"""Score arrays of labels or affinities against true labels."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from volnet.affinities.edges import Affinities, from_array
from volnet.affinities.ids import check_labels, check_mask, check_shape
from volnet.affinities.layouts import DEFAULT_OFFSETS
from volnet.affinities.zalis import Zalis, weigh
from volnet.errors import InputError
from volnet.geometry import Box, Spacing, Triple
from volnet.kernels.graph.running import using_threads
from volnet.metrics.edges import edge_scores
from volnet.metrics.orientation import check_orientation
from volnet.metrics.overlap import summed
from volnet.metrics.scores import score
from volnet.metrics.scoring import Reader, Scoring, Truth, reader
from volnet.metrics.sweep import score_cuts, swept
from volnet.metrics.titles import SCORE_TITLES
from volnet.metrics.worst import worst_errors
from volnet.segmentation.cuts import Cut, cuts
from volnet.segmentation.settings import DEFAULT_THRESHOLDS, Settings, check_voxel_size, resolve_settings
from volnet.volumes import ArrayVolume, Volume
from volnet.volumes.labels import LabelOptions, Labels, read_labels, read_segments

Report = dict[str, Any]

_ZALIS_FORMS = ("plain", "constrained")


def _report(prediction: Reader, truth: Truth) -> Report:
    if not truth.scoring.trusted:
        check_orientation(prediction, truth)
    tables = truth.overlaps(prediction)
    overlap = summed(tables)
    report: Report = score(overlap)
    return report | (worst_errors(overlap, tables, prediction, truth) if truth.scoring.worst else {})


def recorded(scoring: Scoring, meaning: LabelOptions, settings: Settings | None, **others: Any) -> Report:
    """The options that shape the scores, as JSON holds them. Of all but the first two, only those in use."""
    options = {"voxel_size": scoring.voxel_size if scoring.tolerance else None}
    options |= {key: value for key, value in vars(meaning).items() if value}
    options |= {
        key: value for key, value in (vars(settings) if settings else {}).items() if value is not None
    }
    used = {key: value for key, value in (options | others).items() if value is not None}
    return json.loads(
        json.dumps({"tolerance": float(scoring.tolerance), "per_section": scoring.per_section} | used)
    )


def predicted_ids(prediction: Volume, truth: Labels, meaning: LabelOptions) -> Volume:
    """The prediction through the gate for labels. Against a truth that one object fills, any is taken."""
    filled = all(block.min() == block.max() != 0 for _, block in truth.sample)
    options = replace(meaning, per_section=truth.per_section, trust_labels=meaning.trust_labels or filled)
    try:
        return read_segments(prediction, options, truth)
    except InputError as error:
        if prediction.info.dtype.kind != "f" or "--layout" in str(error):
            raise
        raise InputError(f"{error} For a probability map, give --layout boundary or interior.") from None


def _array(ids: Volume) -> np.ndarray:
    return check_labels(ids.array if isinstance(ids, ArrayVolume) else ids.read(), ids.name)


def score_labels(prediction: Reader, truth: Truth) -> Report:
    report = _report(prediction, truth)
    if report["unlabelled"] == 1 and report["voi"] == 0:
        raise InputError(
            "The prediction is 0 all over the truth's one object, which would count as a perfect match. "
            "Check that it is the right volume, and that it covers the truth."
        )
    return report


def plan_sweep(
    attrs: Mapping[str, Any], name: str, size: Spacing | None, thresholds: Any, **choices: Any
) -> tuple[Settings, list[float], float | None]:
    """The settings of `segment`, the thresholds to try, and the one whose scores head the report.

    The truth has no say in that one. It is `segment`'s, or the nearest to it of those given. It is None where
    `segment` would ask for one.
    """
    given = [] if thresholds is None else np.ravel(thresholds).tolist()
    settings = resolve_settings(attrs, name, size, thresholds=given, **choices)[0]
    usual = resolve_settings(attrs, name, size, **choices)[1]
    if not given and usual is None:
        return settings, swept(None, settings), None
    usual = DEFAULT_THRESHOLDS[settings.method] if usual is None else usual
    levels = swept(given or [*swept(None, settings), usual], settings)
    return settings, levels, min(levels, key=lambda level: abs(level - usual))


def score_affinities(
    read: Callable[[Box], Affinities],
    made: Iterable[Cut],
    settings: Settings,
    levels: Sequence[float],
    headline: float | None,
    truth: Truth,
) -> tuple[Report, Cut]:
    """The scores of the `headline` cut, with the sweep and the scores of single edges, and that cut."""
    rows, cut = score_cuts(made, len(levels), truth, headline)
    report = dict.fromkeys(SCORE_TITLES) if headline is None else _report(cut.labels, truth)
    report |= {"method": settings.method, "threshold": headline}
    report["best_threshold"] = next(row["threshold"] for row in rows if row["best"])
    report["sweep"] = [row | {"headline": row["threshold"] == headline} for row in rows]
    return report | {"edges": edge_scores(read, truth)}, cut


def score_zalis(affinities: Affinities, true: Truth) -> Iterator[tuple[str, Report, Zalis]]:
    """For each form of ZALIS: its name, its error with the counts of pairs, and its weights."""
    if not affinities.axes().any():
        return
    box, scoring = true.tiling.box, true.scoring
    truth, mask = true.labels(box), true.mask(box) if true.mask else None
    sizes = np.count_nonzero(truth if mask is None else truth * mask, axis=(1, 2)).tolist()
    if scoring.per_section:  # without the edges along z, no path and no counted pair leaves its section
        affinities = Affinities(affinities.nearest()[1:], DEFAULT_OFFSETS[1:])
    pairs = sum(size * (size - 1) // 2 for size in (sizes if scoring.per_section else [sum(sizes)]))
    for form in _ZALIS_FORMS:
        result = weigh(affinities, truth, constrained=form == "constrained", mask=mask)
        counts = {"tp": result.tp, "tn": result.tn, "fp": result.fp, "fn": result.fn}
        yield form, {"rand_error": (result.fp + result.fn) / max(pairs, 1), **counts}, result


def evaluate(
    prediction: np.ndarray,
    truth: np.ndarray,
    *,
    mask: np.ndarray | None = None,
    foreground: Sequence[int] = (),
    ignore_ids: Sequence[int] = (),
    per_section: bool = False,
    trust_labels: bool = False,
    tolerance: float = 0.0,
    voxel_size: Any = None,
    worst: int = 0,
    method: str = "agglomerate",
    thresholds: Sequence[float] | None = None,
    offsets: Any = None,
    layout: str | None = None,
    threads: int | None = None,
) -> dict[str, Any]:
    """Score `(z, y, x)` labels against true ones. Returns what `volnet evaluate --json` prints.

    Voxels where the truth or `mask` is 0 are ignored, and a predicted 0 is an id like any other.
    "voi_split" is H(prediction | truth) and "voi_merge" is H(truth | prediction), in bits.
    "adapted_rand_error" is 1 minus the F-score on pairs of distinct voxels (Arganda-Carreras et al., 2015).
    All three equal scikit-image's. `tolerance` ignores voxels within so many nm of another true id,
    `per_section` takes an id in each section as an object of its own, and `worst` lists so many errors.
    Labels are read as `train` reads them, with `foreground`, `ignore_ids` and `trust_labels`.

    A `(channel, z, y, x)` prediction, or one with a `layout`, is affinities. They are segmented by `method`
    at each of `thresholds` for the "sweep". The scores are those of what `segment` gives, at its default
    threshold or the nearest given, beside "edges" and "zalis".
    """
    meaning = LabelOptions(foreground, ignore_ids, per_section, trust_labels)  # type: ignore[arg-type]
    size, shape = check_voxel_size(voxel_size), np.shape(prediction)

    def volume(array: Any, name: str, shape: Triple | None = None) -> Volume:
        return ArrayVolume(check_shape(np.asarray(array), shape, name), name=name, voxel_size=size)

    are_labels = layout is None and offsets is None and (len(shape) < 4 or shape[0] == 1)
    with using_threads(threads):
        found = (
            volume(prediction, "the prediction") if are_labels else from_array(prediction, layout, offsets)
        )
        grid = found.info.shape if isinstance(found, Volume) else found.shape
        labels = read_labels(volume(truth, "the truth", grid), meaning)
        scoring = Scoring(labels.per_section, tolerance, size, worst, trust_labels)
        true = Truth.of(_array(labels.ids), check_mask(mask, grid), scoring)
        others: Report = {"mask": None if mask is None else True}
        if isinstance(found, Volume):
            ids, settings = _array(predicted_ids(found, labels, meaning)), None
            report = score_labels(reader(ids), true)
        else:
            settings, levels, headline = plan_sweep({}, "the prediction", size, thresholds, method=method)
            made = cuts(found, levels, settings)
            report, _ = score_affinities(found.crop, made, settings, levels, headline, true)
            report["zalis"] = {form: errors for form, errors, _ in score_zalis(found, true)}
            others |= {"layout": layout, "offsets": found.offsets}
    return report | {"options": recorded(scoring, meaning, settings, **others)}
