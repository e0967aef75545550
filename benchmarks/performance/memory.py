"""Peak memory of the commands on large inputs, beside the dry run's prediction. For Linux.

python -m benchmarks.performance.memory [--scratch DIR] [--only CASE ...] [--quick]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.performance.data import command, hardware, show, write_parquet

# Rows, features, states, the kind of input, and options.
CASES = {
    "2GB": (1_000_000, 512, 200, "parquet", []),
    "wide": (5_000, 50_000, 4, "npy", []),
    "10GB": (5_000_000, 512, 200, "parquet", []),
    "tight": (1_000_000, 512, 200, "parquet", ["--memory", "600MB"]),
    "states": (500_000, 2048, 200, "parquet", ["--memory", "1.5GB"]),
    "sparse": (500_000, 2000, 4, "h5ad", []),
}
DEFAULT = ["2GB", "wide"]
QUICK = 2000, 80, 4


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


def write_sparse(path, rows, features, states):
    """AnnData whose `X` is a CSR matrix of counts, a twentieth of them not zero."""
    import anndata

    rng = np.random.default_rng(0)
    each = features // 20
    columns = 20 * np.arange(each, dtype=np.int32) + rng.integers(20, size=(rows, each), dtype="i4")
    counts = 1 + rng.poisson(2, columns.size).astype(np.float32)
    starts = each * np.arange(rows + 1)
    X = sparse.csr_matrix((counts, columns.ravel(), starts), (rows, features))
    # Names are objects, as anndata cannot write the Arrow strings that pandas would choose.
    cells, genes = (pd.Index(list(map(str, range(n))), dtype=object) for n in X.shape)
    obs = pd.DataFrame({"state": np.arange(rows) * states // rows}, cells)
    anndata.AnnData(X, obs, pd.DataFrame(index=genes)).write_h5ad(path)
    return path


def run(scratch, rows, features, states, kind, options):
    roles, settings = ["--state-column", "state"], []
    if kind == "h5ad":
        source = write_sparse(scratch / "rows.h5ad", rows, features, states)
    elif kind == "npy":
        source = write_wide(scratch / "rows", rows, features, states)
        roles, settings = ["--state-from", "filename"], ["--rank", 64]
    else:
        source = write_parquet(scratch / "rows.parquet", rows, features, states, interleaved=True)
    store = scratch / "store"
    steps = [command("ingest", store, source, *roles, *options)]
    predicted = json.loads(command("fit", store, *settings, *options, "--dry-run", "--json")[2])
    steps.append(command("fit", store, *settings, *options, "--json"))
    steps.append(command("transform", store, source, "-o", scratch / "out.npy", *options))
    case = f"{rows:,} × {features:,} ({rows * features * 4 / 1e9:.0f} GB), {states} states, .{kind}"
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
    parser.add_argument("--scratch", help="a folder with 6 GB free, or 35 GB for every case")
    parser.add_argument("--only", nargs="+", choices=CASES, default=DEFAULT)
    parser.add_argument("--quick", action="store_true", help="tiny inputs, to show that it runs")
    options = parser.parse_args(arguments)
    print(hardware(), end="\n\n")
    show("Rows", "Options", "`ingest`", "`fit`", "`transform`", "Predicted for `fit`", "k")
    show(*["---"] * 7)
    for case in map(CASES.get, options.only):
        with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
            run(Path(scratch), *((*QUICK, *case[3:]) if options.quick else case))


if __name__ == "__main__":
    main()
