"""The options of every job that reads labels and writes something for each object."""

from dataclasses import dataclass

from volnet.geometry import Triple
from volnet.jobs.cluster import Cluster
from volnet.options import BLOCK, MEMORY, OVERWRITE, REGION, REGION_OF, THREADS, Options
from volnet.volumes import Name, ReadOptions
from volnet.volumes.labels import LabelOptions


@dataclass(frozen=True)
class ObjectOptions(Options):
    labels: LabelOptions = LabelOptions()
    threads: int | None = THREADS.field()
    memory: int | None = MEMORY.field(help="Memory to plan for in each process, such as 8G.  [default: 1G]")
    block: Triple | None = BLOCK.field()
    cluster: Cluster = Cluster()
    region: str | None = REGION.field()
    region_of: Name | None = REGION_OF.field()
    reading: ReadOptions = ReadOptions()
    overwrite: bool = OVERWRITE.field()
