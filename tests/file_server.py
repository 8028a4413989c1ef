"""A loopback HTTP server that can drop connections and return error statuses."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")[0])
        server.offsets.append(offset)
        status = server.on_request(len(server.offsets))
        content = server.files.get(self.path.partition("?")[0])
        if status or content is None:
            return self.send_error(status or 404, self.path)  # the reason phrase quotes the URL
        if isinstance(content, str):
            self.send_response(302)
            self.send_header("Location", content)
            return self.end_headers()
        headers = server.get_validators(content)
        if_range = self.headers.get("If-Range")
        is_changed = server.supports_if_range and if_range not in (None, *headers.values())
        if is_changed or not server.supports_range:
            offset = 0
        if offset >= len(content):
            return self.send_error(416)
        if offset:
            headers["Content-Range"] = f"bytes {offset}-{len(content) - 1}/{len(content)}"
        if b"html>" in content[:20]:
            headers["Content-Type"] = "text/html"
        self.send_response(206 if offset else 200)
        for name, value in (headers | {"Content-Length": len(content) - offset}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content[offset : offset + server.bytes_per_connection])

    def end_headers(self):
        self.send_header("Retry-After", self.server.retry_after)
        super().end_headers()

    def log_message(self, *_):
        pass


class FileServer(ThreadingHTTPServer):
    bytes_per_connection = 2_000_000
    retry_after = 0
    supports_range = supports_if_range = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), FileHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # content by path; a string is a redirect
        self.offsets = []  # the Range offset of each request

    def on_request(self, request_number):
        """Return an error status, or None to serve the file."""

    def get_validators(self, content):
        return {"ETag": f'"{hashlib.md5(content).hexdigest()}"'}

    def handle_error(self, *_):
        """Clients close the connection when they need only the headers."""

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture(name="server")
def start_server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("tenacity.nap.time", type("Clock", (), {"sleep": (delays := []).append}))
    server = FileServer()
    server.delays = delays  # the client's retry delays, in seconds
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.stop()
