"""What a user may choose about `volnet evaluate`."""

from dataclasses import dataclass

import numpy as np

from volnet.errors import InputError
from volnet.jobs.cluster import Cluster
from volnet.metrics.options import AffinityOptions, ScoringOptions, SkeletonOptions
from volnet.options import MASK, OVERWRITE, REGION, REGION_OF, THREADS, Options, number, option, text
from volnet.volumes import Name, ReadOptions
from volnet.volumes.labels import LabelOptions


@dataclass(frozen=True)
class EvaluateOptions(Options):
    mask: Name | np.ndarray | None = MASK.field(help="Score only where this is not 0. It may be coarser.")
    labels: LabelOptions = LabelOptions()
    scoring: ScoringOptions = ScoringOptions()
    tracing: SkeletonOptions = SkeletonOptions()
    worst: int | None = option(
        None,
        "List the N worst errors of each kind.  [default: 5, but none for an array without a report, "
        "and in JSON all along skeletons]",
        number(int),
        "N",
    )
    affinities: AffinityOptions = AffinityOptions()
    report: str | None = option(
        None, "Write a page with the scores, the sweep and pictures of the worst errors.", text, "FILE.html"
    )
    raw: Name | np.ndarray | None = option(None, "The image under the report's pictures.", text, "VOLUME")
    out: str | None = option(
        None,
        "Also save the scores, as --json prints them. A repeated command then resumes.",
        text,
        "FILE.json",
    )
    overwrite: bool = OVERWRITE.field()
    region: str | None = REGION.field()
    region_of: Name | None = REGION_OF.field()
    reading: ReadOptions = ReadOptions()
    threads: int | None = THREADS.field()
    cluster: Cluster = Cluster()

    def check(self) -> None:
        if self.raw is not None and not self.report:
            raise InputError(
                "--raw is the image for the pictures of --report. Give that too, or leave it out."
            )
        if not self.out and (for_out := sorted(self.cluster.given().keys() - {"workers"})):
            raise InputError(
                f"With --{for_out[0].replace('_', '-')}, the work is kept beside the file that the scores go "
                "to. Give --out FILE.json, in a folder that every machine sees."
            )
        if self.affinities.save_zalis and (self.out or self.cluster.workers):
            raise InputError(
                "--save-zalis needs the whole volume in one process. Leave out --out and --workers."
            )
