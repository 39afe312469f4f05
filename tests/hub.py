"""A loopback server that answers as the Hugging Face hub does."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from unittest import mock

from huggingface_hub import constants


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.files`, by "owner/name/file". Each of `server.failures` is the reply to one request."""

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        server = self.server
        found = re.fullmatch(
            r"(?:/api)?(?:/datasets)?/([^/]+/[^/]+)/(resolve|tree)/(\w+)/?([^?]*).*", self.path
        )
        if not found:
            return self.reply(404)
        name, verb, revision, file = found.groups()
        server.tokens.append(self.headers.get("Authorization"))
        if server.failures.get(self.command):
            return self.reply(server.failures[self.command].pop(0))
        if server.token and self.headers.get("Authorization") != f"Bearer {server.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        own = {
            key.removeprefix(f"{name}/"): each for key, each in server.files.items() if key.startswith(name)
        }
        if not own:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if verb == "tree":
            return self.reply(200, content=json.dumps([entry(*each) for each in own.items()]).encode())
        commit = hashlib.sha1(b"".join(own.values())).hexdigest() if revision == "main" else revision
        if file not in own:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.reply(
            200, {"ETag": hashlib.sha256(own[file]).hexdigest(), "X-Repo-Commit": commit}, own[file]
        )

    def reply(self, status, headers=(), content=b""):
        self.send_response(status)
        for header in {**dict(headers), "Content-Length": str(len(content))}.items():
            self.send_header(*header)
        self.end_headers()
        return content

    def log_message(self, *arguments):
        pass


def entry(path, content):
    lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return {"type": "file", "path": path, "size": len(content), "oid": "0" * 40, "lfs": lfs}


@contextlib.contextmanager
def serving(monkeypatch, cache):
    """The hub's client talks to this server, with an empty cache and none of the user's tokens."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {}
        server.failures = {}  # by method
        server.tokens = []
        server.token = None  # that every repository asks for
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for variable in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(cache / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        server.sleep = mock.Mock()
        monkeypatch.setattr("time.sleep", server.sleep)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
