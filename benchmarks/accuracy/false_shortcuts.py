"""How often a shortcut is found among a few states of a real table, which is taken to have none."""

import argparse
import warnings
from pathlib import Path

import numpy as np

from benchmarks.scores import predict
from benchmarks.scores.tables import load
from lifestream import LIFE

SIZES = [2] * 12 + [3] * 4 + [5, 9]
SIZES_IF_WIDE = [2, 2, 3]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=300)
    options = parser.parse_args(arguments)
    warnings.simplefilter("ignore")
    rng, tried, dropped = np.random.default_rng(options.seed), 0, 0
    for name in predict.CASES:
        data = load(options.data, name)
        names, sizes = np.unique(data.states), SIZES if data.X.shape[1] <= 128 else SIZES_IF_WIDE
        for subset in sorted({tuple(np.sort(rng.permutation(names)[:n]).tolist()) for n in sizes}):
            own = data[np.isin(data.states, subset)]
            if len(np.unique(own.y)) < 2:
                continue
            summary = LIFE().fit(own.X, own.y, states=own.states).summary_
            tried += 1
            if "as a shortcut" in summary:
                dropped += 1
                print(name, subset, summary, flush=True)
    print(f"A shortcut was dropped in {dropped} of {tried} subsets of {len(predict.CASES)} tables.")


if __name__ == "__main__":
    main()
