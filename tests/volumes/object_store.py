"""A loopback server that speaks just enough HTTP, S3 and Google Cloud Storage for tensorstore.

All three show one bucket, `bucket`, which is the dictionary `server.objects`.
"""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

GCS = "/storage/v1/b/bucket/o"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def handle_any(self):
        url = urlsplit(self.path)
        path, query = unquote(url.path), dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        google = GCS in path
        # A request for another host arrives here only because the server is also the proxy.
        if not self.path.startswith("/") or re.match("/(latest|computeMetadata)/", path):
            self.server.strays.append(f"{self.command} {self.path}")
            return self.reply(404)
        if not google and not path.startswith("/bucket"):
            return self.reply(404)
        key = query.get("name") or path.partition(GCS if google else "/bucket")[2].lstrip("/")
        objects = self.server.objects
        if self.command in ("PUT", "POST"):
            objects[key] = body
            self.server.written.append(key)
            return self.reply(
                200, json.dumps(self.about(key)).encode() if google else b"", ETag=self.tag(key)
            )
        if not key:
            return self.listing(query, google)
        if key not in objects:
            return self.reply(404)
        if self.command == "DELETE":
            del objects[key]
            return self.reply(204)
        if query.get("alt") == "json":
            return self.reply(200, json.dumps(self.about(key)).encode())
        data, headers = objects[key], {"ETag": self.tag(key), "x_goog_generation": 1}
        if wanted := self.headers.get("Range"):
            first, last = wanted.removeprefix("bytes=").split("-")
            start, stop = (
                (int(first), int(last or len(data) - 1) + 1) if first else (len(data) - int(last), len(data))
            )
            return self.reply(
                206, data[start:stop], Content_Range=f"bytes {start}-{stop - 1}/{len(data)}", **headers
            )
        return self.reply(200, data, **headers)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_CONNECT = handle_any

    def tag(self, key):
        return f'"{hashlib.md5(self.server.objects[key]).hexdigest()}"'

    def about(self, key):
        return {"name": key, "generation": "1", "size": str(len(self.server.objects[key]))}

    def listing(self, query, google):
        start, stop = query.get("startOffset", query.get("prefix", "")), query.get("endOffset", "\uffff")
        keys = sorted(
            k
            for k in list(self.server.objects)
            if start <= k < stop and k.startswith(query.get("prefix", ""))
        )
        if google:
            return self.reply(200, json.dumps({"items": [self.about(key) for key in keys]}).encode())
        rows = "".join(
            f"<Contents><Key>{key}</Key><Size>{self.about(key)['size']}</Size></Contents>" for key in keys
        )
        return self.reply(
            200, f"<ListBucketResult><IsTruncated>false</IsTruncated>{rows}</ListBucketResult>".encode()
        )


def make_server():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.objects, server.written, server.strays = {}, [], []
    return server
