"""A local stand-in for the Hub and its download servers, good enough for the real huggingface_hub client."""

import contextlib
import hashlib
import json
import select
import socket
import socketserver
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

from support.binary import packwise

PAGE = 3
REPO = "someone/Tiny-GGUF"
FILES = ("README.md", "mmproj-Q4_K_M.gguf", "tiny-Q8_0.gguf", "older/tiny #2 größer.gguf", "tiny-Q4_K_M.gguf")
"""What the `hub` fixture has in REPO."""


def gguf_named(name):
    """A file with one key and no tensors, padded so that a download can be cut in the middle."""
    key, value = (struct.pack("<Q", len(text)) + text for text in (b"general.name", name.encode()))
    return (b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + key + struct.pack("<I", 8) + value).ljust(100_000, b"\1")


def files_in(folder):
    """A folder's files, as the contents of a repository."""
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def opened(model, **options):
    return json.loads(packwise("inspect", model, "--json", **options).stdout)["name"]


def pull(model=REPO, **options):
    return Path(packwise("pull", model, **options).stdout.strip())


def listed(**options):
    """What `packwise list` has, by name."""
    return {model["name"]: model for model in json.loads(packwise("list", "--json", **options).stdout)}


def git_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def is_large(path):
    return path.endswith((".gguf", ".safetensors"))


def etag(path, data):
    return hashlib.sha256(data).hexdigest() if is_large(path) else git_id(data)


class MockHub:
    """Large files redirect to a second server, as on the real Hub; small ones redirect within the first."""

    def __init__(self):
        self.repositories = {}
        """The files on each repository's main branch."""
        self.revisions = {}
        """For a repository, the files of each other revision. A tag is named `refs/tags/NAME`."""
        self.stale_token = None
        """Refused even for a public repository."""
        self.api_faults = []
        """What goes wrong with the next calls of the API: None, cut, a status, or a status and its headers."""
        self.closed_until = 0
        """The end of the last wait that was asked for. A request before then is refused again."""
        self.token = None
        """If set, requests to the Hub without it are refused."""
        self.faults = []
        """What goes wrong with the next downloads of large files: cut, corrupt, no-range, stall, or a status as above."""
        self.requests = []
        """(server, method, path, headers) of everything asked."""
        self.closing = threading.Event()
        self.servers = {name: self._serve(name) for name in ("hub", "storage")}
        self.endpoint, self.storage = (f"http://127.0.0.1:{server.server_port}" for server in self.servers.values())

    def _serve(self, name):
        server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (Handler,), {"hub": self, "name": name}))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    def close(self):
        self.closing.set()
        for server in self.servers.values():
            server.shutdown()
            server.server_close()

    def refs(self, repository):
        return {"main": self.repositories[repository]} | self.revisions.get(repository, {})

    def commit(self, repository, ref="main"):
        return git_id(repr({path: git_id(data) for path, data in self.refs(repository)[ref].items()}).encode())

    def resolve(self, repository, revision):
        """The ref that a name, or a commit that may be cut short, stands for."""
        for ref in self.refs(repository):
            if revision == ref.removeprefix("refs/tags/") or self.commit(repository, ref).startswith(revision):
                return ref
        return None

    def downloads(self):
        """The Range header, or None, of each download of a large file."""
        return [head["Range"] for server, method, _, head in self.requests if (server, method) == ("storage", "GET")]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None, sent=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[:sent])

    def fail(self, fault):
        status, headers = fault if isinstance(fault, tuple) else (fault, {})
        if headers:
            self.hub.closed_until = time.monotonic() + 1
        self.reply(status, headers=headers)

    def do_GET(self):
        url = urlsplit(self.path)
        self.hub.requests.append((self.name, self.command, unquote(url.path), self.headers))
        owner, name, *route = map(unquote, url.path.removeprefix("/api/models").split("/")[1:])
        repository = f"{owner}/{name}"
        if time.monotonic() < self.hub.closed_until:
            return self.reply(429)
        if url.path.startswith("/api/") and self.hub.api_faults and (fault := self.hub.api_faults.pop(0)):
            return self.reply(200, b"[]", sent=1) if fault == "cut" else self.fail(fault)
        if self.hub.stale_token and self.headers["Authorization"] == f"Bearer {self.hub.stale_token}":
            return self.reply(401, headers={"X-Error-Message": "Invalid credentials in Authorization header"})
        if self.name == "hub" and self.hub.token and self.headers["Authorization"] != f"Bearer {self.hub.token}":
            return self.reply(401)
        if repository not in self.hub.repositories:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if route == ["refs"]:
            return self.list_refs(repository)
        if not (ref := self.hub.resolve(repository, route[1] if route else "main")):
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files, commit = self.hub.refs(repository)[ref], self.hub.commit(repository, ref)
        match route:
            case [] | ["revision", _]:
                self.reply(200, {"id": repository, "sha": commit, "siblings": [{"rfilename": p} for p in files]})
            case ["tree", _]:
                self.tree(files, url)
            case ["resolve" | "content", _, *parts] if (path := "/".join(parts)) in files:
                about = {"X-Repo-Commit": commit, "ETag": f'"{etag(path, files[path])}"'}
                if route[0] == "content":
                    return self.content(files[path], about)
                target = f"{self.hub.storage * is_large(path)}/{repository}/content/{commit}/{quote(path)}"
                self.reply(302, headers=about | {"Location": target, "X-Linked-Size": len(files[path])})
            case _:
                self.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def list_refs(self, repository):
        listed = {"branches": [], "tags": [], "converts": []}
        for ref in self.hub.refs(repository):
            name, is_tag = ref.removeprefix("refs/tags/"), ref.startswith("refs/tags/")
            about = {"name": name, "ref": ref if is_tag else f"refs/heads/{ref}"}
            if not ref.startswith("refs/pr/"):
                listed["tags" if is_tag else "branches"].append(
                    about | {"targetCommit": self.hub.commit(repository, ref)}
                )
        self.reply(200, listed)

    def tree(self, files, url):
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        entries = [
            {"type": "file", "path": path, "size": len(data), "oid": git_id(data)}
            | ({"lfs": {"oid": etag(path, data), "size": len(data), "pointerSize": 130}} if is_large(path) else {})
            for path, data in list(files.items())[start : start + PAGE]
        ]
        link = f'<{self.hub.endpoint}{url.path}?cursor={start + PAGE}>; rel="next"'
        self.reply(200, entries, {"Link": link} if start + PAGE < len(files) else None)

    def content(self, data, about):
        fault = self.hub.faults.pop(0) if self.name == "storage" and self.hub.faults else None
        if isinstance(fault, int | tuple):
            return self.fail(fault)
        if fault == "corrupt":
            data = data[:-1] + bytes([data[-1] ^ 1])
        status = 200
        if self.headers["Range"] and fault != "no-range":
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            about["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
            status, data = 206, data[start:]
        self.reply(status, data, about, sent=len(data) // 2 if fault in ("cut", "stall") else None)
        if fault == "stall":
            self.hub.closing.wait(60)


class SocksProxy(socketserver.ThreadingTCPServer):
    """A SOCKS5 proxy that wants a password and leads only to the mock's two servers, whatever host is named."""

    daemon_threads = True

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), SocksHandler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.ports = {server.server_port for server in hub.servers.values()}
        self.connections = []
        """(user, password, host, port) of each."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class SocksHandler(socketserver.StreamRequestHandler):
    def field(self):
        return self.rfile.read(self.rfile.read(1)[0])

    def handle(self):
        # RFC 1928 and RFC 1929: the methods, the password, and then the address as a name or as IPv4.
        self.rfile.read(1)
        self.field()
        self.wfile.write(b"\5\2")
        self.rfile.read(1)
        user, password = self.field().decode(), self.field().decode()
        self.wfile.write(b"\1\0")
        host = self.field().decode() if self.rfile.read(4)[3] == 3 else socket.inet_ntoa(self.rfile.read(4))
        port = int.from_bytes(self.rfile.read(2))
        self.server.connections.append((user, password, host, port))
        if port not in self.server.ports:
            return
        with socket.create_connection(("127.0.0.1", port)) as target, contextlib.suppress(ConnectionError):
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            other = {self.request: target, target: self.request}
            while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)
