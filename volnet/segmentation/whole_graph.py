"""The stage "graph" as one task, which holds all fragments and contacts.

It leaves starts-<level>.npy, ids-<output>.npy, kept-<output>.npy and graph.csv in the job's folder.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from volnet.jobs.stages import Stage
from volnet.segmentation import budget, graph_file
from volnet.segmentation.cuts import cut
from volnet.segmentation.joining import Joined, Records
from volnet.segmentation.pieces import narrowed
from volnet.segmentation.regions import RegionGraph

if TYPE_CHECKING:
    from volnet.segmentation.stages import Key, Segmentation

_SECONDS = 20e-9  # for each voxel


class InOneTask:
    def __init__(self, planned: "Segmentation") -> None:
        self.planned, self.job, seconds = planned, planned.job, _SECONDS * planned.source.box.size
        self.stages = [Stage("graph", "Merging", 1, lambda *_: self._merge(), seconds=seconds)]

    def ids(self, key: "Key", block: int) -> np.ndarray:
        """Those of a block's pieces in an output."""
        starts = self._load(f"starts-{self.planned.level_of(key)}")
        return self._load(f"ids-{key}")[starts[block] : starts[block + 1]]

    def kept(self, key: "Key", written: int) -> np.ndarray:
        """Ids that are not dropped, in rising order. Those of this written block are among them."""
        return self._load(f"kept-{key}")

    def count(self, key: "Key") -> int:
        count = int(self._load(f"ids-{key}").max())
        return int((self._load(f"kept-{key}") <= count).sum()) if self.planned.drops(key) else count

    def _save(self, name: str, array: np.ndarray) -> None:
        with self.job.saving(f"{name}.npy") as file:
            np.save(file, array)

    def _load(self, name: str) -> np.ndarray:
        return np.load(self.job.folder / f"{name}.npy", mmap_mode="r")

    def _merge(self) -> None:
        planned, method = self.planned, self.planned.source.method
        for level, served in planned.levels.items():
            fragments = Joined(planned.source, Records(self.job, planned.tiling, level), planned.limit)
            self._save(f"starts-{level}", fragments.starts)
            if "fragments" in planned.outputs:
                self._save_ids("fragments", fragments.ids)
            graph = self._read_graph(planned.saved, fragments) if planned.saved else None
            if planned.graph:
                graph = method.merge(fragments, None)
                with self.job.saving(graph_file.SAVED_AS) as file:
                    graph_file.write_graph(file, graph, fragments, planned.graph.partial.stamp.fingerprint)
            for each in cut(fragments, served, method, graph):
                self._save_ids(each.threshold, fragments.ids if each.ids is None else each.ids[fragments.ids])

    def _read_graph(self, path: Path, fragments: Joined) -> RegionGraph:
        with self.planned.abandoning():
            rows = graph_file.count_rows(path)
        fragments.limit.require(  # more memory makes no other job, so this refusal keeps the blocks
            budget.saved_graph_bytes(fragments.count, len(fragments.ids), rows),
            f"graph of {fragments.count} fragments and {rows} contacts in {path}",
        )
        with self.planned.abandoning():
            return graph_file.read_graph(path, fragments)

    def _save_ids(self, key: "Key", ids: np.ndarray) -> None:
        """Store the id that each piece gets in an output."""
        planned = self.planned
        planned.require_numbers(key, int(ids.max()))
        self._save(f"ids-{key}", narrowed(ids))
        if planned.drops(key):
            kept = planned.dropping.kept(planned.labels(key), planned.written.block, self.job.progress)
            self._save(f"kept-{key}", kept)
