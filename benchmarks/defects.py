"""How a model scores on a volume, and on copies of it that are spoilt as real images are.

    python benchmarks/defects.py MODEL [--volume ../shared/data/fib25.h5:/test] [--region R] [--only WORD]

The volume is a group with `raw` and `labels`. Each copy is predicted and segmented with the defaults, and
scored where it still shows the specimen, or bridges it. So is the clean volume, on the same voxels.
"""

import argparse
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import volnet
from volnet.geometry import parse_region

FIB = Path(__file__).resolve().parents[2] / "shared/data/fib25.h5"


def spoilt_copies(image: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray | bool]]:
    """A name, the image, and where it is blank. One that is larger has the original in its middle."""
    rng, (depth, height, width) = np.random.default_rng(0), image.shape
    z, y, x = np.ogrid[:depth, :height, :width]
    wide, chance, middle = image.astype(np.uint16), rng.random(image.shape), depth // 2

    def scaled(gain: np.ndarray | float, shift: np.ndarray | float = 0) -> np.ndarray:
        return (image * gain + shift).clip(0, 255).astype(np.uint8)

    yield "hot pixels, 1 in 100,000", np.where(chance < 1e-5, 65535, wide), False
    yield "hot pixels, 1%", np.where(chance < 0.01, 65535, wide), False
    yield "hot and dead pixels, 2%", np.where(chance < 0.01, 255, np.where(chance > 0.99, 0, image)), False
    yield "hot and dead lines", np.where(x == width // 2, 65535, np.where(y == height // 3, 0, wide)), False
    for name, value in (("black", 0), ("white", 255), ("grey", 128)):
        yield f"{name} margin", np.pad(image, ((0, 0), (24, 24), (24, 24)), constant_values=value), False
    top, bottom, left, right = rng.integers(0, 14, (4, depth, 1, 1))
    ragged = (y < top) | (y >= height - bottom) | (x < left) | (x >= width - right)
    yield "ragged margin", np.where(ragged, 0, image), ragged
    angle, dy, dx = rng.uniform(-0.1, 0.1, (depth, 1, 1)), y - (height - 1) / 2, x - (width - 1) / 2
    cos, sin = np.cos(angle), np.sin(angle)
    rotated = (abs(cos * dy - sin * dx) > height / 2) | (abs(sin * dy + cos * dx) > width / 2)
    yield "margin of rotated sections", np.where(rotated, 0, image), rotated
    yield "8 black sections at each end", np.pad(image, ((8, 8), (0, 0), (0, 0))), False
    yield "black first section", np.where(z == 0, 0, image), False
    yield "black section", np.where(z == middle, 0, image), False
    yield "half a section black", np.where((z == middle) & (x < width // 2), 0, image), False
    yield "every 16th section white", np.where(z % 16 == 8, 255, image), False
    yield "3 black sections in a row", np.where(abs(z - middle) < 2, 0, image), False
    yield "dimming to 30%", scaled(1 - 0.7 * z / depth), False
    yield "dimming to 70%", scaled(1 - 0.3 * z / depth), False
    yield "jump in brightness", scaled(np.where(z < middle, 1, 0.6), np.where(z < middle, 0, -20)), False
    yield "flicker", scaled(rng.uniform(0.7, 1.1, z.shape), rng.uniform(-20, 20, z.shape)), False
    yield "inverted", 255 - image, False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--volume", default=f"{FIB}:/test")
    parser.add_argument("--region", default=":,:,:")
    parser.add_argument("--only", nargs="+", default=[""], help="the copies with one of these words")
    parser.add_argument("--defects", default="auto")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    logging.disable()
    image, truth = (volnet.read_volume(f"{options.volume}/{name}") for name in ("raw", "labels"))
    region = parse_region(options.region, image.shape).slices
    image, truth = image[region], truth[region]

    def segments(copy: np.ndarray) -> np.ndarray:
        with tempfile.TemporaryDirectory() as folder:
            raw, predicted, labels = (
                Path(folder, name) for name in ("raw.npy", "affinities.h5", "labels.h5")
            )
            np.save(raw, copy)
            volnet.infer(options.model, raw, predicted, defects=options.defects, threads=options.threads)
            volnet.segment(predicted, labels, threads=options.threads)
            margins = np.subtract(copy.shape, image.shape) // 2
            return volnet.read_volume(labels)[tuple(map(slice, margins, margins + image.shape))]

    clean = segments(image)
    print("| Image | VOI | Clean VOI | Change |\n|---|---|---|---|")
    for name, copy, blank in spoilt_copies(image):
        if not any(word in name for word in options.only):
            continue
        try:
            found = segments(copy)
        except volnet.InputError as error:
            print(f"| {name} | refused: {str(error).partition('raw.npy ')[2][:40]}... | | |", flush=True)
            continue
        own, usual = (volnet.evaluate(each, np.where(blank, 0, truth))["voi"] for each in (found, clean))
        print(f"| {name} | {own:.3f} | {usual:.3f} | {own - usual:+.3f} |", flush=True)


if __name__ == "__main__":
    main()
