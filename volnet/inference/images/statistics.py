"""The mean, spread and extremes of a volume's sections, read a tile at a time."""

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box
from volnet.jobs.executors.local import run_stage
from volnet.jobs.sharing import Arrays, parts_of, shared
from volnet.jobs.stages import block_stage
from volnet.jobs.tiling import Tiling
from volnet.progress import Progress, Update, silent
from volnet.volumes import Volume, crop
from volnet.volumes.cutting import piece_shape
from volnet.volumes.views import gather, position

_FAR_APART = 256


@dataclass(frozen=True)
class Statistics:
    """Arrays of `(channel, section)`. `squares` is the sum of squared distances from `mean`.

    `low` and `high` may have one column for all sections.
    """

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def deviation(self) -> np.ndarray:
        """The population standard deviation, and exactly 0 where all values are equal."""
        return np.where(self.low < self.high, np.sqrt(self.squares / np.maximum(self.count, 1)), 0)

    def add(self, at: tuple[int, int], values: np.ndarray) -> None:
        """Take in more values of one channel and section, by Chan, Golub and LeVeque's update."""
        if values.size == 0:
            return
        self.low[at], self.high[at] = min(self.low[at], values.min()), max(self.high[at], values.max())
        centred = values.astype(np.float64).ravel()
        mean = centred.mean()
        centred -= mean
        step, share = mean - self.mean[at], values.size / (self.count[at] + values.size)
        self.squares[at] += np.einsum("i,i", centred, centred) + step**2 * self.count[at] * share
        self.mean[at] += step * share
        self.count[at] += values.size

    def pooled(self) -> "Statistics":
        """All sections as one."""
        count = self.count.sum(1, keepdims=True)
        mean = (self.mean * self.count).sum(1, keepdims=True) / np.maximum(count, 1)
        squares = (self.squares + self.count * (self.mean - mean) ** 2).sum(1, keepdims=True)
        return Statistics(count, mean, squares, self.low.min(1)[:, None], self.high.max(1)[:, None])


def section_statistics(
    volume: Volume, sections: range, mask: Volume | None = None, progress: Progress = silent
) -> Statistics:
    """Measure whole sections, within `mask` (on the volume's own grid) if there is one."""
    tiling = tiles(volume, Box((sections.start, 0, 0), (sections.stop, *volume.info.shape[1:])))
    measure = functools.partial(_measure_layers, volume, mask, tiling, progress)
    found = list(shared(parts_of(tiling.counts[0], tiling.box.size), measure))
    return Statistics(**{key: np.concatenate([each[key] for each in found], 1) for key in found[0]})


def _measure_layers(
    volume: Volume, mask: Volume | None, tiling: Tiling, progress: Progress, layers: range
) -> Arrays:
    per_layer = len(tiling) // tiling.counts[0]
    first, stop = layers.start * per_layer, layers.stop * per_layer
    own = Tiling(Box(tiling[first].start, tiling[stop - 1].stop), tiling.block)
    count, mean, squares = np.zeros((3, volume.info.channels or 1, own.box.shape[0]))
    found = Statistics(count, mean, squares, np.full_like(mean, np.inf), np.full_like(mean, -np.inf))

    def read(box: Box) -> tuple[np.ndarray, np.ndarray] | None:
        inside = read_mask(mask, box)
        return (read_finite(volume, box), inside) if inside.any() else None

    def add(box: Box, tile: tuple[np.ndarray, np.ndarray] | None) -> None:
        if tile is None:
            return
        values, inside = tile
        for channel, z in np.ndindex(values.shape[:2]):
            section = values[channel, z] if mask is None else values[channel, z][inside[z]]
            found.add((channel, box.start[0] + z - own.box.start[0]), section)

    def show(update: Update) -> None:
        progress(replace(update, done=first + update.done, total=len(tiling)))

    run_stage(block_stage("measure", "Measuring", own, read=read, write=add), show)
    return vars(found)


def in_parts(tiling: Tiling, progress: Progress, work: Callable[[Iterator[Box]], Arrays]) -> Iterator[Arrays]:
    """What `work` gives for each run of the tiles, which a job's processes may share."""

    def boxes(part: range) -> Iterator[Box]:
        for index in part:
            yield tiling[index]
            progress(Update("Measuring", index + 1, len(tiling), "blocks"))

    return shared(parts_of(len(tiling), tiling.box.size), lambda part: work(boxes(part)))


def seconds_to_measure(volume: Volume) -> float:
    """How long all sections would take, from timing a tile in the middle."""
    tiling = tiles(volume, volume.info.box)
    tile = crop(volume, tiling[len(tiling) // 2])
    started = time.perf_counter()
    section_statistics(tile, range(tile.info.shape[0]))
    return (time.perf_counter() - started) * volume.info.box.size / tile.info.box.size


def tiles(volume: Volume, box: Box, bytes_per_value: int = 8) -> Tiling:
    """They do not follow --memory, so that the sums round the same way in every run."""
    info = volume.info
    return Tiling(
        box, piece_shape(box.shape, bytes_per_value * (info.channels or 1), info.chunks or (1, 1, 1))
    )


def read_grid(volume: Volume, *indices: np.ndarray) -> np.ndarray:
    """The voxels at every combination of the sorted z, y and x, read at most a tile at a time."""
    zs, ys, xs = (
        np.split(at, np.flatnonzero((np.diff(at // step) > 0) | (np.diff(at) > _FAR_APART)) + 1)
        for at, step in zip(indices, tiles(volume, volume.info.box)[0].shape, strict=True)
    )
    return np.block([[[gather(volume, [z, y, x]) for x in xs] for y in ys] for z in zs])


def read_grey(volume: Volume, *indices: np.ndarray) -> np.ndarray:
    """The mean of a grid's channels. A NaN is refused elsewhere, if it lies within the mask."""
    values = np.nan_to_num(read_grid(volume, *indices), posinf=0, neginf=0)
    return values.reshape(-1, *values.shape[-3:]).mean(0, float)


def read_mask(mask: Volume | None, box: Box) -> np.ndarray:
    return np.ones(box.shape, bool) if mask is None else mask.read(box).reshape(box.shape) != 0


def read_finite(volume: Volume, box: Box) -> np.ndarray:
    """The `(c, z, y, x)` values in a box. NaN and infinity are refused."""
    values = volume.read(box).reshape(volume.info.channels or 1, *box.shape)
    if values.dtype.kind != "f" or (finite := np.isfinite(values)).all():
        return values
    value = str(values[~finite][0]).replace("nan", "NaN")
    raise InputError(
        f"{volume.name} holds {value} at {position(box, ~finite)}, which would spread through the net. "
        "Replace such voxels with a grey value."
    )
