"""What passes through the client while a Dask cluster computes, as rows and states grow.

Network bytes are counted by a relay between the client and the scheduler, and file bytes by the
kernel (on Linux). Run as `python -m benchmarks.performance.cluster_traffic`.
"""

import argparse
import socket
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from distributed import LocalCluster

from lifestream import Store

FILES = 4


class Relay:
    """Forwards connections to a scheduler, counting the bytes in both directions."""

    def __init__(self, scheduler):
        self._port = int(scheduler.rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sizes = []
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def bytes(self):
        return sum(self._sizes)

    def _accept(self):
        while True:
            ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
            for pair in (ends, ends[::-1]):
                threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, sink):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while data := source.recv(1 << 20):
                self._sizes.append(len(data))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
        source.close()


def file_bytes():
    """This thread's alone, as a scheduler in this process reads /proc all the time."""
    counters = dict(
        line.split(": ") for line in Path("/proc/thread-self/io").read_text().splitlines()
    )
    return int(counters["rchar"]) + int(counters["wchar"])


def measure(scheduler, rows, states, features):
    """The bytes through the client in each step of a job of this size."""
    generator, relay = np.random.default_rng(0), Relay(scheduler)
    with tempfile.TemporaryDirectory() as folder, Store(f"{folder}/store", relay.address) as store:
        for name in [*(f"old{i}" for i in range(FILES)), "new"]:
            values = generator.normal(size=(rows // FILES, features))
            values[:, :2] *= 1 + np.arange(len(values))[:, None] % states % 3
            codes = np.arange(len(values)) % (states // FILES if name == "new" else states)
            frame = (
                pd.DataFrame(values).add_prefix("x").assign(site=[name[0] + str(c) for c in codes])
            )
            frame.to_parquet(f"{folder}/{name}.parquet")
        old, new = f"{folder}/old*.parquet", f"{folder}/new.parquet"
        steps = {
            "ingest": lambda: store.ingest(old, state_column="site"),
            "fit": lambda: store.fit(features // 2),
            "ingest more": lambda: store.ingest(new),
            "calibrate": store.sensitivity,
            "check": store.check,
            "transform": lambda: store.transform(old, to=f"{folder}/out.npy"),
            "verify": store.verify,
        }
        passed = {}
        for name, step in steps.items():
            before = relay.bytes + file_bytes()
            step()
            passed[name] = relay.bytes + file_bytes() - before
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    rows, states, features = (400, 4, 4) if parser.parse_args().quick else (16_000, 8, 128)
    sizes = [(rows, states), (16 * rows, states), (16 * rows, 16 * states)]
    if features == 4:
        sizes = sizes[:1]
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        measure(cluster.scheduler_address, 400, 4, 4)  # imports read files too
        table = {
            f"{n:,} rows, {m} states": {
                "(the rows)": 8 * n * features,
                "(the moments)": 8 * m * features**2,
                **measure(cluster.scheduler_address, n, m, features),
            }
            for n, m in sizes
        }
    print(f"MB through the client, with {features} features and two workers")
    print((pd.DataFrame(table) / 1e6).round(2).to_string())


if __name__ == "__main__":
    main()
