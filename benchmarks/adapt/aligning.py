"""The time of `Align` beside harmonypy, and the peak memory of learning an alignment. For Linux.

python -m benchmarks.adapt.aligning [--rows N ...] [--gigabytes N] [--scratch DIR]

Rows are of 12 types, in other shares in each state. Both tools use their default threads.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.performance.data import command, show
from lifestream import Align

WIDTH, TYPES, STATES, FILE_BYTES = 50, 12, 10, 100_000_000


def cells(rows, seed=0):
    world, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    centres = world.normal(size=(TYPES, WIDTH)) * 4 / np.sqrt(np.arange(1, WIDTH + 1))
    means = centres + world.normal(0, 0.5, (STATES, 1, WIDTH))
    means += world.normal(0, 0.2, means.shape)
    shares = world.dirichlet(np.full(TYPES, 3), STATES) / STATES
    states, types = np.divmod(rng.choice(shares.size, rows, p=shares.ravel()), TYPES)
    return means.astype("f4")[states, types] + rng.standard_normal((rows, WIDTH), "f4"), states


def ours(X, states):
    Align().fit_transform(X, states=states)


def harmony(X, states):
    from harmonypy import run_harmony

    run_harmony(X, pd.DataFrame({"state": states.astype(str)}), "state", verbose=False)


def seconds(method, X, states):
    """The best of three runs, or the first if it is long."""
    times = []
    while len(times) < 3 and sum(times) < 10:
        start = time.perf_counter()
        method(X, states)
        times.append(time.perf_counter() - start)
    return min(times)


def memory(scratch, gigabytes):
    size, files, store = min(gigabytes * 1e9, FILE_BYTES), scratch / "files", scratch / "store"
    files.mkdir()
    for i in range(round(gigabytes * 1e9 / size)):
        X, states = cells(int(size / 4 / WIDTH), i)
        embedding = pa.FixedSizeListArray.from_arrays(X.ravel(), WIDTH)
        table = pa.table({"state": states, "embedding": embedding})
        pq.write_table(table, files / f"{i}.parquet", 100_000, use_dictionary=False)
    command("ingest", store, files, "--state-column", "state")
    command("fit", store)
    show(f"`align` of {gigabytes:g} GB", "Seconds", "Peak memory")
    show(*["---"] * 3)
    for what in "learning it first", "once it is stored":
        taken, peak, _ = command("align", store, files, "-o", scratch / "out.parquet")
        show(what, f"{taken:.1f}", f"{peak / 1e6:,.0f} MB")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[5000, 500_000])
    parser.add_argument("--gigabytes", type=float, default=10, help="0 leaves memory out")
    parser.add_argument("--scratch", help="a folder with room for four times that")
    options = parser.parse_args(arguments)
    show("Rows", "`Align`, s", "harmonypy, s")
    show(*["---"] * 3)
    for rows in options.rows:
        data = cells(rows)
        show(f"{rows:,}", *(f"{seconds(method, *data):.2f}" for method in (ours, harmony)))
    if options.gigabytes:
        with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
            memory(Path(scratch), options.gigabytes)


if __name__ == "__main__":
    main()
