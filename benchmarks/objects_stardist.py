"""Train StarDist for so many minutes, and label one stack. objects.py runs this in StarDist's environment.

The settings are those of StarDist's 3D example: 96 rays and a grid that follow the objects' anisotropy, two
patches a step, flips and turns within sections, changes of intensity, and thresholds that are optimised on
held-out data. Only the steps count against the minutes: loading, validation's last pass and the search for
thresholds come on top.
"""

import argparse
import time
from pathlib import Path

import keras
import numpy as np
import tifffile
from csbdeep.utils import normalize
from scipy import ndimage
from stardist import Rays_GoldenSpiral, calculate_extents, fill_label_holes
from stardist.models import Config3D, StarDist3D

HELD_OUT = 0.15  # of the labelled voxels


class Deadline(keras.callbacks.Callback):
    def __init__(self, minutes: float) -> None:
        super().__init__()
        self.seconds, self.steps, self.began = 60 * minutes, 0, 0.0

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self.began = self.began or time.monotonic()  # the first step compiles the net
        self.steps += 1
        self.model.stop_training = time.monotonic() - self.began >= self.seconds


def read_image(path: Path) -> np.ndarray:
    return normalize(tifffile.imread(path), 1, 99.8)


def augment(image: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    turns, step = np.random.randint(4), np.random.choice([-1, 1])
    image, labels = (np.rot90(each, turns, (1, 2))[:, ::step] for each in (image, labels))
    return image * np.random.uniform(0.6, 2) + np.random.uniform(-0.2, 0.2), labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("image", "labels", "model", "input", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--patch", nargs=3, type=int, required=True)
    options = parser.parse_args()
    keras.utils.set_random_seed(options.seed)

    image, labels = read_image(options.image), tifffile.imread(options.labels)
    labels = fill_label_holes(ndimage.label(labels)[0] if len(np.unique(labels)) == 2 else labels)
    extents = calculate_extents(labels)
    anisotropy = tuple((extents.max() / extents).tolist())
    grid = tuple(1 if each > 1.5 else 2 for each in anisotropy)

    # The held-out slab lies across the axis that the most objects would fit along.
    axis = int(np.argmax(np.divide(labels.shape, extents)))
    before = np.cumsum(np.count_nonzero(np.moveaxis(labels, axis, 0), axis=(1, 2)))
    at = int(np.searchsorted(before, (1 - HELD_OUT) * before[-1]))
    (image, held_image), (labels, held_labels) = (np.split(each, [at], axis) for each in (image, labels))
    unit = 4 * np.array(grid)  # the net pools twice
    patch = np.minimum(options.patch, image.shape) // unit * unit
    patch[1:] = patch[1:].min() // unit[1:].max() * unit[1:].max()  # square, so that it can be turned
    lacking = [(0, max(size - has, 0)) for size, has in zip(patch, held_image.shape, strict=True)]
    validation = [[np.pad(each, lacking, "reflect")] for each in (held_image, held_labels)]

    config = Config3D(
        rays=Rays_GoldenSpiral(96, anisotropy=anisotropy),
        grid=grid,
        anisotropy=anisotropy,
        train_patch_size=tuple(patch.tolist()),
        train_batch_size=2,
        train_tensorboard=False,
    )
    model = StarDist3D(config, options.model.name, str(options.model.parent))
    model.prepare_for_training()
    model.callbacks.append(deadline := Deadline(options.minutes))
    model.train([image], [labels], validation_data=validation, augmenter=augment)
    print(
        f"{deadline.steps} steps, with patches of {config.train_patch_size} and the grid {grid}", flush=True
    )
    model.optimize_thresholds([held_image], [held_labels])
    image = read_image(options.input)
    found, _ = model.predict_instances(image, n_tiles=model._guess_n_tiles(image), show_tile_progress=False)
    tifffile.imwrite(options.output, found.astype(np.uint32), photometric="minisblack")


if __name__ == "__main__":
    main()
