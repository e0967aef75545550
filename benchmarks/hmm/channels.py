"""How well regimes of several channels are recovered, beside hmmlearn and a Gaussian mixture."""

from __future__ import annotations

import argparse
import logging
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

from benchmarks.hmm.planted import Floats, Integers
from benchmarks.hmm.planted_channels import PROBLEMS
from lifestream import NonparametricHMM

Case = tuple[Floats, Integers, list[int]]
"""The rows, their true regimes, and the lengths of their sequences."""
Method = Callable[[Floats, list[int], int], Integers]
STARTS = 5


def ours(X: Floats, lengths: list[int], states: int | str) -> Integers:
    return NonparametricHMM(states).fit(X, lengths).decode(X, lengths)


def gaussian_hmm(X: Floats, lengths: list[int], states: int) -> Integers:
    from hmmlearn.hmm import GaussianHMM

    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    X, fits = reduced(X), []
    for seed in range(STARTS):
        model = GaussianHMM(states, "full", n_iter=100, random_state=seed)
        try:
            fits.append((model.fit(X, lengths).score(X, lengths), seed, model))
        except ValueError:  # A state collapsed. The other starts stand.
            continue
    return max(fits)[2].predict(X, lengths)


def mixture(X: Floats, lengths: list[int], states: int) -> Integers:
    return GaussianMixture(states, n_init=STARTS, random_state=0).fit_predict(reduced(X))


def reduced(X: Floats) -> Floats:
    """Standardise. Full covariances of 80 columns need more rows, so take five components."""
    return scale(X) if X.shape[1] < 50 else PCA(5, random_state=0).fit_transform(scale(X))


OURS: dict[str, Method] = {
    "Ours": ours,
    "Ours, `auto`": lambda X, lengths, _: ours(X, lengths, "auto"),
}
PEERS: dict[str, Method] = {"`GaussianHMM`": gaussian_hmm, "Mixture": mixture}


def real(folder: Path) -> Iterator[tuple[str, list[Case]]]:
    def case(rows: pd.DataFrame, target: str, run: str, columns: pd.Index) -> Case:
        lengths = rows.groupby(run, sort=False).size().tolist()
        return rows[columns].to_numpy(float), pd.factorize(rows[target])[0], lengths

    emg = pd.read_parquet(folder / "series/emg.parquet")
    people = emg.groupby(emg["state"].str[:3])
    yield "EMG, each person", [case(own, "target", "state", emg.columns[3:]) for _, own in people]
    activity = pd.read_parquet(folder / "activity")
    names = "activity", "subject", activity.columns[:80]
    yield "Activity, each subject", [case(own, *names) for _, own in activity.groupby("subject")]
    yield "Activity, all subjects", [case(activity, *names)]
    skab = pd.read_parquet(folder / "series/skab.parquet")
    runs = skab[skab["state"] != "anomaly-free"].groupby("state")
    yield "SKAB, each run", [case(own, "target", "state", skab.columns[3:]) for _, own in runs]
    # The rest were set aside while the method was designed.
    lifts = pd.read_parquet(folder / "tables/weight_lifting.parquet")
    names = "target", "state", lifts.columns.drop(["state", "target", "time"], errors="ignore")
    yield "Weight lifting, each person", [case(own, *names) for _, own in lifts.groupby("state")]
    plant = pd.read_parquet(folder / "series/tennessee_eastman.parquet")
    runs = [own for _, own in plant.groupby("state") if own["target"].nunique() == 2]
    yield (
        "Tennessee Eastman, each run",
        [case(own, "target", "state", plant.columns[3:]) for own in runs],
    )


def planted(draws: int) -> Iterator[tuple[str, list[Case]]]:
    for name, draw in PROBLEMS.items():
        problems = [draw(np.random.default_rng(seed)) for seed in range(draws)]
        yield name, [(X.reshape(len(X), -1), regimes, [len(X)]) for X, regimes in problems]


def cell(method: Method, cases: list[Case], each: bool) -> str:
    began, scores, counts = time.process_time(), [], []
    for X, regimes, lengths in cases:
        found = method(X, lengths, len(set(regimes)))
        scores.append(adjusted_rand_score(regimes, found))
        counts.append(len(set(found)))
    seconds = (time.process_time() - began) / len(cases)
    listed = f" {np.round(scores, 2).tolist()}" if each else ""
    return f"{np.mean(scores):.3f}, {np.mean(counts):.1f} regimes, {seconds:.2f} s{listed}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the real data; without it, planted problems")
    parser.add_argument("--draws", type=int, default=5, help="of each planted problem")
    parser.add_argument("--peers", action="store_true", help="run the other methods in our place")
    parser.add_argument("--each", action="store_true", help="list each case's score")
    options = parser.parse_args(arguments)
    methods = PEERS if options.peers else OURS
    print("Mean adjusted Rand index, regimes found, and CPU seconds for one case\n")
    print("| Series |", " | ".join(methods), "|\n|---|---|---|")
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        for name, cases in real(options.data) if options.data else planted(options.draws):
            if not (options.peers and np.isnan(cases[0][0]).any()):
                cells = [cell(method, cases, options.each) for method in methods.values()]
                print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
