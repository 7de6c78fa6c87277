"""Volumes in any format, read and written by region. No format's library is imported until it is needed."""

from volnet.volumes.alignment import align, resolve_region
from volnet.volumes.arrays import read_volume, write_volume
from volnet.volumes.claiming import open_output
from volnet.volumes.cutting import pieces, samples
from volnet.volumes.labels import as_labels, as_mask
from volnet.volumes.names import Name, VolumeName, output_format, parse_name, relative_name
from volnet.volumes.opening import open_volume
from volnet.volumes.options import AS_STATED, AS_USUAL, ReadOptions, WriteOptions
from volnet.volumes.output import Output
from volnet.volumes.partial import UnfinishedError
from volnet.volumes.views import as_image, crop, read_padded
from volnet.volumes.volume import ArrayVolume, View, Volume, VolumeInfo, fingerprint

__all__ = [
    "AS_STATED",
    "AS_USUAL",
    "ArrayVolume",
    "Name",
    "Output",
    "ReadOptions",
    "UnfinishedError",
    "View",
    "Volume",
    "VolumeInfo",
    "VolumeName",
    "WriteOptions",
    "align",
    "as_image",
    "as_labels",
    "as_mask",
    "crop",
    "fingerprint",
    "open_output",
    "open_volume",
    "output_format",
    "parse_name",
    "pieces",
    "read_padded",
    "read_volume",
    "relative_name",
    "resolve_region",
    "samples",
    "write_volume",
]
