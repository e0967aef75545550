"""How often `evaluate` recommends a k, where it should and where it should not.

python -m benchmarks.accuracy.advice
"""

import argparse
import warnings
from collections import Counter
from functools import partial

import numpy as np

from lifestream import LIFE, LifestreamWarning, evaluate
from lifestream.datasets import make_unit_test

STABLE = 5


def alike(n_states, rows, seed):
    """States that differ only by chance, and a target that is hard to predict."""
    rng, states = np.random.default_rng(seed), np.repeat(range(n_states), rows)
    y = rng.integers(0, 2, len(states))
    return rng.normal(size=(len(y), 10)) + 0.05 * y[:, None], y, states


def shortcut(example, n_states, rows, seed):
    problem = make_unit_test(example, n_states, rows, seed=seed)
    return problem.X, problem.y, problem.states


PROBLEMS = {
    "Alike, 3 states of 100 rows": partial(alike, 3, 100),
    "Alike, 8 states of 500 rows": partial(alike, 8, 500),
    "Alike, 40 states of 30 rows": partial(alike, 40, 30),
    "3s, 8 states of 1,000 rows": partial(shortcut, "3s", 8, 1000),
    "3s, 16 states of 1,000 rows": partial(shortcut, "3s", 16, 1000),
    "3s′, 4 states of 2,000 rows": partial(shortcut, "3s'", 4, 2000),
    "3s′, 8 states of 2,000 rows": partial(shortcut, "3s'", 8, 2000),
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--first-seed", type=int, default=1000)
    options = parser.parse_args(arguments)
    seeds = range(options.first_seed, options.first_seed + (1 if options.quick else 40))
    warnings.simplefilter("ignore", LifestreamWarning)
    print(f"| Of {len(seeds)} seeds | Some k beats raw | Keep everything | k = 5 | Another k |")
    print("|---|---|---|---|---|")
    for name, make in PROBLEMS.items():
        counts = Counter()
        for seed in seeds:
            X, y, states = make(seed)
            found = evaluate(LIFE(), X, y, states=states)
            counts["beats"] += int(found.life.mean.max() > found.raw.mean[0] + 0.005)
            counts[found.recommended_k if found.recommended_k in (None, STABLE) else "other"] += 1
        print(f"| {name} |", *(f"{counts[key]} |" for key in ("beats", None, STABLE, "other")))


if __name__ == "__main__":
    main()
