"""CPU seconds to fit and to decode eight channels on one thread, beside one start of hmmlearn."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.hmm.planted import slow_regimes
from lifestream import NonparametricHMM


def seconds(step: Callable[[], object], repeats: int) -> float:
    """Return the least of several runs, so that imports and compilation do not count."""
    times = []
    for _ in range(repeats):
        began = time.process_time()
        step()
        times.append(time.process_time() - began)
    return min(times)


def main(arguments: list[str] | None = None) -> None:
    from hmmlearn.hmm import GaussianHMM

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    rows, rng = parser.parse_args(arguments).rows, np.random.default_rng(0)
    regimes, means = slow_regimes(rows, 4, 100, rng), 1.5 * rng.standard_normal((4, 8))
    noises = {"Gaussian": rng.standard_normal((rows, 8)), "Skewed": rng.gamma(2, size=(rows, 8))}
    print("| Noise | Step | Ours | hmmlearn |\n|---|---|---|---|")
    with threadpool_limits(1):
        for name, noise in noises.items():
            X, ours = means[regimes] + noise, NonparametricHMM(4)
            peer = GaussianHMM(4, "full", n_iter=100, random_state=0)
            fits = seconds(partial(ours.fit, X), 2), seconds(partial(peer.fit, X), 1)
            steps = {
                "Row by row": (ours.decode, peer.predict_proba),
                "Viterbi": (partial(ours.decode, algorithm="viterbi"), peer.predict),
            }
            print(f"| {name} | Fit | {fits[0]:.3f} | {fits[1]:.3f} |")
            for step, both in steps.items():
                one, other = (seconds(partial(call, X), 3) for call in both)
                print(f"| {name} | {step} | {one:.3f} | {other:.3f} |")
            auto = seconds(partial(NonparametricHMM().fit, X), 1)
            print(f"| {name} | Fit with `auto` | {auto:.3f} | |")


if __name__ == "__main__":
    main()
