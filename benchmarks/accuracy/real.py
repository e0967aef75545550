"""Blood cells: hiding the donor without a target. For prediction, see `tables`."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier, kneighbors_graph

from benchmarks.accuracy.methods import installed, leace, stationary_subspace
from benchmarks.accuracy.reporting import Table, parser_for, require_files, running, seeds_of
from lifestream import LIFE
from lifestream.core.arrays import Rows

NEIGHBOURS = 30


def pbmc(X: Rows, donors: Rows, seeds: range) -> Table:
    """Each seed draws four fifths of the cells."""
    table = Table("pbmc, %")
    for seed in seeds:
        cells = np.random.default_rng(seed).permutation(len(X))[: 4 * len(X) // 5]
        raw, donor = X[cells], donors[cells]
        corrected, k = _corrections(raw, donor, seed)
        folds = StratifiedKFold(5, shuffle=True, random_state=seed)
        for name, Z in corrected.items():
            guesser = KNeighborsClassifier(NEIGHBOURS)
            guessed = cross_val_score(guesser, Z, donor, cv=folds, scoring="balanced_accuracy")
            table.add(name, "donor guessed", 100 * guessed.mean())
            # Only pairs from one donor count: between donors, distances ought to change.
            kept = np.mean([_kept(raw[donor == d], Z[donor == d]) for d in np.unique(donor)], 0)
            table.add(name, "neighbours kept", 100 * kept[0])
            table.add(name, "correlation of distances", 100 * kept[1])
            if name.startswith("LIFE"):
                table.add(name, "k", k)
    return table


def _corrections(X: Rows, donor: Rows, seed: int) -> tuple[dict[str, Rows], int]:
    life = LIFE(whiten=True).fit(X, states=donor)
    k = life.n_components_
    found = {
        "Raw": X,
        "LIFE": life.transform(X),
        "LIFE, columns": life.set_params(output="columns").transform(X),
        "Literal algorithm": LIFE(k, method="paper").fit_transform(X, states=donor),
        "Stationary subspace analysis": stationary_subspace(X, donor, k)(X),
        "Donor means erased": X - pd.DataFrame(X).groupby(donor).transform("mean").to_numpy(),
    }
    if installed("concept_erasure"):
        found["LEACE"] = leace(X, donor)(X)
    if installed("harmonypy"):
        from harmonypy import run_harmony

        tags = pd.DataFrame({"donor": donor})
        harmony = run_harmony(X, tags, "donor", verbose=False, random_state=seed, ncores=1)
        found["Harmony"] = np.asarray(harmony.Z_corr)
    return found, k


def _kept(before: Rows, after: Rows) -> tuple[float, float]:
    shared = kneighbors_graph(before, NEIGHBOURS).multiply(kneighbors_graph(after, NEIGHBOURS))
    return shared.sum() / NEIGHBOURS / len(before), np.corrcoef(pdist(before), pdist(after))[0, 1]


def main(arguments: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds pbmc.parquet")
    options = parser.parse_args(arguments)
    require_files(options.data, "pbmc.parquet")
    frame = pd.read_parquet(options.data / "pbmc.parquet")[:: 5 if options.quick else 1]
    donors = frame.pop("donor").to_numpy()
    with running("concept_erasure", "harmonypy"):
        print(pbmc(frame.to_numpy(float), donors, seeds_of(options)))


if __name__ == "__main__":
    main()
