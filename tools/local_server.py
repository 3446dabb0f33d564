"""Runs `packwise serve` on a free loopback port, for the tools and the tests that talk to it."""

import contextlib
import http.client
import json
import re
import subprocess
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

PATIENCE = 300
"""Seconds after which something counts as stuck."""


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    text: str


@dataclass
class LocalServer:
    process: subprocess.Popen[str]
    port: int
    greeting: str
    """What it wrote on stderr up to its address."""
    log: list[str]
    """The lines on stderr since the server announced its address."""

    def send(
        self, path: str, body: object = None, headers: dict[str, str] | None = None, method: str | None = None
    ) -> http.client.HTTPConnection:
        """Start a request and return its connection. A `body` that is not bytes goes as JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | (headers or {})
        connection.request(method or ("GET" if data is None else "POST"), path, data, headers)
        return connection

    def fetch(
        self, path: str, body: object = None, headers: dict[str, str] | None = None, method: str | None = None
    ) -> Response:
        with contextlib.closing(self.send(path, body, headers, method)) as connection:
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read().decode())

    def memory(self, name: str) -> int:
        """A figure of /proc/PID/status, such as RssAnon, in bytes."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split(f"{name}:")[1].split()[0]) * 1024


@contextlib.contextmanager
def start(binary: object, arguments: Sequence[object], address_space: int | None = None) -> Iterator[LocalServer]:
    """The server must end cleanly when the block does. `address_space` is a limit in bytes, as `ulimit -v` sets."""
    command = [str(binary), "serve", "--port", "0", *map(str, arguments)]
    if address_space:
        command = ["sh", "-c", f'ulimit -v {address_space // 1024} && exec "$@"', "sh", *command]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            greeting = ""
            while not (address := re.search(r"http://127\.0\.0\.1:(\d+)/v1", greeting)):
                line = process.stderr.readline()
                assert line, greeting
                greeting += line
            server = LocalServer(process, int(address[1]), greeting, [])
            reader = threading.Thread(target=server.log.extend, args=[process.stderr], daemon=True)
            reader.start()
            yield server
            process.terminate()
            code = process.wait(PATIENCE)
            reader.join()
            assert code == 0, "".join(server.log)
        finally:
            process.kill()
