"""`volnet train --preview`: draw the first patches that training would see, with their targets."""

import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from scipy import ndimage

from volnet.errors import InputError
from volnet.progress import Progress
from volnet.report.colours import paint_codes, paint_output, shade, value_range
from volnet.report.files import check_drawing
from volnet.report.sections import Panel, draw_rows, fullest_section
from volnet.spec.load import Spec
from volnet.training.data.sampling import Batch, Sampler
from volnet.training.dataset import open_dataset, volume_names
from volnet.volumes import ArrayVolume, read_padded

PREVIEW = "preview.png"
_PATCHES = 8
_FRAME = (1, 0.83, 0)  # around the part of an input that the output covers


def draw_preview(spec: Spec, folder: Path, *, progress: Progress) -> Path:
    """A column for each patch. Nothing else in the folder changes."""
    if not spec.data.train:
        raise InputError("--preview draws the training data, and there is none. Give --raw and --labels.")
    path = check_drawing(folder / PREVIEW, volume_names(spec))
    with open_dataset(spec) as dataset:
        sampler = dataset.load(progress).sampler
        batches = [sampler.draw(step) for step in range(math.ceil(_PATCHES / spec.train.batch))]
    # One contrast for all patches, or it would undo the changes of brightness.
    limits = {
        node: value_range(np.stack([batch.inputs[node] for batch in batches])) for node in spec.graph.inputs
    }
    patches = list(itertools.product(batches, range(spec.train.batch)))[:_PATCHES]
    columns = [list(_column(sampler, batch, index, limits)) for batch, index in patches]
    legends = (each.target.legend(each.channels) for each in sampler.objectives.values())
    legend = " ".join(dict.fromkeys(legends))
    title = f"{spec.name}: the first {_PATCHES} patches, as augmented\n{legend} Stripes count in no loss."
    draw_rows(path, list(zip(*columns, strict=True)), title, inches=1.7)
    return path.path


def _column(
    sampler: Sampler, batch: Batch, index: int, limits: Mapping[str, tuple[float, float]]
) -> Iterator[Panel]:
    """Each input with its context, also from the side, and then each output's labels and target."""
    sections = {node: fullest_section(truth.codes[index] >= 0) for node, truth in batch.truths.items()}
    output, grid = next(iter(sampler.outputs.items()))
    z = math.floor((grid.box.start[0] + sections[output] + 0.5) * grid.scale[0])
    size = sampler.data[0].stack.voxel_size or (1, 1, 1)
    for node, box in sampler.inputs.items():
        patch = batch.inputs[node][index]
        if box.shape[0] > 1:
            yield Panel(f"{node}, xz", shade(patch[:, :, box.shape[1] // 2], limits[node]), size[0] / size[2])
        picture = shade(patch[:, np.clip(z - box.start[0], 0, box.shape[0] - 1)], limits[node])
        predicted = np.zeros(picture.shape[:2], bool)
        predicted[grid.extent.intersect(box).relative_to(box).slices[1:]] = True
        picture[ndimage.binary_dilation(predicted, iterations=len(picture) // 100 + 1) & ~predicted] = _FRAME
        yield Panel(node, picture)

    first, box = next(iter(sampler.inputs.items()))
    image = ArrayVolume(batch.inputs[first][index, 0])
    for node, grid in sampler.outputs.items():
        truth, at = batch.truths[node], sections[node]
        under = grid.pick(read_padded(image, grid.extent.relative_to(box), "constant"))
        yield Panel(f"{node}: labels", paint_codes(shade(under[at], limits[first]), truth.codes[index, at]))
        target, known = truth.target[index, :, at], truth.known[index, :, at]
        yield Panel(f"{node}: target", paint_output(sampler.objectives[node].target, target, known))
