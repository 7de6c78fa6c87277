"""Neuroglancer's server, on loopback. Its package brings the client, so no other host is asked."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn
from urllib.parse import urlsplit

from volnet.errors import InputError, import_extra

_LOOPBACK = "127.0.0.1"

log = logging.getLogger(__name__)


def _user_of(client: tuple[str, int], port: int) -> int | None:
    """Whose socket that is, connected to our `port`, on systems that tell."""
    host = int.from_bytes(bytes(map(int, client[0].split("."))), sys.byteorder)
    ends = f"{host:08X}:{client[1]:04X}", f":{port:04X}"
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[1].endswith(ends[0]) and row[2].endswith(ends[1]):
                return int(row[7])
    return None


def _keep_others_out(server: Any) -> None:
    """A token is not enough: any user can read the address in the arguments of a browser started with it."""
    accept = server.http_server.handle_stream

    def handle_stream(stream: Any, client: tuple[str, int]) -> None:
        user = _user_of(client, server.port)
        if user is None or user in (os.getuid(), 0):
            accept(stream, client)
        else:
            stream.close()
            log.warning("Turned away user %d of this machine. If that was you, give --any-user.", user)

    server.http_server.handle_stream = handle_stream


@contextlib.contextmanager
def listening(
    port: int, purpose: str, *, any_user: bool, shared: bool = True
) -> Iterator[tuple[ModuleType, Any]]:
    """The package and an empty viewer, whose random token each route asks for. Port 0 is any.

    All tabs follow the state of a `shared` viewer.
    """
    with contextlib.ExitStack() as closer:
        # Finding no handler, the package would add one that prints each of volnet's notices a second time.
        logging.root.addHandler(handler := logging.NullHandler())
        closer.callback(logging.root.removeHandler, handler)
        neuroglancer = import_extra("neuroglancer", "view", purpose)
        neuroglancer.set_server_bind_address(_LOOPBACK, port)
        try:
            viewer = (neuroglancer.Viewer if shared else neuroglancer.UnsynchronizedViewer)(
                allow_credentials=False
            )
        except OSError as error:
            raise InputError(
                f"Cannot serve on port {port}: {error.strerror}. Choose another --port."
            ) from None
        closer.callback(neuroglancer.stop)
        if not any_user:
            _keep_others_out(neuroglancer.server.global_server)
        yield neuroglancer, viewer


def until_stopped(address: str, announce: Callable[[str], None]) -> NoReturn:
    announce(address)
    tunnel = "{0}:127.0.0.1:{0}".format(urlsplit(address).port)
    log.info("Open that in a browser. Ctrl-C stops. From another machine, first: ssh -L %s HOST", tunnel)
    while True:
        time.sleep(3600)
