import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest


@pytest.fixture
def csv_file(tmp_path):
    """Saves text exactly as given, as a file that was finished long ago."""

    def save(text, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        os.utime(path, (0, 0))
        return path

    return save


class Handler(SimpleHTTPRequestHandler):
    """Python's own server, which knows neither ranges nor ETags unless `modern`, nor HEAD."""

    def log_message(self, *arguments):
        pass

    def end_headers(self):
        path = Path(self.translate_path(self.path))
        if self.server.modern and path.exists():
            self.send_header("ETag", f'"{hash(path.read_bytes())}"')
        super().end_headers()

    def do_HEAD(self):
        self.send_error(405)

    def do_GET(self):
        path = Path(self.translate_path(self.path))
        if self.server.chunked and path.exists():
            self.protocol_version = "HTTP/1.1"
            self.send_response(200)
            self.send_header("Transfer-Encoding", "chunked")
            self.send_header("Connection", "close")
            self.end_headers()
            data = path.read_bytes()
            return self.wfile.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data))
        if not (self.server.modern and "Range" in self.headers and path.exists()):
            return super().do_GET()
        data = path.read_bytes()
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self.server.sent.append(last + 1 - first)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
        self.send_header("Content-Length", str(last + 1 - first))
        self.end_headers()
        self.wfile.write(data[first : last + 1])


@pytest.fixture
def server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.modern, server.chunked, server.sent = True, False, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
