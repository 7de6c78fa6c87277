"""`volnet proofread`: ask about the doubtful places of a segmentation, and apply the answers."""

import functools
import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from volnet.affinities.layouts import LAYOUT, OFFSETS, Offsets
from volnet.commands.segment import SegmentOptions, _open_source
from volnet.commands.view import ViewOptions
from volnet.errors import InputError
from volnet.files.recipe import fingerprint, plain
from volnet.geometry import Triple
from volnet.jobs.cluster import Cluster
from volnet.jobs.job import TemporaryJob
from volnet.jobs.runner import run_job
from volnet.kernels import graph as kernels
from volnet.options import BLOCK, REGION, THREADS, Options, number, option, takes, text
from volnet.progress import Progress, silent
from volnet.proofreading import labels
from volnet.proofreading.folder import (
    FRAGMENTS,
    OWN_NAMES,
    RECORD,
    Record,
    content_digest,
    is_project,
    locked,
)
from volnet.segmentation.methods import METHODS
from volnet.segmentation.options import THRESHOLDS, SegmentingOptions
from volnet.volumes import Name, ReadOptions, WriteOptions, open_volume, relative_name

if TYPE_CHECKING:
    from volnet.proofreading.project import Project

_OF_SEGMENT, _OF_VIEW = SegmentOptions.declared(), ViewOptions.declared()
_MOST_SHOWN = 10  # contradictions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartOptions(Options):
    """Those of `segment` that shape a project."""

    threshold: tuple[float, ...] = THRESHOLDS.field(help="Start from the segments at this threshold.")
    segmenting: SegmentingOptions = SegmentingOptions()
    layout: str | None = LAYOUT.field()
    offsets: Offsets | None = OFFSETS.field()
    fragments: Any = _OF_SEGMENT["fragments"].field()
    mask: Any = _OF_SEGMENT["mask"].field()
    region: str | None = REGION.field()
    reading: ReadOptions = ReadOptions()

    def check(self) -> None:
        if len(self.threshold) > 1:
            raise InputError("A project starts from one segmentation. Give one --threshold.")


@dataclass(frozen=True)
class ProofreadOptions(Options):
    affinities: str | None = option(None, "Start the project from these affinities.", text, "VOLUME")
    raw: str | None = option(None, "The image to show and to train on. It is remembered.", text, "VOLUME")
    list: int | None = option(None, "Print the N best open questions as CSV: a,b,z,y,x.", number(int), "N")
    out: str | None = option(None, "Write the labels with every answer applied.", text, "VOLUME")
    webknossos: str | None = option(
        None, "Write the fragments' graph as an agglomerate attachment for webKnossos.", text, "FOLDER"
    )
    learn: bool = option(
        False, "In what is written, also join the segments that a model refitted to the answers would join."
    )
    port: int | None = _OF_VIEW["port"].field()
    any_user: bool = _OF_VIEW["any_user"].field()
    starting: StartOptions = StartOptions()
    threads: int | None = THREADS.field()
    memory: int | None = _OF_SEGMENT["memory"].field()
    block: Triple | None = BLOCK.field(help="Voxels in each block of --out.  [default: whole chunks]")
    cluster: Cluster = Cluster()
    writing: WriteOptions = WriteOptions()

    @property
    def serves(self) -> bool:
        return self.list is None and not self.out and not self.webknossos

    def check(self) -> None:
        if any(isinstance(each, np.ndarray) for each in self.given().values()):
            raise InputError("A project is made from volumes in files. Give their names, and no arrays.")
        for_labels = {*self.cluster.given(), *self.writing.given(), *self.given().keys() & {"block"}}
        for_labels |= self.given().keys() & {"learn"}
        if not self.out and (
            given := sorted(for_labels - ({"overwrite", "learn"} if self.webknossos else set()))
        ):
            raise InputError(
                f"--{given[0].replace('_', '-')} is for writing labels. Give --out, or leave it out."
            )
        if self.webknossos and self.cluster.given():
            raise InputError("--webknossos is written by one process. Give it in a command of its own.")
        if not self.serves and (self.port is not None or self.any_user):
            raise InputError("--list, --out and --webknossos serve no page. Leave out --port and --any-user.")


@takes(ProofreadOptions)
def proofread(
    folder: Name,
    *,
    options: ProofreadOptions,
    progress: Progress = silent,
    announce: Callable[[str], None] = print,
) -> dict[str, Any]:
    """Open the project in `folder`, or start it from `affinities` with the options of `segment`.

    Without `list`, `out` and `webknossos`, it serves the page until stopped, and will `announce` its address.
    Otherwise it returns the object that `--json` prints. Its `questions` each have `a`, `b`, `z`, `y`, `x`,
    whether those fragments are `joined` now, the `probability` that this is wrong, and the expected `gain` in
    bits of VOI.
    """
    from volnet.proofreading.project import Project

    path = Path(folder).expanduser()
    with kernels.running.using_threads(options.threads):
        _prepare(path, options, progress)
    project = Project(path)
    contradictions = project.contradictions
    if len(contradictions) > _MOST_SHOWN:
        log.warning("%d answers are overruled by later ones. --json lists them all.", len(contradictions))
    for each in contradictions[-_MOST_SHOWN:]:
        log.warning(each)
    if options.serves:
        from volnet.proofreading.page import serve

        serve(project, port=options.port or 0, any_user=options.any_user, announce=announce)
    report: dict[str, Any] = {"answers": len(project.answers), "contradictions": contradictions}
    if options.list is not None:
        report["questions"] = [
            {"a": each.a, "b": each.b, **dict(zip("zyx", each.position, strict=True))}
            | {"joined": each.joined, "probability": each.probability, "gain": each.gain}
            for each in (project.questions(options.list) if options.list else ())
        ]
    if options.out or options.webknossos:
        report |= _write(project, options, progress)
    return report


def _absolute(name: Name | None) -> str | None:
    return None if name is None else relative_name(name, Path.cwd())


def _prepare(folder: Path, options: ProofreadOptions, progress: Progress) -> None:
    """Start the project if need be. Otherwise refuse other affinities or options, and note new names."""
    given = plain(options.starting.given())
    given |= {key: _absolute(given[key]) for key in given.keys() & {"mask", "fragments"}}
    if options.raw:
        open_volume(options.raw, options.starting.reading.secondary()).close()
    if options.affinities and not (is_project(folder) and Record.read(folder).ready):
        _start(folder, given, options, progress)
    record = Record.read(folder)
    known = {"threshold": [record.threshold]} | record.options
    if other := sorted(key for key, value in given.items() if value != known.get(key)):
        raise InputError(
            f"{folder} was not started with this --{other[0].replace('_', '-')}, and its answers name its "
            "own fragments. Leave the option out, or start a project in another folder."
        )
    if options.affinities:
        with open_volume(options.affinities, ReadOptions.of(record.options)) as volume:
            if content_digest(volume) != record.digest:
                raise InputError(
                    f"{folder} was started from other affinities than {options.affinities} holds now, and "
                    "its answers name their fragments. Leave out --affinities, or choose another folder."
                )
    affinities, raw = _absolute(options.affinities) or record.affinities, _absolute(options.raw) or record.raw
    if (moved := replace(record, affinities=affinities, raw=raw)) != record:
        moved.write(folder)


def _start(folder: Path, given: dict[str, Any], options: ProofreadOptions, progress: Progress) -> None:
    from volnet.proofreading.starting import start

    if options.cluster.dry_run:
        raise InputError(
            f"--dry-run writes nothing, and {folder} is not started yet. Start it with --list 0."
        )
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a project is a folder. Choose another name.")
    if not is_project(folder) and (taken := [name for name in OWN_NAMES if (folder / name).exists()]):
        raise InputError(f"{folder} holds {taken[0]}, but no {RECORD}. Move it, or choose another folder.")
    assert options.affinities
    segmenting = SegmentOptions.of(options.starting.given())
    with TemporaryJob() as job:
        source = _open_source(options.affinities, folder / FRAGMENTS, segmenting, job)
        if not source.method.merges:
            merging = " or ".join(name for name, kind in METHODS.items() if kind.merges)
            raise InputError(
                f"{source.method.name} makes no fragments to proofread. Give --method {merging}."
            )
        (threshold,) = segmenting.thresholds_for(source.first, source.method)
        digest = content_digest(job.enter(open_volume(options.affinities, segmenting.reading)))
        info, name = source.first.info, relative_name(options.affinities, Path.cwd())
        model = getattr(source.method, "model", None)
        record = Record(
            name, digest, None, given, info.shape, info.voxel_size, threshold, model and model.record()
        )
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            if not (is_project(folder) and Record.read(folder).ready):  # another command may have been first
                start(folder, record, source, options.memory, progress)


def _write(project: "Project", options: ProofreadOptions, progress: Progress) -> dict[str, Any]:
    from volnet.proofreading import webknossos
    from volnet.proofreading.forest import answered_ids

    forest, record = project.forest, project.record
    report: dict[str, Any] = {}
    if options.learn:
        from volnet.proofreading.learning import learned_joins

        joins = learned_joins(forest, record, project.checked())
        log.info("The refitted model makes %d more joins.", len(joins))
        forest.follow(np.concatenate([forest.answers, joins]))
        report["learned_joins"] = len(joins)
    digest = hashlib.sha256(forest.segments.data).hexdigest()
    if options.webknossos:
        path, of_graph = Path(options.webknossos), fingerprint(record.digest, digest, forest.answers)
        if webknossos.is_exported(path, of_graph, overwrite=options.writing.overwrite):
            log.info("%s is up to date.", path)
        else:
            with open_volume(project.fragments) as fragments:
                webknossos.export(forest, fragments, path, of_graph, progress)
            log.info("Wrote %s, for the fragments in %s.", path, project.fragments)
    if options.out:
        ids = functools.partial(answered_ids, project.folder, forest.answers)
        protected = project.affinities, project.raw, *map(record.options.get, ("mask", "fragments"))
        names = project.fragments, options.out
        opener = functools.partial(
            labels.open_job, *names, ids, digest, protected, options.writing, options.block
        )
        report |= run_job(opener, options.cluster, progress)
    return report
