"""A local stand-in for the Hub and its download servers, good enough for the real huggingface_hub client."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

PAGE = 3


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
        self.token = None
        """If set, requests to the Hub without it are refused."""
        self.faults = []
        """What goes wrong with the next downloads of large files: cut, corrupt, no-range, stall, or a status."""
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

    def commit(self, repository):
        return git_id(repr({path: git_id(data) for path, data in self.repositories[repository].items()}).encode())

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
            self.wfile.write(body[:sent])

    def do_GET(self):
        url = urlsplit(self.path)
        self.hub.requests.append((self.name, self.command, unquote(url.path), self.headers))
        owner, name, *route = unquote(url.path).removeprefix("/api/models").split("/")[1:]
        repository = f"{owner}/{name}"
        if self.name == "hub" and self.hub.token and self.headers["Authorization"] != f"Bearer {self.hub.token}":
            return self.reply(401)
        if repository not in self.hub.repositories:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        files, commit = self.hub.repositories[repository], self.hub.commit(repository)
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
        if isinstance(fault, int):
            return self.reply(fault)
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
