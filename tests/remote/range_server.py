"""A loopback HTTP server over a folder, which logs its requests and injects faults."""

import hashlib
import re
import socket
import struct
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote


class Logged(NamedTuple):
    target: str
    headers: dict
    nbytes: int


class RangeServer(ThreadingHTTPServer):
    """`faults` are served first, one per request: a status, or a name from `Handler.do_GET`."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = Path(folder)
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.log = []
        self.faults = []
        self.ranges = self.etags = True
        self.longest = None  # A cap on the length of a response.
        self.before = lambda handler: None  # May block, or return (status, headers, body).
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        pass  # Clients hang up on purpose.

    def url(self, name):
        return f"{self.root}/{quote(str(name))}"

    def take(self):
        """The count of requests, and of bytes sent, since the last call."""
        log, self.log = self.log, []
        return len(log), sum(entry.nbytes for entry in log)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, headers=None, body=b""):
        self.server.log.append(Logged(self.path, dict(self.headers), len(body)))
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        server, fault = self.server, None
        with suppress(IndexError):
            fault = server.faults.pop(0)
        if answer := server.before(self):
            return self.answer(*answer)
        if isinstance(fault, int):
            return self.answer(fault, body=f"No: {self.path}".encode())
        if fault in ("reset", "stall"):
            server.log.append(Logged(self.path, dict(self.headers), 0))
            time.sleep(2 if fault == "stall" else 0)
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return self.connection.close()

        path = server.folder / unquote(self.path.partition("?")[0]).lstrip("/")
        if not path.is_file():
            return self.answer(404)
        data = path.read_bytes()
        headers = {"ETag": f'"{hashlib.md5(data).hexdigest()}"'} if server.etags else {}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not asked or not server.ranges:
            return self.answer(200, headers, data)
        start, stop = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
        if start >= len(data):
            return self.answer(416, {"Content-Range": f"bytes */{len(data)}"})
        start += fault == "shifted"
        stop = min(stop, start + (server.longest or len(data)))
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        body = data[start:stop]
        if fault == "cut":  # The connection drops midway.
            headers["Content-Length"], self.close_connection = len(body), True
        if fault in ("cut", "short"):
            body = body[: len(body) // 2]
        return self.answer(206, headers, body)

    do_HEAD = do_GET
