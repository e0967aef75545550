"""Rows, files and timers that the speed and memory benchmarks share."""

import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from threadpoolctl import threadpool_info

BLOCK = 50_000


def blocks(rows, features, states, *, interleaved=False, seed=0):
    """Float32 embeddings whose first eight columns move with the state, with their states."""
    rng = np.random.default_rng(seed)
    shifts = rng.normal(size=(states, 8)).astype(np.float32)
    step = max(BLOCK * 512 // features, 1)
    for start in range(0, rows, step):
        index = np.arange(start, min(start + step, rows))
        tags = index % states if interleaved else index * states // rows
        X = rng.random((len(index), features), np.float32)
        X[:, :8] += shifts[tags]
        yield X, tags


def in_memory(rows, features, states, **options):
    X, tags = zip(*blocks(rows, features, states, **options), strict=True)
    return np.concatenate(X), np.concatenate(tags)


def classes_of(X):
    """Two classes, which eight of the steady columns show through noise."""
    signal = X[:, -8:].sum(axis=1) + np.random.default_rng(1).normal(0, 0.5, len(X))
    return (signal > np.median(signal)).astype(np.int64)


def write_parquet(path, rows, features, states, **options):
    """One plain column for each feature, as pandas writes a frame."""
    writer = None
    for X, tags in blocks(rows, features, states, **options):
        columns = {f"f{i}": column for i, column in enumerate(np.ascontiguousarray(X.T))}
        table = pa.table(columns | {"state": tags})
        writer = writer or pq.ParquetWriter(path, table.schema, use_dictionary=False)
        writer.write_table(table)
    writer.close()
    return path


def best(call, repeats, before=lambda: None):
    """The least wall time of `call(before())`, or of `call()`."""
    times = []
    for _ in range(repeats):
        given = before()
        start = time.perf_counter()
        call() if given is None else call(given)
        times.append(time.perf_counter() - start)
    return min(times)


def command(*arguments, variables=None):
    """Run `lifestream` in a new process. Gives its wall time, peak resident bytes and output.

    `variables` are set in its environment, or unset if they are None.
    """
    # The kernel's own high-water mark: sampling would miss peaks, and `ru_maxrss` is inherited.
    code = (
        "import atexit, sys; from lifestream.cli import main;"
        "atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr)); main()"
    )
    env = {name: value for name, value in (os.environ | (variables or {})).items() if value}
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, env=env
    )
    seconds = time.perf_counter() - start
    if done.returncode:
        raise RuntimeError(done.stderr)
    return seconds, 1024 * int(done.stderr.split("VmHWM:")[1].split()[0]), done.stdout


def hardware():
    names = [
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line
    ]
    blas = next(pool for pool in threadpool_info() if pool["user_api"] == "blas")
    return (
        f"{names[0].split(': ')[1] if names else platform.machine()}, {psutil.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 1e9:.0f} GB; Python {platform.python_version()}, NumPy "
        f"{np.__version__}, {blas['internal_api']} {blas['version']} ({blas.get('architecture')})"
    )


def show(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
