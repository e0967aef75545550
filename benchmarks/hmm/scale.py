"""Peak memory of the `hmm` commands on one long series with a time column."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.hmm.planted import slow_regimes

REGIMES, STAY, BATCH = 4, 100, 1_000_000


def write(path: Path, first: int, rows: int, channels: int) -> None:
    """Each regime shifts one channel's level, or else has its own spread in each of several."""
    names = [f"x{channel}" for channel in range(channels)]
    schema = pa.schema({"time": pa.int64()} | dict.fromkeys(names, pa.float32()))
    spreads = np.random.default_rng(0).lognormal(0, 0.5, (REGIMES, channels))
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for start in range(first, first + rows, BATCH):
            size, rng = min(BATCH, first + rows - start), np.random.default_rng(start)
            values = rng.gamma(2, size=(channels, size))
            regimes = slow_regimes(size, REGIMES, STAY, rng)
            values = values + 3 * regimes if channels == 1 else (values - 2) * spreads[regimes].T
            writer.write_table(pa.table([start + np.arange(size), *values], schema=schema))


def measured(label: str, *arguments: object) -> dict[str, Any]:
    """Run a command, which is one process, and print its CPU time and peak resident memory."""
    command = [sys.executable, "-m", "lifestream", *map(str, arguments), "--json"]
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in (0, 3):
            raise SystemExit(f"`{label}` failed")
        output.seek(0)
        result = json.load(output)
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    print(f"| {label} | {usage.ru_utime + usage.ru_stime:.0f} | {megabytes:.0f} |", flush=True)
    return result


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**8, help="takes 25 bytes of disk a row")
    parser.add_argument("--channels", type=int, default=1, help="each takes 8 more bytes")
    parser.add_argument("--quick", action="store_true", help="a small run, to see that it works")
    options = parser.parse_args(arguments)
    rows = 10_000 if options.quick else options.rows
    with tempfile.TemporaryDirectory() as scratch:
        store, first, later = (Path(scratch) / name for name in ("store", "1.parquet", "2.parquet"))
        write(first, 0, rows, options.channels)
        print(f"{rows:,} rows\n\n| command | CPU seconds | peak MB |\n|---|---|---|")
        measured("ingest", "ingest", store, first, "--no-state", "--time-column", "time")
        fitted = measured("hmm fit", "hmm", "fit", store)
        if not options.quick:
            measured("hmm fit --workers 16", "hmm", "fit", store, "--workers", 16, "--recount")
            measured("hmm tag", "hmm", "tag", store)
            measured("hmm score", "hmm", "score", store)
            write(later, rows, rows // 100, options.channels)
            measured("ingest, 1% more", "ingest", store, later, "--no-state")
            measured("hmm check, on those", "hmm", "check", store)
            again = measured("hmm fit, again", "hmm", "fit", store)
            print(f"\nThat fit counted {again['rows_counted']:,} rows.")
    stays = ", ".join(f"{regime['duration']:.0f}" for regime in fitted["regimes"])
    print(f"\n{fitted['rows']:,} rows gave regimes that last {stays} rows.")
    print(f"The series has {REGIMES} that last {STAY}.")


if __name__ == "__main__":
    main()
