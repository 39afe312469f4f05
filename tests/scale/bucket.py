"""A stand-in for Cloud Storage's JSON API on loopback: as much as gcsfs and TensorStore use of it.

It can upload, list, read and delete. It cannot rename, append or lock.
"""

import base64
import contextlib
import hashlib
import http.server
import itertools
import json
import os
import re
import sys
import threading
import urllib.parse
from typing import ClassVar

import fsspec.config

NAME = "stand-in"


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = re.fullmatch(r"(/upload|/download)?/storage/v1/b/([^/]+)(/o)?/?(.*)", url.path)
        with self.server.lock:
            status, body, headers = self.route(*route.groups()) if route else (404, {}, {})
        if status >= 400:
            body = {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_DELETE = answer

    def route(self, service, bucket, objects, name):
        name = urllib.parse.unquote(name) or self.query.get("name")
        if bucket != NAME:
            return 403 if bucket == "private" else 404, {}, {}
        if not name:
            return 200, self.listing() if objects else {"kind": "storage#bucket", "name": NAME}, {}
        generation = self.server.objects.get(name, ("0",))[0]
        if self.query.get("ifGenerationMatch", generation) != generation:
            return 412, {}, {}
        if self.command == "POST":
            return self.upload(name) if service == "/upload" else (400, {}, {})
        if generation == "0" or self.query.get("generation", generation) != generation:
            return 404, {}, {}
        if self.command == "DELETE":
            del self.server.objects[name]
            return 204, b"", {}
        return self.read(name) if self.query.get("alt") == "media" else (200, self.about(name), {})

    def upload(self, name):
        if self.query.get("uploadType") == "resumable":  # the content follows, here always in one piece
            return 200, {}, {"Location": self.server.url + self.path.replace("=resumable", "=media")}
        self.server.objects[name] = str(next(self.server.generations)), self.body
        return 200, self.about(name), {}

    def read(self, name):
        generation, content = self.server.objects[name]
        headers = {"x-goog-generation": generation, "x-goog-stored-content-length": len(content)}
        if self.query.get("ifGenerationNotMatch") == generation:
            return 304, b"", headers
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, headers
        part = content[int(span[1]) : int(span[2] or len(content)) + 1]
        extent = f"bytes {span[1]}-{int(span[1]) + len(part) - 1}/{len(content)}"
        return 206, part, headers | {"Content-Range": extent}

    def about(self, name):
        generation, content = self.server.objects[name]
        md5, when = base64.b64encode(hashlib.md5(content).digest()).decode(), "2025-01-01T00:00:00.000Z"
        facts = dict(kind="storage#object", bucket=NAME, name=name, size=str(len(content)), md5Hash=md5)
        return facts | dict(generation=generation, timeCreated=when, updated=when)

    def listing(self):
        prefix, items, folders = self.query.get("prefix", ""), [], set()
        for name in sorted(name for name in self.server.objects if name.startswith(prefix)):
            first, slash, _ = name.removeprefix(prefix).partition("/")
            if slash and self.query.get("delimiter"):
                folders.add(f"{prefix}{first}/")
            else:
                items.append(self.about(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def serve():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.objects, server.generations, server.lock = {}, itertools.count(1), threading.Lock()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def use(url):
    """Points every storage client of this process at the stand-in, with no search for credentials."""
    from orbax.checkpoint._src.path import gcs_utils

    assert "gcsfs" not in sys.modules, "too late to give it the stand-in's address"
    os.environ.pop("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", None)
    os.environ.update(
        STORAGE_EMULATOR_HOST=url,
        TENSORSTORE_GCS_HTTP_URL=url,
        TENSORSTORE_GCS_HTTP_VERSION="1.1",
        TENSORSTORE_GCS_BACKEND="gcs",
        GOOGLE_AUTH_TOKEN_FOR_TESTING="stand-in",
        GCE_METADATA_ROOT=url.removeprefix("http://"),
        NO_GCE_CHECK="true",
        EPATH_USE_TF="false",
        no_proxy="127.0.0.1",
    )
    fsspec.config.conf["gcs"] = {"token": "anon"}
    _answer_layout_look_ups()
    flat = gcs_utils._BucketInfo()  # Orbax asks the same over gRPC
    assert callable(gcs_utils._get_bucket_info)
    gcs_utils._get_bucket_info = lambda name: flat
    sys.addaudithook(_loopback_only)


class Control:
    """Stands in for the gRPC client with which gcsfs asks what kind of bucket it has."""

    asked: ClassVar[set[str]] = set()

    async def get_storage_layout(self, name, **_):
        from google.api_core import exceptions
        from google.cloud.storage_control_v2 import StorageLayout

        bucket = name.split("/")[3]
        self.asked.add(bucket)
        if bucket != NAME:
            raise (exceptions.PermissionDenied if bucket == "private" else exceptions.NotFound)(name)
        return StorageLayout(name=name, location_type="region")


def _answer_layout_look_ups():
    """gRPC opens its sockets out of the audit hook's sight, so gcsfs must never make such a client."""
    from gcsfs import GCSFileSystem

    async def control(self):
        return Control()

    async def data(self):
        raise AssertionError("only a zonal bucket is read over gRPC")

    for name, stand_in in {"_get_control_plane_client": control, "_get_grpc_client": data}.items():
        assert callable(getattr(GCSFileSystem, name))
        setattr(GCSFileSystem, name, stand_in)
    GCSFileSystem._serves_control_api = lambda self: True  # it would not ask a plain http:// address


def _loopback_only(event, arguments):
    if event == "socket.getaddrinfo":
        assert arguments[0] == "127.0.0.1", arguments
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        assert arguments[1][0] == "127.0.0.1", arguments
