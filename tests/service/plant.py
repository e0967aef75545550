"""An inbox, a store and a config in one folder, with sites whose verdicts are known."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from zlib import crc32

import numpy as np
import pandas as pd
import pytest

from lifestream import Store
from lifestream.service.config import load
from lifestream_storage.format.repository import Repository

LEARNING = {"a": -3.0, "b": -1.0, "c": 1.0, "d": 3.0}
SECRET = "s3cr3t-t0ken"


def site(name, offset=0.0, rows=400, seed=0, **shifts):
    """x and y are alike everywhere, and `offset` moves z. A shift in x or y is a drift."""
    rng = np.random.default_rng([crc32(name.encode()), seed])
    table = pd.DataFrame(rng.normal(size=(rows, 3)), columns=["x", "y", "z"])
    for column, shift in ({"z": offset} | shifts).items():
        table[column] += shift
    return table.assign(site=name)


class Plant:
    def __init__(self, folder):
        self.inbox, self.path = folder / "inbox", folder / "lifestream.toml"
        self.store = Store(folder / "store")
        self.inbox.mkdir()
        self.configure()

    def configure(self, *lines, settle=0):
        """`lines` are dotted TOML keys."""
        usual = ['store = "store"', 'inbox.path = "inbox"', f"inbox.settle = {settle}"]
        self.path.write_text("\n".join([*usual, 'ingest.state_column = "site"', *lines]))

    @property
    def config(self):
        return load(self.path)

    @property
    def repository(self):
        return Repository(self.store.location)

    @property
    def catalogue(self):
        return self.repository.read(may_be_new=True)

    def drop(self, name, table):
        (path := self.inbox / name).parent.mkdir(exist_ok=True)
        table.to_parquet(staged := self.inbox / ".staged")
        return staged.rename(path)

    def add(self, *tables):
        self.store.ingest(pd.concat(tables, ignore_index=True), state_column="site")

    def fitted(self, **settings):
        self.add(*(site(*item) for item in LEARNING.items()))
        self.store.fit(2, **settings)
        return self

    def stored_bytes(self):
        files = (self.path.parent / "store").rglob("*")
        return b"".join(path.read_bytes() for path in files if path.is_file())


@pytest.fixture
def plant(tmp_path):
    return Plant(tmp_path)


@pytest.fixture
def hook(monkeypatch):
    """A web server at $HOOK, which answers with its `statuses` in turn, and then with 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.calls.append(body | {"path": self.path, "key": self.headers["Idempotency-Key"]})
            server.during()
            self.send_response(server.statuses.pop(0) if server.statuses else 200)
            for header in server.headers.items():
                self.send_header(*header)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.statuses, server.during = [], [], lambda: None
        server.headers = {}
        monkeypatch.setenv("HOOK", f"http://127.0.0.1:{server.server_port}/{SECRET}")
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
