"""`volnet view`: look at volumes in Neuroglancer, or draw their sections."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from volnet.errors import InputError
from volnet.geometry import Triple, parse_triple
from volnet.options import OVERWRITE, REGION, REGION_OF, Options, number, option, takes, text
from volnet.report.attachments import open_attachments
from volnet.report.files import check_target
from volnet.report.layers import make_scene
from volnet.report.server import until_stopped
from volnet.volumes import Name, ReadOptions, open_volume, resolve_region

_NO_LABELS = "Meshes, skeletons and tables are shown with their labels. Name those too, with --labels."


def _names(given: Any) -> tuple[Name, ...]:
    return tuple(map(text, [given] if isinstance(given, str | PathLike) else given))


@dataclass(frozen=True)
class ViewOptions(Options):
    raw: tuple[Name, ...] = option(
        (), "Show this as an image, whatever it seems.", _names, "VOLUME", repeated=True
    )
    labels: tuple[Name, ...] = option(
        (), "Show this as labels, whatever it seems.", _names, "VOLUME", repeated=True
    )
    at: Triple | None = option(
        None,
        "The voxel of the first input to look at.  [default: the middle of what all volumes cover]",
        functools.partial(parse_triple, minimum=0),
        "Z,Y,X",
    )
    port: int | None = option(
        None, "The port on 127.0.0.1, for an SSH tunnel.  [default: any free one]", number(int, 0, 65535), "N"
    )
    any_user: bool = option(False, "Serve any user of this machine who has the address.")
    png: str | None = option(
        None, "Draw three orthogonal sections into this file, and serve nothing.", text, "FILE"
    )
    overwrite: bool = OVERWRITE.field(help="Replace a file that volnet did not draw.")
    region: str | None = REGION.field()
    region_of: Name | None = REGION_OF.field()
    reading: ReadOptions = ReadOptions()

    def check(self) -> None:
        if self.png and self.port is not None:
            raise InputError("--png draws a file and serves nothing, so it takes no --port. Give one.")


@takes(ViewOptions)
def view(*volumes: Name, options: ViewOptions, announce: Callable[[str], None] = print) -> Path:
    """Draw volumes into `png`, and return its path. Else `announce` an address, and serve until stopped.

    Among `volumes` may be folders of meshes or skeletons, and a table, which belong to the last labels.
    """
    attached = [open_attachments(name) for name in volumes]
    volumes = tuple(name for name, found in zip(volumes, attached, strict=True) if not found)
    attachments = [each for found in attached for each in found]
    names, reading = [*options.raw, *volumes, *options.labels], options.reading
    kinds = ["image"] * len(options.raw) + [None] * len(volumes) + ["labels"] * len(options.labels)
    if attachments and options.png:
        raise InputError(
            f"--png draws sections of volumes. Leave it out, or leave out {attachments[0].path}."
        )
    if not names:
        raise InputError(_NO_LABELS if attachments else "There is nothing to show. Name one volume or more.")
    if options.png:
        target = check_target(
            options.png, (".png",), overwrite=options.overwrite, inputs=[*names, options.region_of]
        )
    with contextlib.ExitStack() as stack:
        opened = [stack.enter_context(open_volume(names[0], reading))]
        opened += [stack.enter_context(open_volume(name, reading.secondary())) for name in names[1:]]
        box = resolve_region(opened[0], options.region, options.region_of, reading)
        scene = make_scene(opened, kinds, box, options.at)
        if options.png:
            from volnet.report.sections import draw_planes

            draw_planes(scene, target)
            return target.path

        from volnet.report.viewer import serving

        if attachments and scene.layers[-1].limits is not None:
            raise InputError(_NO_LABELS)
        served = serving(scene, options.port or 0, attachments, any_user=options.any_user)
        until_stopped(stack.enter_context(served), announce)
