"""Peak memory of `align` and `predict` on a large input. For Linux.

python -m benchmarks.adapt.memory [--scratch DIR] [--gigabytes N]

One Parquet file, with 40 interleaved states and a list column, is read under many names.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.performance.data import command, show

WIDTH, CLASSES, FILE_BYTES = 256, 5, 250_000_000


def write(path, rows, states):
    centres = 0.2 * np.random.default_rng(0).normal(size=(CLASSES, WIDTH))
    rng = np.random.default_rng(states.start + 1)
    state, y = rng.integers(len(states), size=rows), rng.integers(CLASSES, size=rows)
    X = rng.standard_normal((rows, WIDTH), np.float32)
    X += centres.astype("f4")[y] + rng.standard_normal((len(states), WIDTH), np.float32)[state]
    embedding = pa.FixedSizeListArray.from_arrays(X.ravel(), WIDTH)
    table = pa.table({"state": state + states.start, "y": y, "embedding": embedding})
    pq.write_table(table, path, row_group_size=20_000, use_dictionary=False, compression=None)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", help="a folder with room for the output")
    parser.add_argument("--gigabytes", type=float, default=10)
    options = parser.parse_args(arguments)
    size = min(options.gigabytes * 1e9, FILE_BYTES)
    with tempfile.TemporaryDirectory(dir=options.scratch) as name:
        scratch = Path(name)
        write(scratch / "learn.parquet", 8000, range(8))
        write(scratch / "new.parquet", int(size / 4 / WIDTH), range(8, 48))
        (files := scratch / "files").mkdir()
        for i in range(round(options.gigabytes * 1e9 / size)):
            os.link(scratch / "new.parquet", files / f"{i}.parquet")
        store, roles = scratch / "store", ["--state-column", "state", "--target", "y"]
        command("ingest", store, scratch / "learn.parquet", *roles)
        command("fit", store)
        show("Command", "Peak memory", "It said")
        show(*["---"] * 3)
        for step in ("predict", "align"):
            _, peak, said = command(step, store, files, "-o", scratch / "out.parquet")
            show(f"`{step}`", f"{peak / 1e6:,.0f} MB", " ".join(said.split()))


if __name__ == "__main__":
    main()
