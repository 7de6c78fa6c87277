"""Time series, which are read as a volume for each time point, and written as one volume.

In that one the time points follow each other along z, so that a job writes boxes as into any other. Its
`info.time_points` has the writer give the file a time axis.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Sequence

from volnet.geometry import Box
from volnet.volumes.combine import concatenated
from volnet.volumes.names import Name, parse_name
from volnet.volumes.opening import open_volume
from volnet.volumes.options import AS_STATED, ReadOptions
from volnet.volumes.source import StoredVolume
from volnet.volumes.volume import View, Volume, VolumeInfo


@contextlib.contextmanager
def open_series(
    name: Name, options: ReadOptions = AS_STATED, *, output: Name | None = None
) -> Iterator[list[Volume]]:
    """A volume for each time point, all from one open file. An ordinary stack, or `@t=`, gives one."""
    parsed = parse_name(name)
    with open_volume(dataclasses.replace(parsed, time=parsed.time or 0), options, output=output) as first:  # type: ignore[arg-type]
        assert isinstance(first, StoredVolume)
        count = max(n if axis == "t" else 1 for axis, n in zip(first.axes, first.source.shape, strict=True))
        times = range(count) if count > 1 and parsed.time is None else [None]
        yield [_time_point(first, time) for time in times]


def _time_point(first: StoredVolume, time: int | None) -> Volume:
    """A volume that leaves the file open when it is closed."""
    volume = copy.copy(first)
    volume.source = dataclasses.replace(first.source, close=lambda: None)
    if time is not None:
        volume.name = f"{first.name}@t={time}"
        volume.stored_as = dataclasses.replace(first.stored_as, text=volume.name, time=time)
    return volume


def series_info(frame: VolumeInfo, count: int) -> VolumeInfo:
    """The description of an output of `count` time points, each like `frame`."""
    if count == 1:
        return frame
    depth, height, width = frame.shape
    return frame.replace(shape=(count * depth, height, width), attrs={**frame.attrs, "time_points": count})


def frame_box(frame: VolumeInfo, time: int, box: Box) -> Box:
    """Where a `box` of one time point lies in that output."""
    return box.shift((time * frame.shape[0], 0, 0))


def stacked_in_time(frames: Sequence[Volume]) -> Volume:
    """Volumes of one shape as a time series, to be written."""
    joined = concatenated(frames, "z")
    return View(
        joined, series_info(joined.info.replace(shape=frames[0].info.shape), len(frames)), joined.read
    )
