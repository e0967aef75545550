"""Error of the predictive density on planted models, beside hmmlearn.

Times are CPU seconds on one thread, so other work on the machine hardly changes them.
"""

from __future__ import annotations

import argparse
import time
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.hmm.peers import Peer
from benchmarks.hmm.planted import Floats, Planted, agreement, beliefs, posteriors
from lifestream import LifestreamWarning, NonparametricHMM

TEST_ROWS = 2000
GRID = (np.arange(1000) + 0.5) / 1000
OURS: dict[str, dict[str, Any]] = {
    "spectral": {"method": "spectral"},
    "polished": {},
    "refined": {"refine": 10},
}
PEERS = {"GaussianHMM": 1, "GMMHMM": 3}


def distance(density: Floats, truth: Floats) -> float:
    """Return the mean L1 distance, counting any mass that lies off [0, 1]."""
    return float(np.abs(density - truth).mean() + max(1 - density.mean(), 0))


def trial(states: int, rows: int, seed: int, starts: int) -> dict[str, dict[str, float]]:
    """Measure every method on one planted model. With no starts, hmmlearn is left out."""
    rng = np.random.default_rng([states, seed])
    planted = Planted.draw(states, rng)
    test, hidden = planted.sample(TEST_ROWS, rng)
    train, _ = planted.sample(rows, rng)
    oracle = planted.stationary, planted.transition, planted.densities(test)
    truth = beliefs(*oracle) @ planted.densities(GRID).T
    results = {"true model": {"tagged": agreement(posteriors(*oracle).argmax(axis=1), hidden)}}
    for name, options in OURS.items():
        began = time.process_time()
        hmm = NonparametricHMM(states, **options).fit(train)
        results[name] = result = {"seconds": time.process_time() - began}
        predictive = hmm.predict_density(test)
        padded = np.pad(predictive.density, [(0, 0), (1, 1)])
        result["L1"] = distance(padded[:, np.searchsorted(predictive.edges, GRID)], truth)
        low, high = predictive.quantiles([0.05, 0.95]).T
        result["covered"] = float(np.mean((low <= test) & (test <= high)))
        if name != "spectral":
            result["tagged"] = agreement(hmm.decode(test), hidden)
    results["spectral"]["auto"] = NonparametricHMM(method="spectral").fit(train).n_states_
    for name, peaks in PEERS.items() if starts else ():
        peer = Peer.fit(train, states, peaks, starts)
        results[name] = {
            "L1": distance(peer.beliefs(test) @ peer.densities(GRID).T, truth),
            "seconds": peer.seconds,
            "tagged": agreement(peer.model.predict_proba(test[:, None]).argmax(axis=1), hidden),
        }
    return results


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=int, nargs="+", default=[4, 8])
    parser.add_argument("--rows", type=int, nargs="+", default=[10**3, 10**4, 10**5, 10**6])
    parser.add_argument("--models", type=int, default=5, help="planted models to average over")
    parser.add_argument("--starts", type=int, default=0, help="hmmlearn's starts; 0 leaves it out")
    parser.add_argument("--quick", action="store_true", help="a small run, to see that it works")
    options = parser.parse_args(arguments)
    if options.quick:
        options.states, options.rows, options.models = [4], [1000], 1
    columns = ("L1", "seconds", "tagged", "covered", "auto")
    print("| states | rows | method |", " | ".join(columns), "|\n" + "|---" * 8 + "|")
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", LifestreamWarning)
        trial(2, 200, 0, 0)  # Compilation is paid once for each installation.
        for states in options.states:
            for rows in options.rows:
                table: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
                for seed in range(options.models):
                    for name, result in trial(states, rows, seed, options.starts).items():
                        for column, value in result.items():
                            table[name][column].append(value)
                for name, found in table.items():
                    cells = [f"{np.mean(found[c]):.3f}" if c in found else "" for c in columns]
                    print(f"| {states} | {rows:,} | {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
