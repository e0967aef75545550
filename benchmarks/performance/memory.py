"""Peak memory of the commands on large inputs, beside the dry run's prediction. For Linux.

python -m benchmarks.performance.memory [--scratch DIR] [--only CASE ...] [--quick]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.performance.data import command, hardware, show, write_parquet

# Rows, features, states, whether they are interleaved, and options.
CASES = {
    "4GB": (2_000_000, 512, 4, False, []),
    "10GB": (5_000_000, 512, 200, True, []),
    "tight": (1_000_000, 512, 200, True, ["--memory", "600MB"]),
    "states": (500_000, 2048, 200, True, ["--memory", "1.5GB"]),
    "wide": (20_000, 50_000, 4, False, []),
}
QUICK = {"4GB": (2000, 16, 4, False, [])}


def write_wide(folder, rows, features, states):
    """One NPY file for each state: 64 factors, of which 8 move with it, and noise."""
    rng = np.random.default_rng(0)
    loadings = rng.standard_normal((64, features), np.float32)
    folder.mkdir()
    for state in range(states):
        factors = rng.standard_normal((rows // states, 64), np.float32)
        factors[:, :8] *= rng.uniform(0.3, 3, 8)
        np.save(
            folder / f"{state}.npy",
            factors @ loadings + rng.random((len(factors), features), np.float32),
        )
    return folder


def run(scratch, rows, features, states, interleaved, options):
    if features > 8192:
        source = write_wide(scratch / "rows", rows, features, states)
        roles, settings = ["--state-from", "filename"], ["--rank", 64]
    else:
        source = write_parquet(
            scratch / "rows.parquet", rows, features, states, interleaved=interleaved
        )
        roles, settings = ["--state-column", "state"], []
    store = scratch / "store"
    steps = [command("ingest", store, source, *roles, *options)]
    predicted = json.loads(command("fit", store, *settings, *options, "--dry-run", "--json")[2])
    steps.append(command("fit", store, *settings, *options, "--json"))
    steps.append(command("transform", store, source, "-o", scratch / "out.npy", *options))
    case = f"{rows:,} × {features:,} ({rows * features * 4 / 1e9:.0f} GB), {states} states"
    cells = [f"{seconds:.0f} s, {peak / 1e6:,.0f} MB" for seconds, peak, _ in steps]
    k = json.loads(steps[1][2])["k"]
    show(
        case,
        " ".join(map(str, settings + options)),
        *cells,
        f"{predicted['memory'] / 1e6:,.0f} MB",
        k,
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", help="a folder with 35 GB free")
    parser.add_argument("--only", nargs="+", choices=CASES)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args(arguments)
    print(hardware(), end="\n\n")
    show("Rows", "Options", "`ingest`", "`fit`", "`transform`", "Predicted for `fit`", "k")
    show(*["---"] * 7)
    for name, case in (QUICK if options.quick else CASES).items():
        if not options.only or name in options.only:
            with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
                run(Path(scratch), *case)


if __name__ == "__main__":
    main()
