"""Peak memory of `fit`, `predict` and `align` on a large input. For Linux.

python -m benchmarks.adapt.memory [--scratch DIR] [--gigabytes N] [--steps STEP ...]

The Parquet files have 40 interleaved states and a list column. The folder needs three times their
size.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.performance.data import command, show

WIDTH, CLASSES, STATES, FILE_BYTES = 256, 5, 40, 250_000_000
STEPS = "fit", "predict", "align"


def write(path, rows, seed):
    shared, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    centres, offsets = (shared.standard_normal((n, WIDTH), np.float32) for n in (CLASSES, STATES))
    state, y = rng.integers(STATES, size=rows), rng.integers(CLASSES, size=rows)
    X = rng.standard_normal((rows, WIDTH), np.float32) + 0.2 * centres[y] + offsets[state]
    embedding = pa.FixedSizeListArray.from_arrays(X.ravel(), WIDTH)
    table = pa.table({"state": state, "y": y, "embedding": embedding})
    pq.write_table(table, path, row_group_size=20_000, use_dictionary=False, compression=None)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", help="a folder with room for the output")
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--steps", nargs="+", choices=STEPS[1:], default=STEPS[1:])
    options = parser.parse_args(arguments)
    size = min(options.gigabytes * 1e9, FILE_BYTES)
    with tempfile.TemporaryDirectory(dir=options.scratch) as name:
        scratch = Path(name)
        (files := scratch / "files").mkdir()
        for i in range(round(options.gigabytes * 1e9 / size)):
            write(files / f"{i}.parquet", int(size / 4 / WIDTH), i)
        store = scratch / "store"
        command("ingest", store, files, "--state-column", "state", "--target", "y")
        show("Command", "Peak memory", "It said")
        show(*["---"] * 3)
        for step in STEPS[0], *options.steps:
            more = () if step == "fit" else (files, "-o", scratch / "out.parquet")
            _, peak, said = command(step, store, *more)
            show(f"`{step}`", f"{peak / 1e6:,.0f} MB", " ".join(said.split())[:200])


if __name__ == "__main__":
    main()
