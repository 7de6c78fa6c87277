"""Volumes in any format, read and written by region, and what a format's reader builds on."""

# ruff: noqa: F401
from volnet.volumes.alignment import align, resolve_region
from volnet.volumes.cutting import pieces, samples
from volnet.volumes.flat import FlatArray
from volnet.volumes.formats import Format
from volnet.volumes.labels import as_labels, as_mask
from volnet.volumes.names import Name, VolumeName, output_format, parse_name, relative_name
from volnet.volumes.opening import open_volume, read_volume
from volnet.volumes.options import AS_STATED, AS_USUAL, ReadOptions, WriteOptions
from volnet.volumes.partial import UnfinishedError
from volnet.volumes.source import Index, Source
from volnet.volumes.views import as_image, crop, read_padded
from volnet.volumes.volume import ArrayVolume, View, Volume, VolumeInfo
