"""A hub on the loopback interface, with faults to order.

Like the real one, it redirects a small file to another of its own routes, and a large one to storage elsewhere.
"""

import hashlib
import json
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

ID = "acme/tiny"


def is_large(name):
    return name.endswith((".safetensors", ".bin"))


def git_name(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def etag(name, data):
    return hashlib.sha256(data).hexdigest() if is_large(name) else git_name(data)


@dataclass
class Fault:
    """What happens to one download."""

    status: int | None = None
    headers: dict = field(default_factory=dict)
    body: bytes | None = None  # In place of the file.
    cut: int | None = None  # The connection closes after this many bytes,
    hold: int | None = None  # or the body waits here for MockHub.release.
    ignore_range: bool = False


class MockHub:
    def __init__(self):
        self.commits, self.refs = {}, {}
        self.token = None  # If set, the model is private,
        self.gated = False  # or gated.
        self.mirror = False  # No redirects, and no error codes.
        self.faults = defaultdict(list)  # By file name. Each is used once.
        self.outage = []  # The next requests, for anything, get these.
        self.open_ranges = 0  # Those without an end, which storage refuses for a very large file.
        self.claims = {}  # By file name, headers that replace the true ones.
        self.downloads = []  # (file name, first byte asked for)
        self.requests = []  # (server, Authorization)
        self.release = threading.Event()
        self._servers = [self._start("hub"), self._start("storage")]
        self.url, self.storage = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)

    def _start(self, role):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.role = self, role
        server.handle_error = lambda *_: None  # Clients hang up.
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        return server

    def close(self):
        self.release.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def publish(self, files, revision="main"):
        commit = git_name(str(len(self.commits)).encode())
        self.commits[commit] = files
        self.refs[revision] = commit
        return commit

    def downloaded(self):
        return sorted(name for name, _ in self.downloads)

    def offsets(self, name):
        return [offset for each, offset in self.downloads if each == name]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.requests.append((self.server.role, self.headers["Authorization"]))
        if hub.outage:
            fault = hub.outage.pop(0)
            return self.reply(fault.status, fault.headers)
        if found := re.fullmatch(r"/content/(\w+)/(.+)", path):
            return self.content(found[1], unquote(found[2]))
        if path.startswith("/acme/former-name/"):
            return self.reply(307, {"Location": path.replace("acme/former-name", ID)})

        found = re.fullmatch(rf"(?:/api/models)?/{ID}/(resolve|revision|tree)/([^/]+)/?(.*)", path)
        allowed = hub.token is None or self.headers["Authorization"] == f"Bearer {hub.token}"
        if not found or not allowed:
            return self.refuse(401, "GatedRepo" if found and hub.gated else "RepoNotFound")
        route, revision, name = map(unquote, found.groups())
        commit = hub.refs.get(revision, revision)
        if commit not in hub.commits:
            return self.refuse(404, "RevisionNotFound")
        if route == "resolve":
            return self.resolve(commit, name)
        listing = [self.entry(name, data) for name, data in hub.commits[commit].items()]
        self.reply(200, {}, json.dumps(listing if route == "tree" else {"id": ID, "sha": commit}).encode())

    do_HEAD = do_GET

    @staticmethod
    def entry(name, data):
        lfs = {"oid": etag(name, data), "size": len(data), "pointerSize": 130} if is_large(name) else None
        return {"type": "file", "path": name, "size": len(data), "oid": git_name(data), "lfs": lfs}

    def resolve(self, commit, name):
        hub = self.server.hub
        if name not in hub.commits[commit]:
            return self.refuse(404, "EntryNotFound")
        if hub.mirror:
            return self.content(commit, name)
        data = hub.commits[commit][name]
        headers = {"X-Repo-Commit": commit, "X-Linked-Etag": f'"{etag(name, data)}"'}
        headers["Location"] = (hub.storage if is_large(name) else "") + f"/content/{commit}/{quote(name)}"
        if is_large(name):
            headers["X-Linked-Size"] = len(data)
        self.reply(302 if is_large(name) else 307, headers | hub.claims.get(name, {}), b"Redirecting")

    def content(self, commit, name):
        hub = self.server.hub
        data, headers, fault = hub.commits[commit][name], {}, Fault()
        if self.server.role == "hub":
            headers = {"X-Repo-Commit": commit, "ETag": f'W/"{etag(name, data)}"'} | hub.claims.get(name, {})
        elif self.command == "HEAD":
            return self.reply(403, {})
        bounds = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-"))
        start = int(bounds[1])
        hub.open_ranges += start > 0 and not bounds[2]
        if self.command == "GET":
            fault = hub.faults[name].pop(0) if hub.faults[name] else fault
            hub.downloads.append((name, start))
        if fault.status:
            return self.reply(fault.status, fault.headers, b"An error page")
        data = data if fault.body is None else fault.body
        if start == 0 or fault.ignore_range:
            return self.reply(200, headers, data, fault)
        headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        self.reply(206, headers | fault.headers, data[start:], fault)

    def refuse(self, status, code):
        self.reply(status, {} if self.server.hub.mirror else {"X-Error-Code": code})

    def reply(self, status, headers, body=b"", fault=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        if fault and fault.cut is not None:
            body, self.close_connection = body[: fault.cut], True
        if fault and fault.hold is not None:
            self.wfile.write(body[: fault.hold])
            self.server.hub.release.wait()
            body = body[fault.hold :]
        self.wfile.write(body)
