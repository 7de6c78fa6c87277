"""The page's addresses. Each lies below /v/TOKEN/, beside the files of Neuroglancer's own client."""

import asyncio
import gzip
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError
from tornado import web

from volnet.errors import VolnetError
from volnet.geometry import Box, triple
from volnet.objects.meshes.precomputed import LEGACY_TYPE
from volnet.proofreading.page.actions import Actions, Colouring, Request
from volnet.proofreading.page.surfaces import Surface
from volnet.volumes import Volume

_STATIC = str(Path(__file__).with_name("static"))
_BOX = r"(\d{1,9})-(\d{1,9})_(\d{1,9})-(\d{1,9})_(\d{1,9})-(\d{1,9})"
_MOST_CHUNK_VOXELS = 1 << 20
_SECTIONS_FIRST = 0.7  # seconds for which reading ahead leaves the cores to the sections

T = TypeVar("T")
log = logging.getLogger(__name__)


class _Handler(web.RequestHandler):
    def initialize(self, actions: Actions, writer: ThreadPoolExecutor) -> None:
        self.actions, self.voxels, self.writer, self.wanted = actions, actions.voxels, writer, True

    def on_connection_close(self) -> None:
        self.wanted = False

    def log_exception(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Tornado's own log is not shown."""
        if not isinstance(error, web.HTTPError) and not self.actions.closed:
            log.error("The page's request failed.", exc_info=error)

    def colouring(self, number: str) -> Colouring:
        if (found := self.actions.colourings.get(int(number))) is None:
            raise web.HTTPError(404)
        return found

    async def computed(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.to_thread(function, *arguments)
        except (VolnetError, OSError) as error:
            log.warning("%s", error)
            raise web.HTTPError(404) from None

    async def send_chunk(self, volume: Volume, bounds: tuple[str, ...], colours: np.ndarray | None) -> None:
        ends = np.array(bounds, int).reshape(3, 2)[::-1]
        if (box := Box(triple(ends[:, 0]), triple(ends[:, 1]))).size > _MOST_CHUNK_VOXELS:
            raise web.HTTPError(404)

        def encode() -> bytes:
            values = volume.read(box)
            return values.tobytes() if colours is None else gzip.compress(colours.take(values).tobytes(), 1)

        self.write(await self.computed(encode))
        if colours is not None:  # for a tunnel's sake. An image would hardly shrink
            self.set_header("Content-Encoding", "gzip")


class _Project(_Handler):
    def get(self) -> None:
        self.write(self.actions.layout())

    async def post(self) -> None:
        try:
            request = Request.model_validate_json(self.request.body)
            state = await asyncio.wrap_future(self.writer.submit(self.actions.take, request))
        except ValidationError:
            raise web.HTTPError(400) from None
        except (VolnetError, OSError) as error:
            state = {"error": str(error)}
        self.finish(state)
        if state.get("fly"):
            await asyncio.sleep(_SECTIONS_FIRST)
            await self.computed(self.actions.read_ahead)


class _Image(_Handler):
    async def get(self, *bounds: str) -> None:
        if bounds:
            await self.send_chunk(self.voxels.image, bounds, None)
        else:
            self.write(self.voxels.describe("uint8", type="image"))


class _Colours(_Handler):
    async def get(self, number: str, *bounds: str) -> None:
        if bounds:
            await self.send_chunk(self.voxels.fragments, bounds, self.colouring(number).colours)
        else:
            self.write(self.voxels.describe("uint16", type="segmentation"))


class _Surfaces(_Handler):
    async def get(self, number: str, colour: str | None = None, part: str | None = None) -> None:
        if colour is None:
            self.write({"@type": LEGACY_TYPE})
            return
        colouring = self.colouring(number)
        point = colouring.points[int(colour) - 1 : int(colour)]
        if part == "0" or not point:
            self.write({"fragments": [f"{colour}:{each}" for each in ("near", "far") if point]})
            return
        surface = Surface(self.voxels, colouring.colours == int(colour), point[0])
        if part == "near":
            self.write(await self.computed(surface.near))
            return

        def wanted() -> bool:
            return self.wanted and self.actions.still_shows(colouring)

        self.write(await self.computed(surface.far, self.actions.project.graph.contacts, wanted))


def add_routes(app: web.Application, token: str, actions: Actions) -> None:
    routes = {
        "project": _Project,
        "image/info": _Image,
        f"image/voxels/{_BOX}": _Image,
        r"colours/(\d{1,9})/info": _Colours,
        rf"colours/(\d{{1,9}})/voxels/{_BOX}": _Colours,
        r"colours/(\d{1,9})/surfaces/info": _Surfaces,
        r"colours/(\d{1,9})/surfaces/(\d{1,5}):(0|near|far)": _Surfaces,
    }
    given = {"actions": actions, "writer": ThreadPoolExecutor(1)}  # so that no answer waits for a mesh
    files = web.StaticFileHandler, {"path": _STATIC, "default_filename": "page.html"}
    app.add_handlers(
        ".*",
        [(rf"/v/{token}/(|page\.js|page\.css)", *files)]
        + [(f"/v/{token}/{path}", handler, given) for path, handler in routes.items()],
    )
