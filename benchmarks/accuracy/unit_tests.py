"""Test error on the linear unit tests, with five features kept."""

from __future__ import annotations

import numpy as np

from benchmarks.accuracy.methods import fit_baselines, logistic
from benchmarks.accuracy.reporting import Table, parser_for, running, seeds_of
from lifestream import LIFE
from lifestream.datasets import make_unit_test

TESTS = (("2s", 3), ("3s", 6), ("3s'", 2), ("3s'", 3), ("3s", 3))
"""Each example and its number of states. The last has too few to be identified."""
K = 5


def main(arguments: list[str] | None = None) -> None:
    options = parser_for(__doc__).parse_args(arguments)
    table = Table("Test error", digits=3)
    with running("concept_erasure"):
        for example, n_states in TESTS[:1] if options.quick else TESTS:
            for seed in seeds_of(options):
                p = make_unit_test(example, n_states, 500 if options.quick else 10_000, seed=seed)
                classifiers = {"Oracle": logistic(p.X, p.y, p.oracle)}
                for name, life in {
                    "LIFE": LIFE(K),
                    "LIFE, automatic k": LIFE(),
                    "Literal algorithm": LIFE(K, method="paper"),
                }.items():
                    life.fit(p.X, p.y, states=p.states)
                    classifiers[name] = logistic(p.X, p.y, life.transform)
                for name, predict in (classifiers | fit_baselines(p.X, p.y, p.states, K)).items():
                    error = np.mean(predict(p.X_test) != p.y_test)
                    table.add(name, f"{example}, {n_states} states", error)
    print(table)


if __name__ == "__main__":
    main()
