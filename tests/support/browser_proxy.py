"""A reverse proxy between a browser and `packwise serve`, which records requests and can answer in the server's place."""

import contextlib
import http.client
import http.server
import json
import queue
import threading

CHAT = "/v1/chat/completions"
BAD_GATEWAY = b"<html><body><h1>502 Bad Gateway</h1><hr>nginx</body></html>"


class Stream:
    """An answer that comes piece by piece, as the test says."""

    def __init__(self):
        self.pieces = queue.SimpleQueue()

    def say(self, text):
        self._chunk({"delta": {"content": text}})

    def finish(self):
        self._chunk({"delta": {}, "finish_reason": "stop"})
        self.pieces.put(b"data: [DONE]\n\n")
        self.cut()

    def cut(self):
        """Ends the HTTP response properly, wherever the answer is."""
        self.pieces.put(None)

    def _chunk(self, choice):
        self.pieces.put(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())


class Proxy(http.server.ThreadingHTTPServer):
    """Each has a port of its own, so to a browser it is a new site with empty storage."""

    request_queue_size = 64

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream = server
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.paths = []
        self.chats = []
        """The bodies of the chat requests so far."""
        self.added_fields = {}
        """Go into each chat request."""
        self.replies = {}
        """For a path, what its next request gets: a `Stream`, or a status and HTML."""
        self.hidden_headers = {"connection", "transfer-encoding", "content-length"}
        self.streams = []

    def script(self):
        """Makes the next answer a `Stream`."""
        self.replies[CHAT] = stream = Stream()
        self.streams.append(stream)
        return stream

    def last_messages(self):
        return [(message["role"], message["content"]) for message in self.chats[-1]["messages"]]


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # When either side breaks off, so does the proxy.
        with contextlib.suppress(ConnectionError, http.client.IncompleteRead):
            super().handle()

    def do_POST(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
        reply = proxy.replies.pop(self.path, None)
        proxy.paths.append(self.path)
        if self.path == CHAT:
            proxy.chats.append(json.loads(body))
            body = proxy.chats[-1] | proxy.added_fields
        if isinstance(reply, Stream):
            self.reply(200, [("Content-Type", "text/event-stream")], iter(reply.pieces.get, None))
        elif reply:
            self.reply(reply[0], [("Content-Type", "text/html")], [reply[1]])
        else:
            self.forward(body)

    do_GET = do_POST

    def forward(self, body):
        headers = {name: value for name, value in self.headers.items() if name.lower() != "content-length"}
        try:
            connection = self.server.upstream.send(self.path, body, headers, self.command)
        except ConnectionRefusedError:
            return self.reply(502, [("Content-Type", "text/html")], [BAD_GATEWAY])
        with contextlib.closing(connection):
            response = connection.getresponse()
            kept = [header for header in response.getheaders() if header[0].lower() not in self.server.hidden_headers]
            self.reply(response.status, kept, iter(response.read1, b""))

    def reply(self, status, headers, pieces):
        self.send_response_only(status)
        for name, value in [*headers, ("Transfer-Encoding", "chunked")]:
            self.send_header(name, value)
        self.end_headers()
        for piece in pieces:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")


@contextlib.contextmanager
def proxy_for(server):
    with Proxy(server) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy
        finally:
            for stream in proxy.streams:
                stream.cut()
            proxy.shutdown()
