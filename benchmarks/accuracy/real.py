"""Real data: hiding the donor of blood cells, and predicting for new subjects and later batches."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier, kneighbors_graph
from sklearn.preprocessing import StandardScaler

from benchmarks.accuracy.methods import Map, installed, leace, logistic, stationary_subspace
from benchmarks.accuracy.reporting import Table, parser_for, require_files, running, seeds_of
from lifestream import LIFE, evaluate
from lifestream.core.arrays import Rows

NEIGHBOURS = 30
RANK = 64
RAW, AUTOMATIC, ADVISED = "ERM, all columns", "LIFE, automatic k", "As `evaluate` advises"


def read(paths: list[Path], state: str, target: str | None = None) -> tuple[Rows, Rows, Rows]:
    """Features, states and targets."""
    frame = pd.concat(map(pd.read_parquet, sorted(paths)))
    states = frame.pop(state).to_numpy()
    y = frame.pop(target).to_numpy() if target else np.empty(0)
    return frame.to_numpy(float), states, y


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
    life = LIFE().fit(X, states=donor)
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


def classifiers(X: Rows, states: Rows, y: Rows, rank: int) -> tuple[dict[str, Map], dict[str, int]]:
    """Each method's classifier, for standardised columns; and each k that was chosen."""
    Z = (axes := PCA(rank, svd_solver="covariance_eigh").fit(X)).transform(X)

    def on_axes(features: Map) -> Map:
        return logistic(X, y, lambda rows: features(axes.transform(rows)))

    def after(life: LIFE) -> Map:
        return logistic(X, y, life.fit(X, y, states=states).transform)

    automatic = LIFE(conditional=True, rank=rank)
    found = {
        RAW: LogisticRegression(max_iter=2000).fit(X, y).predict,
        f"ERM, {rank} whitened axes": on_axes(np.asarray),
        AUTOMATIC: after(automatic),
    }
    advised = evaluate(LIFE(conditional=True, rank=rank), X, y, states=states).recommended_k
    found[ADVISED] = found[RAW] if advised is None else after(LIFE(advised, True, rank))
    for k in (rank - 2, rank - 8, rank // 2):
        found[f"LIFE, k = {k}"] = after(LIFE(k, conditional=True, rank=rank))
    k = rank - 2
    found[f"Literal algorithm, k = {k}"] = after(LIFE(k, True, rank, method="paper"))
    found[f"Stationary subspace analysis, k = {k}"] = on_axes(stationary_subspace(Z, states, k))
    if installed("concept_erasure"):
        found["LEACE"] = on_axes(leace(Z, states))
    return found, {AUTOMATIC: automatic.n_components_, ADVISED: advised or X.shape[1]}


def held_out(
    title: str, X: Rows, states: Rows, y: Rows, splits: list[tuple[Rows, Rows]], rank: int
) -> Table:
    """`splits` are the learning states and the test states. The spread is over test states."""
    table = Table(f"{title}, accuracy, %")
    for learning, test in splits:
        seen = np.isin(states, learning)
        Z = StandardScaler().fit(X[seen]).transform(X)
        found, chosen = classifiers(Z[seen], states[seen], y[seen], rank)
        for name, predict in found.items():
            for state in test:
                rows = states == state
                table.add(name, "mean", 100 * np.mean(predict(Z[rows]) == y[rows]))
        for name, k in chosen.items():
            table.add(name, "k", k)
    for name, row in table.rows.items():
        table.add(name, "worst state", min(row["mean"]))
    return table


def main(arguments: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="holds pbmc.parquet, activity/ and gas/"
    )
    options = parser.parse_args(arguments)
    data, quick = options.data, options.quick
    require_files(data, "pbmc.parquet", "activity/*.parquet", "gas/*.parquet")
    some, rank = (slice(None, None, 5), 12) if quick else (slice(None), RANK)
    with running("concept_erasure", "harmonypy"):
        X, donors, _ = read([data / "pbmc.parquet"], "donor")
        print(pbmc(X[some], donors[some], seeds_of(options)), flush=True)

        X, states, y = read(list(data.glob("activity/*.parquet")), "subject", "activity")
        names = np.unique(states)
        folds = [(np.setdiff1d(names, names[i::5]), names[i::5]) for i in range(1 if quick else 5)]
        print(held_out("Activity", X[some], states[some], y[some], folds, rank), flush=True)

        X, states, y = read(list(data.glob("gas/*.parquet")), "batch", "gas")
        names = np.unique(states)
        later = [(names[:i], names[i : i + 1]) for i in range(2, 3 if quick else len(names))]
        print(held_out("Gas", X[some], states[some], y[some], later, rank))


if __name__ == "__main__":
    main()
