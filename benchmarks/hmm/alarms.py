"""How often the anomaly score and the permutation test raise an alarm, rightly and wrongly."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.hmm.planted import Floats, Planted
from lifestream import NonparametricHMM
from lifestream.hmm.checks import LEVEL

ROWS = 10_000
FAULT = slice(5000, 5200)


def streams(planted: Planted, rng: np.random.Generator) -> Iterator[tuple[str, Floats]]:
    values, states = planted.sample(ROWS, rng)
    yield "no change", values
    yield "one emission moved by 0.03", values + 0.03 * (states == 0)
    mixed = 0.8 * planted.transition + 0.2 * planted.stationary
    yield "transitions 20% more random", replace(planted, transition=mixed).sample(ROWS, rng)[0]
    shuffled, stuck = values.copy(), values.copy()
    shuffled[FAULT] = rng.choice(values, FAULT.stop - FAULT.start)
    yield "200 rows drawn without order", shuffled
    stuck[FAULT] = values[FAULT.start]
    yield "sensor stuck for 200 rows", stuck


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=100)
    parser.add_argument("--stay", type=float, default=0, help="added chance of keeping the state")
    parser.add_argument("--quick", action="store_true", help="a small run, to see that it works")
    options = parser.parse_args(arguments)
    if options.quick:
        options.models = 1
    drift: Counter[str] = Counter()
    anomaly: Counter[str] = Counter()
    with threadpool_limits(1):
        for seed in range(options.models):
            rng = np.random.default_rng(seed)
            planted = Planted.draw(4, rng)
            sticky = options.stay * np.eye(4) + (1 - options.stay) * planted.transition
            planted = replace(planted, transition=sticky)
            hmm = NonparametricHMM(4).fit(planted.sample(ROWS, rng)[0])
            for name, values in streams(planted, rng):
                check = hmm.check(values)
                drift[name] += check.verdict == "drift"
                anomaly[name] += bool(check.too_predictable.any() or check.too_surprising.any())
    print(f"Alarms in {options.models} streams at level {LEVEL}\n")
    print("| new stream | permutation test | anomaly score |\n|---|---|---|")
    for name in drift:
        print(f"| {name} | {drift[name]} | {anomaly[name]} |")


if __name__ == "__main__":
    main()
