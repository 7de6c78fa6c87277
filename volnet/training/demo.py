"""`volnet demo`: the whole pipeline, on two generated volumes."""

import contextlib
import functools
import logging
import os
from pathlib import Path
from typing import Any

from volnet.commands.infer import infer
from volnet.errors import InputError
from volnet.metrics.job import evaluate_files
from volnet.progress import Progress
from volnet.report.files import check_drawing
from volnet.report.sections import draw_section
from volnet.segmentation.job import segment_files
from volnet.synthetic import VOXEL_SIZE, generate_tissue
from volnet.training.job import train
from volnet.volumes import AS_STATED, WriteOptions, open_volume, read_volume, write_volume
from volnet.volumes.source import StoredVolume

SHAPES = {"train": (96, 96, 128), "test": (64, 128, 128)}
STEPS = 300
MODEL, PICTURE = "model", "result.png"
VIEWED = ("test_raw", "affinities", "segments")
_VOLUMES = (*VIEWED, "train_raw", "train_labels", "test_labels")
_MOST_MINUTES = 1

log = logging.getLogger(__name__)


def volume_name(folder: Path, volume: str) -> str:
    return str(folder / f"{volume}.h5")


def _refuse_the_users(name: str) -> None:
    """The user did not choose these names, so not even --overwrite replaces a file of theirs."""
    if not os.path.lexists(name):
        return
    with contextlib.suppress(InputError), open_volume(name, AS_STATED.secondary()) as volume:
        if isinstance(volume, StoredVolume) and volume.source.record:
            return
    raise InputError(f"{name} exists, and the demo did not write it. Move it, or choose another folder.")


def run_demo(
    folder: Path, *, steps: int | None, overwrite: bool, progress: Progress, **runtime: Any
) -> dict[str, Any]:
    """Train on one volume, segment another, draw the result, and return its scores."""
    name = functools.partial(volume_name, folder)
    picture = check_drawing(folder / PICTURE)
    for volume in _VOLUMES:
        _refuse_the_users(name(volume))

    log.info("1/4  Generating two volumes of tissue in %s.", folder)
    for seed, (part, shape) in enumerate(SHAPES.items()):
        for kind, array in zip(("raw", "labels"), generate_tissue(shape, seed), strict=True):
            write_volume(name(f"{part}_{kind}"), array, voxel_size=VOXEL_SIZE, overwrite=overwrite)

    log.info("2/4  Training a U-Net on the first.")
    model = train(
        "unet",
        raw=name("train_raw"),
        labels=name("train_labels"),
        out=folder / MODEL,
        steps=steps or STEPS,
        minutes=None if steps else _MOST_MINUTES,
        overrides=[f"train.validate_every={STEPS}"],
        overwrite=overwrite,
        progress=progress,
        **runtime,
    )["model"]

    log.info("3/4  Predicting the affinities of the second.")
    infer(model, name("test_raw"), name("affinities"), overwrite=overwrite, progress=progress, **runtime)

    log.info("4/4  Segmenting them, and scoring the segments.")
    threads, writing = runtime.get("threads"), WriteOptions(overwrite=overwrite)
    segment_files(name("affinities"), name("segments"), write_options=writing, threads=threads)
    scores = evaluate_files(name("segments"), name("test_labels"), threads=threads)
    draw_section(
        picture,
        read_volume(name("test_raw")),
        read_volume(name("affinities")),
        {"Segments": read_volume(name("segments")), "Truth": read_volume(name("test_labels"))},
        f"A generated volume that the net has not seen: VOI {scores['voi']:.3f} bits",
    )
    return scores
