"""How often is an overlap of 5% missed, or a fresh table refused?"""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from lifestream import Store

Draw = Callable[[np.random.Generator, int], Any]
SIZES = 30, 100, 1000, 10_000
_PROTOTYPES = np.random.default_rng(0).normal(size=(5000, 8))
FINE: dict[str, Draw] = {
    "normal": lambda rng, n: rng.normal(size=(n, 8)),
    "two decimals": lambda rng, n: rng.normal(size=(n, 8)).round(2),
}
COARSE: dict[str, Draw] = {
    "8 binary columns": lambda rng, n: rng.integers(2, size=(n, 8)),
    "14 binary columns": lambda rng, n: rng.integers(2, size=(n, 14)),
    "5-point answers": lambda rng, n: rng.binomial(4, rng.random((n, 1)), (n, 8)),
    "one rounded column": lambda rng, n: rng.normal(size=(n, 1)).round(3),
    "5,000 prototypes": lambda rng, n: _PROTOTYPES[rng.integers(5000, size=n)],
}


def refusals(tables: list[Any]) -> list[bool]:
    with tempfile.TemporaryDirectory() as folder:
        arrays = [table.astype(float) for table in tables]
        found = Store(folder, workers=1).ingest(arrays, state="a", errors="report")
    return [file.outcome != "added" for file in found.files[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, rng = range(parser.parse_args().repeats), np.random.default_rng(1)
    caught, mistaken = [], []
    for draw, stored, new, _ in product(FINE.values(), SIZES[1:], SIZES[1:], repeats):
        old, shared = draw(rng, stored), min(new // 20, stored)
        caught += refusals([old, rng.permutation(np.r_[old[:shared], draw(rng, new - shared)])])
    for draw, _ in product(COARSE.values(), repeats):
        mistaken += refusals([draw(rng, rows) for rows in rng.choice(SIZES, 21)])
    result = {
        "overlaps refused": [sum(caught), len(caught)],
        "fresh tables refused": [sum(mistaken), len(mistaken)],
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
