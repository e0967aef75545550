"""What the accuracy benchmarks share: their options, and tables of means with spreads."""

from __future__ import annotations

import argparse
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.accuracy.methods import installed
from lifestream import LifestreamWarning

FIRST_SEED = 100
"""The defaults were developed on seeds 0 to 9."""


class Table:
    """Figures by row and column. Several in one cell show as mean ± standard deviation."""

    def __init__(self, title: str, digits: int = 1) -> None:
        self.title, self.digits = title, digits
        self.rows: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def add(self, row: str, column: str, value: float) -> None:
        self.rows[row][column].append(float(value))

    def __str__(self) -> str:
        columns = list(dict.fromkeys(name for row in self.rows.values() for name in row))
        lines = [[self.title, *columns], ["---"] * (len(columns) + 1)]
        for name, row in self.rows.items():
            lines.append([name, *(self._cell(row.get(column, [])) for column in columns)])
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def _cell(self, values: list[float]) -> str:
        if not values:
            return ""
        mean = f"{np.mean(values):.{self.digits}f}"
        return f"{mean} ± {np.std(values, ddof=1):.{self.digits}f}" if len(values) > 1 else mean


def parser_for(description: str | None, seeds: int = 10) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, default=seeds, help="how many")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--quick", action="store_true", help="a small run, to see that it works")
    return parser


def seeds_of(options: argparse.Namespace) -> range:
    return range(options.first_seed, options.first_seed + (1 if options.quick else options.seeds))


def require_files(folder: Path, *patterns: str) -> None:
    if missing := [pattern for pattern in patterns if not any(folder.glob(pattern))]:
        raise SystemExit(f"{folder} lacks {', '.join(missing)}. See docs/results.md.")


@contextmanager
def running(*peers: str) -> Iterator[None]:
    """One thread, no remarks on the fits, and a word on each peer that will be left out."""
    for peer in peers:
        if not installed(peer):
            print(
                f"Without {peer}: install the `benchmarks` dependency group to compare with it.\n"
            )
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", LifestreamWarning)
        warnings.filterwarnings("ignore", module="torch")
        yield
