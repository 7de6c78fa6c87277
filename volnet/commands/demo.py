"""`volnet demo`: the whole pipeline, on two generated volumes."""

import contextlib
import functools
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import volnet
from volnet.errors import InputError
from volnet.network.runtime import Runtime
from volnet.options import OVERWRITE, Options, number, option, takes
from volnet.progress import Progress, silent
from volnet.volumes import AS_STATED, Name, open_volume
from volnet.volumes.source import StoredVolume

SHAPES = {"train": (96, 96, 128), "test": (64, 128, 128)}
STEPS = 300
MODEL, PICTURE = "model", "result.png"
VIEWED = ("test_raw", "affinities", "segments")
_VOLUMES = (*VIEWED, "train_raw", "train_labels", "test_labels")
_MOST_MINUTES = 1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DemoOptions(Options):
    steps: int | None = option(
        None, f"Steps to train.  [default: {STEPS}, or one minute]", number(int, 1), "N"
    )
    runtime: Runtime = Runtime()
    overwrite: bool = OVERWRITE.field()


def volume_name(folder: Name, volume: str) -> str:
    return str(Path(folder, f"{volume}.h5"))


def _refuse_the_users(name: str) -> None:
    """The user did not choose these names, so not even --overwrite replaces a file of theirs."""
    if not os.path.lexists(name):
        return
    with contextlib.suppress(InputError), open_volume(name, AS_STATED.secondary()) as volume:
        if isinstance(volume, StoredVolume) and volume.source.record:
            return
    raise InputError(f"{name} exists, and the demo did not write it. Move it, or choose another folder.")


@takes(DemoOptions)
def demo(
    folder: Name = "volnet-demo", *, options: DemoOptions, progress: Progress = silent
) -> dict[str, Any]:
    """Train on one generated volume and segment another. Returns the scores, and the path of a "picture"."""
    from volnet.report.files import check_drawing
    from volnet.report.sections import draw_section
    from volnet.synthetic import VOXEL_SIZE, generate_tissue

    if Path(folder).exists() and not Path(folder).is_dir():
        raise InputError(f"{folder} is a file, and the demo writes into a folder. Choose another name.")
    name, overwrite = functools.partial(volume_name, folder), options.overwrite
    threads = options.runtime.threads
    running = {"overwrite": overwrite, "progress": progress, **options.runtime.given()}
    picture = check_drawing(Path(folder, PICTURE))
    for volume in _VOLUMES:
        _refuse_the_users(name(volume))

    log.info("1/4  Generating two volumes of tissue in %s.", folder)
    for seed, (part, shape) in enumerate(SHAPES.items()):
        for kind, array in zip(("raw", "labels"), generate_tissue(shape, seed), strict=True):
            volnet.write_volume(name(f"{part}_{kind}"), array, voxel_size=VOXEL_SIZE, overwrite=overwrite)

    log.info("2/4  Training a U-Net on the first.")
    model = volnet.train(
        "unet",
        raw=name("train_raw"),
        labels=name("train_labels"),
        out=Path(folder, MODEL),
        steps=options.steps or STEPS,
        minutes=None if options.steps else _MOST_MINUTES,
        overrides=[f"train.validate_every={STEPS}"],
        **running,
    )["model"]

    log.info("3/4  Predicting the affinities of the second.")
    volnet.infer(model, name("test_raw"), name("affinities"), **running)

    log.info("4/4  Segmenting them, and scoring the segments.")
    volnet.segment(name("affinities"), name("segments"), overwrite=overwrite, threads=threads)
    scores = volnet.evaluate(name("segments"), name("test_labels"), worst=0, threads=threads)
    raw, affinities, segments, truth = (volnet.read_volume(name(each)) for each in (*VIEWED, "test_labels"))
    title = f"A generated volume that the net has not seen: VOI {scores['voi']:.3f} bits"
    draw_section(picture, raw, affinities, {"Segments": segments, "Truth": truth}, title)
    return scores | {"picture": str(picture)}
