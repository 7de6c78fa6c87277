"""For Dask's `--preload`: the scheduler or worker that imports this starts no HTTP server.

`--no-dashboard` leaves that server running, and it shows logs and tasks to anyone, whatever the TLS settings.
"""

from distributed.node import ServerNode

ServerNode.start_http_server = lambda *_, **__: None  # type: ignore[method-assign]
