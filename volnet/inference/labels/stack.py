"""One stack or time point on its way to labels: what is read, what is predicted, and how that is cut."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from volnet.affinities.edges import Affinities
from volnet.affinities.layouts import resolve_layout
from volnet.affinities.stored import layout_of
from volnet.errors import InputError
from volnet.files.recipe import Recipe
from volnet.geometry import Box
from volnet.inference.empty import is_blank
from volnet.inference.job import recipe_of
from volnet.inference.labels.grids import Resampling
from volnet.inference.labels.options import LabellingOptions
from volnet.inference.layout import regrid
from volnet.inference.loaded import LoadedModel
from volnet.inference.plan import Plan
from volnet.inference.results import Result
from volnet.inference.sources import Inputs, Sources, describe_voxel_sizes
from volnet.jobs.job import Job
from volnet.jobs.stores import InFiles
from volnet.network.model import Model
from volnet.segmentation.outputs import labels_info
from volnet.segmentation.source import Source
from volnet.volumes import View, Volume, VolumeInfo, align, as_labels, crop, resampling

if TYPE_CHECKING:
    from volnet.inference.prepare import Planner


class Stack:
    """Making one refuses what the descriptions show to be wrong. Images up to `held` bytes are read once."""

    def __init__(
        self,
        loaded: LoadedModel,
        given: Inputs,
        options: LabellingOptions,
        held: int = 0,
        fragments: Volume | None = None,
    ) -> None:
        model = loaded.model
        self.loaded, self.given, self.options = loaded, given, options
        if options.normalize == "model" and any(n.method == "unknown" for n in model.normalization.values()):
            raise InputError(
                f"{loaded.name} was imported without saying how its input is scaled. Import it again with "
                "--normalize, or add --normalize none to use the values as they are."
            )
        self.image = given.images[model.spec.graph.inputs[0]]
        self.resampling = None if options.ignore_voxel_size else Resampling.if_needed(model, given)
        if self.resampling and options.about_fragments:
            raise InputError(
                f"--{options.about_fragments[0].replace('_', '-')} needs the image on the model's grid. "
                f"{describe_voxel_sizes(model, self.image)} Use `volnet convert --resample`."
            )
        self.inputs = images, region, mask = self.resampling.inputs if self.resampling else given
        images = {
            node: _read_once(each) if each.info.nbytes <= held else each for node, each in images.items()
        }
        self.sources = Sources(model, images, region, mask, options)
        if self.resampling:  # which smooths the noise
            self.sources.as_stored = list(given.images.values())
        self.result = Result(
            self.sources, segmented_node(model, options.node), options.affinity_dtype, raw=False
        )
        info, self.name = self.result.info, f"The prediction for {self.image.name}"
        self.layout = resolve_layout(
            self.name, info.array_shape, layout=options.layout, offsets=options.offsets, attrs=info.attrs
        )
        self.unpredicted = View(self.image, info, _not_yet)
        self.unpredicted.name = loaded.name
        self.method = options.method_for(self.unpredicted)
        self.thresholds = options.thresholds_for(self.unpredicted, self.method)
        self.fragments = fragments and self._placed(as_labels(fragments))
        self.segmented = labels_info(info, options.dtype)
        """The labels on the prediction's grid."""
        written = self.returned(View(self.image, self.segmented, _not_yet)).info
        self.info = VolumeInfo(written.shape, written.dtype, None, written.voxel_size, written.offset)

    def _placed(self, fragments: Volume) -> Volume:
        """As with `segment --region`, fragments that state no place are those of the whole image."""
        image = self.image.info
        if not fragments.info.offset and fragments.info.shape == image.shape:
            place = fragments.info.replace(voxel_size=image.voxel_size, offset=image.offset or (0, 0, 0))
            fragments = View(fragments, place, fragments.read)
        return align(self.unpredicted, fragments)[0]

    @functools.cached_property
    def kept(self) -> Volume:
        """`unpredicted`, without any last channels that the method never reads, such as long-range ones."""
        info, offsets, options = self.unpredicted.info, self.layout.offsets, self.options
        # The survey for a background looks at every channel.
        if "offsets" not in info.attrs or options.layout or options.offsets or self.method.background is None:
            return self.unpredicted
        used = self.method.prepare(Affinities(np.zeros((len(offsets), 1, 1, 1), np.uint8), offsets)).offsets
        if not 1 < len(used) < len(offsets) or used != offsets[: len(used)]:
            return self.unpredicted
        info = info.replace(
            channels=len(used), attrs={**info.attrs, "offsets": info.attrs["offsets"][: len(used)]}
        )
        return View(self.unpredicted, info, _not_yet)

    def planner(self, job: Job) -> "Planner":
        from volnet.inference.prepare import Planner

        return Planner(self.loaded, self.sources, [self.result], job)

    def returned(self, labels: Volume) -> Volume:
        """Labels as they are written."""
        return self.resampling.back(labels) if self.resampling else labels

    def extended(self, cutting: Recipe) -> Recipe:
        """A recipe of `segment` with that of `infer` in the place of its input, which need not exist."""
        predicting = recipe_of(self.loaded, self.sources, self.given, self.result)
        own = {
            "revision of segmenting": cutting.revision,
            "resampling": self.resampling and (self.resampling.voxel_size, resampling.REVISION),
            "labels' description": self.info,
        }
        inputs = {**predicting.inputs, "--fragments": self.fragments}
        return Recipe("predict", predicting.revision, inputs, {**predicting.values, **cutting.values, **own})

    def source(self, predicted: Volume) -> Source:
        """What is segmented, before any look at its values."""
        mask, layout, box = self.sources.mask, self.sources.layout, self.result.box

        def read_mask(part: Box) -> np.ndarray:
            assert mask
            return layout.read_mask(mask, self.result.node, part.shift(box.start))

        on_grid = mask and View(mask, VolumeInfo(box.shape, np.dtype(bool)), read_mask)
        read = self.layout
        if (channels := predicted.info.channels) != self.result.info.channels:  # as are `kept`
            read = replace(read, offsets=read.offsets[:channels])
        return Source(predicted, read, self.method, on_grid, self.fragments)

    def surveyed(self, predicted: Volume) -> Source:
        """With what only the finished prediction tells, and checked as `segment` checks a file."""
        layout_of(predicted, self.options.layout, self.options.offsets)
        source = self.source(predicted)
        return source.with_survey(False, self.method.background).surveyed()  # a net's bytes run to 255

    def share(self, plan: Plan, index: int) -> Box:
        """The voxels of the prediction that a block gives."""
        layout = replace(self.sources.layout, region=self.sources.layout.region.intersect(plan.tiling.box))
        return layout.share(plan.tiling[index], self.result.node).relative_to(self.result.box)

    def touching(self, plan: Plan, box: Box) -> list[int]:
        """The blocks that may give any of these voxels of the prediction."""
        graph, grown = self.sources.layout.graph, box.shift(self.result.box.start).grow(1)
        return plan.tiling.touching(regrid(graph, grown, self.result.node, graph.outputs[0]))

    def files(self, plan: Plan, job: Job) -> InFiles:
        """A place for the prediction in the job's folder."""

        def blocks(box: Box) -> list[Box]:
            return [self.share(plan, index) for index in self.touching(plan, box)]

        return InFiles(self.name, self.kept.info, job, blocks, int(np.argmax(plan.tiling.counts)))

    def is_blank(self) -> bool:
        region = self.given.region
        return is_blank(self.sources.first if region == self.image.info.box else crop(self.image, region))


def segmented_node(model: Model, named: str | None) -> str:
    """The output that the user named, or else the first that training segmented or that says what it is."""
    graph = model.spec.graph
    if named:
        graph.check_names({named: None}, "output")
        return named
    for key in ("threshold", "offsets", "layout"):
        if found := [node for node in graph.outputs if key in model.outputs.get(node, {})]:
            return found[0]
    if len(graph.outputs) > 1:
        raise InputError(
            f"The net has the outputs {', '.join(graph.outputs)}. Give --node to name the one to segment."
        )
    return graph.outputs[0]


def _read_once(volume: Volume) -> Volume:
    whole = functools.cache(volume.read)
    return View(volume, volume.info, lambda box: whole()[..., *box.slices].copy())


def _not_yet(box: Box) -> np.ndarray:
    raise RuntimeError("only the description of this volume is known")
