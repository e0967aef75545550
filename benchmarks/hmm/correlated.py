"""The check's alarms on rows that are correlated in time: planted ones, and SKAB's pump rig."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from threadpoolctl import threadpool_limits

from lifestream import NonparametricHMM

LEARNED, CHECKED = 6000, 1100


def alarms(hmm: NonparametricHMM, streams: Iterable[np.ndarray]) -> list[bool]:
    return [hmm.check(stream).verdict in ("drift", "anomaly") for stream in streams]


def row(name: str, *columns: list[bool]) -> None:
    cells = [f"{sum(found)} of {len(found)}" if found else "" for found in columns]
    print(f"| {name} |", " | ".join(cells), "|", flush=True)


def planted(memory: float, draws: int) -> None:
    """An autoregression of unit steps, seen through unit noise. With a memory of one, a walk."""
    found = []
    for seed in range(draws):
        steps, noise = np.random.default_rng(seed).standard_normal((2, 2000 + LEARNED + CHECKED))
        series = (lfilter([1], [1, -memory], steps) + noise)[2000:]
        learned, calm = series[:LEARNED], series[LEARNED:]
        late = np.arange(CHECKED) >= CHECKED // 2
        faults = [calm + 5 * learned.std() * late, calm + 2 * late * noise[:CHECKED]]
        found.append(alarms(NonparametricHMM().fit(learned), [calm, *faults]))
    row(f"Memory {memory}", *map(list, zip(*found, strict=True)))


def skab(path: Path, together: bool) -> None:
    table = pd.read_parquet(path).astype({"target": int})
    runs = dict(iter(table.groupby("state")))
    channels = [list(table.columns[3:])] if together else list(table.columns[3:])

    def calm(run: pd.DataFrame) -> pd.DataFrame:
        return run[run["target"].cumsum() == 0]

    def judged(learned: list[pd.DataFrame], *groups: list[pd.DataFrame]) -> list[list[bool]]:
        found: list[list[bool]] = [[] for _ in groups]
        for names in channels:
            rows, lengths = pd.concat(learned)[names], [len(run) for run in learned]
            hmm = NonparametricHMM().fit(rows, lengths)
            for own, streams in zip(found, groups, strict=True):
                own += alarms(hmm, (stream[names] for stream in streams))
        return found

    kind, free = "all channels" if together else "each channel", runs["anomaly-free"]
    for size in (3000, 4500, 6000):
        windows = [free[size + i * CHECKED :][:CHECKED] for i in range(3)]
        row(f"Fault-free run after {size:,} rows, {kind}", *judged([free[:size]], windows), [])
    learned = [calm(runs[f"valve1/{i}"]) for i in range(8)]
    later = [runs[f"valve1/{i}"] for i in range(8, 16)] + [runs[f"valve2/{i}"] for i in range(4)]
    faulty = [run[run["target"] == 1] for run in later]
    row(f"Valve runs, {kind}", *judged(learned, [calm(run) for run in later], faulty))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the real data; without it, planted series")
    parser.add_argument("--draws", type=int, default=50)
    options = parser.parse_args(arguments)
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        if options.data:
            print("| SKAB | False alarms | Faults caught |\n|---|---|---|")
            for together in (False, True):
                skab(options.data / "series/skab.parquet", together)
        else:
            print("| Series | No change | A step of 5σ | More noise |\n|---|---|---|---|")
            for memory in (0.9, 0.99, 0.999, 1):
                planted(memory, options.draws)


if __name__ == "__main__":
    main()
