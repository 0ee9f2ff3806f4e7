"""A loopback HTTP server over a folder, which logs its requests and injects faults."""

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
    method: str = "GET"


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
        self.version = None  # For the ETag, in place of the time of writing.
        self.longest = None  # A cap on the length of a response.
        self.missing = 404
        self.locate = lambda path: path  # From a URL's path to a file's.
        self.api = lambda path: None  # May return JSON, which no log or fault applies to.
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

    def answer(self, status, headers=None, body=b"", log=True):
        if log:
            sent = len(body) * (self.command != "HEAD")
            self.server.log.append(Logged(self.path, dict(self.headers), sent, self.command))
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        server, fault = self.server, None
        name = unquote(self.path.partition("?")[0])
        if text := server.api(name):
            return self.answer(200, {"Content-Type": "application/json"}, text.encode(), log=False)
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

        path = server.folder / server.locate(name).lstrip("/")
        if not path.is_file():
            return self.answer(server.missing)
        size, written = path.stat().st_size, server.version or path.stat().st_ctime_ns
        headers = {"ETag": f'"{size}-{written}"'} if server.etags else {}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not asked or not server.ranges:
            return self.answer(200, headers, path.read_bytes())
        start, stop = int(asked[1]), min(int(asked[2] or size) + 1, size)
        if start >= size:
            return self.answer(416, {"Content-Range": f"bytes */{size}"})
        start += fault == "shifted"
        stop = min(stop, start + (server.longest or size))
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(stop - start)
        if fault == "cut":  # The connection drops midway.
            headers["Content-Length"], self.close_connection = len(body), True
        if fault in ("cut", "short"):
            body = body[: len(body) // 2]
        return self.answer(206, headers, body)

    do_HEAD = do_GET
