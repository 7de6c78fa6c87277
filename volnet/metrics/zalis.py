"""The ZALIS errors of affinities, and the volume of their weights."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from volnet.affinities.edges import Affinities
from volnet.affinities.layouts import DEFAULT_OFFSETS, Layout
from volnet.affinities.zalis import weigh
from volnet.errors import InputError
from volnet.files.recipe import Recipe, fingerprint
from volnet.jobs.job import Job
from volnet.jobs.volume_output import VolumeOutput
from volnet.machine import format_bytes
from volnet.metrics.options import ZalisOptions
from volnet.metrics.truth import Truth
from volnet.volumes import Name, Volume, WriteOptions, pieces

_CHANNELS = [f"{kind} {axis}" for kind in ("merger", "splitter") for axis in "zyx"]
_VOXEL_BYTES = 100  # what ZALIS adds to the affinities

log = logging.getLogger(__name__)


def wants_zalis(volume: Volume, truth: Truth, options: ZalisOptions) -> bool:
    """Whether to find the ZALIS errors, which need the whole volume at once. Unasked, they must fit."""
    needed = volume.info.nbytes + truth.box.size * _VOXEL_BYTES
    if options.zalis or options.save_zalis:
        truth.limit.require(needed, f"ZALIS errors of {volume.name}")
    elif options.zalis is None and not truth.limit.holds(needed):
        log.info("Leaving out the ZALIS errors, which would take %s of memory.", format_bytes(needed))
    return options.zalis is not False and truth.limit.holds(needed)


def weights_output(
    job: Job, volume: Volume, layout: Layout, truth: Truth, options: ZalisOptions, protected: Sequence[Name]
) -> VolumeOutput | None:
    if not options.save_zalis:
        return None
    values = {"--offsets": layout.offsets, "--layout": layout.inverted, "--zalis-form": options.zalis_form}
    values["--per-section"] = truth.per_section
    inputs = {"affinities": volume, "truth": truth.labels, "mask": truth.mask}
    recipe = Recipe("evaluate", 1, inputs, values, version_1=fingerprint("zalis", *values.values()))
    info = volume.info.replace(dtype=np.int64, channels=6, attrs={"channels": _CHANNELS}, colour=False)
    writing = WriteOptions(overwrite=options.overwrite)
    return job.output(options.save_zalis, info, recipe=recipe, options=writing, protected=protected)


def score_zalis(
    affinities: Affinities, truth: Truth, output: VolumeOutput | None, saved: str
) -> dict[str, Any]:
    """For each form of ZALIS, its error with the counts of pairs. `output` gets the weights of `saved`."""
    if not affinities.axes().any():
        if output:
            raise InputError("The affinities link no neighbouring voxels, so they have no ZALIS weights.")
        return {}
    labels, mask = truth.labels.read(), truth.mask.read() if truth.mask else None
    sizes = np.count_nonzero(labels if mask is None else labels * mask, axis=(1, 2)).tolist()
    if truth.per_section:  # without the edges along z, no path and no counted pair leaves its section
        affinities = Affinities(affinities.nearest()[1:], DEFAULT_OFFSETS[1:])
    pairs = sum(size * (size - 1) // 2 for size in (sizes if truth.per_section else [sum(sizes)]))
    errors = {}
    for form in ("plain", "constrained"):
        found = weigh(affinities, labels, constrained=form == "constrained", mask=mask)
        counts = {"tp": found.tp, "tn": found.tn, "fp": found.fp, "fn": found.fn}
        errors[form] = {"rand_error": (found.fp + found.fn) / max(pairs, 1), **counts}
        if output and not output.finished and form == saved:
            for part in pieces(output.info, output.chunks):
                output.write(
                    part, np.concatenate([each[:, *part.slices] for each in (found.merger, found.splitter)])
                )
            output.commit()
    return {"zalis": errors}
