"""Serve attachments beside Neuroglancer's own routes, behind the same token."""

import logging
from collections.abc import Callable
from typing import Any

from tornado import web
from tornado.ioloop import IOLoop

from volnet.errors import InputError
from volnet.report.attachments import Attachment

_NAMES = r"(info|[0-9][-0-9:_]*(?:\.index)?|[0-9a-f]+\.shard)"  # nothing else in a folder is served

log = logging.getLogger(__name__)


class _Stored(web.StaticFileHandler):
    def compute_etag(self) -> None:
        """It would read a whole shard for each."""


class _Converted(web.RequestHandler):
    def initialize(self, read: Callable[[str], bytes]) -> None:
        self.read = read

    async def get(self, name: str) -> None:
        try:
            self.write(await IOLoop.current().run_in_executor(None, self.read, name))
        except (InputError, OSError) as error:
            log.warning("%s", error)
            self.send_error(404)
        except (KeyError, ValueError):
            self.send_error(404)


def serve(server: Any, prefix: str, attachment: Attachment) -> str:
    """Its address as a source."""
    handler = (
        (_Converted, {"read": attachment.read})
        if attachment.read
        else (_Stored, {"path": str(attachment.path)})
    )
    server.app.add_handlers(".*", [(f"{prefix}/{_NAMES}", *handler)])
    return f"precomputed://{server.server_url}{prefix}"
