"""What a segmentation writes: labels for each threshold, and perhaps its fragments and their graph."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from volnet.errors import InputError
from volnet.files.recipe import Recipe
from volnet.geometry import Triple
from volnet.jobs.file_output import FileOutput
from volnet.jobs.folder_output import FolderOutput
from volnet.jobs.job import Job
from volnet.jobs.output import StagedOutput
from volnet.jobs.templates import Template
from volnet.jobs.volume_output import VolumeOutput
from volnet.kernels.graph.indices import index_type
from volnet.segmentation import graph_file, graph_folder
from volnet.segmentation.dropping import KEEP_ALL, DropOptions
from volnet.segmentation.job_options import SegmentationOptions
from volnet.segmentation.recipes import Recipes
from volnet.volumes import Name, VolumeInfo, WriteOptions, parse_name
from volnet.volumes.partial import DEFAULT_DATASET, place_of


def labels_info(segmented: VolumeInfo, dtype: np.dtype | None) -> VolumeInfo:
    """Unless a type is given, it is the narrowest that is sure to number them."""
    wide = np.dtype(f"u{np.dtype(index_type(segmented.box.size)).itemsize}")
    return VolumeInfo(
        segmented.shape, dtype or wide, voxel_size=segmented.voxel_size, offset=segmented.offset
    )


def label_names(
    output: Template, thresholds: Sequence[float], others: Sequence[Name | None]
) -> dict[float, str]:
    """Each threshold's. `others` are the job's further outputs."""
    names = output.by_threshold(thresholds)
    parsed = [parse_name(each) for each in (*names.values(), *others) if each]
    if len({(place_of(each), each.dataset or DEFAULT_DATASET) for each in parsed}) < len(parsed):
        raise InputError(f"{output} and the outputs of the --save options each need a name of their own.")
    return names


def add_outputs(
    job: Job,
    names: dict[float, str],
    info: VolumeInfo,
    recipes: Recipes,
    options: SegmentationOptions,
    *,
    writing: WriteOptions,
    block: Triple | None,
    protected: Sequence[Name | None],
    extend: Callable[[Recipe], Recipe] = lambda recipe: recipe,
    dropping: DropOptions = KEEP_ALL,
) -> tuple[dict[float | str, VolumeOutput], StagedOutput | None]:
    """Those that are not finished yet, as `Segmentation` takes them. `protected` names all that is read."""
    first, method = recipes.source.first, recipes.source.method
    add = functools.partial(job.output, protected=protected, options=writing, block=block)
    outputs: dict[float | str, VolumeOutput] = {
        threshold: add(name, info, recipe=dropping.recipe(extend(recipes.labels(threshold))))
        for threshold, name in names.items()
    }
    if options.save_fragments:  # they keep what training chose, for cutting again
        keys, attrs = ["method", "threshold"] * method.knows_threshold(first) + ["min_size"], first.info.attrs
        chosen = info.replace(attrs={key: attrs[key] for key in keys if key in attrs})
        outputs["fragments"] = add(options.save_fragments, chosen, recipe=extend(recipes.fragments()))
    graph: StagedOutput | None = None
    if options.save_graph:
        kind: Callable[..., StagedOutput] = functools.partial(
            FileOutput, saved_as=graph_file.SAVED_AS, stamp_of=graph_file.stamp_of
        )
        if graph_folder.is_folder_name(options.save_graph):
            kind = functools.partial(FolderOutput, names=graph_folder.FILE_NAMES)
        path, recipe = Path(options.save_graph), extend(recipes.graph())
        graph = job.add(kind(job, path, recipe=recipe, protected=protected, overwrite=writing.overwrite))
    pending = {key: each for key, each in outputs.items() if not each.finished}
    return pending, graph if graph and not graph.finished else None
