"""Labelled events that `check` catches in real streams, by the monitor's protocol."""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path

import pandas as pd

from benchmarks.scores.windows import TRIALS
from lifestream import NonparametricHMM

SERIES = ("taxi", "machine_temperature", "skab", "batadal")


def counts(folder: Path, name: str) -> list[str]:
    """Check each later day, or each run of SKAB, on its own. An event may span several days."""
    ((learning, later),) = TRIALS[name](folder)
    lengths = [len(run.rows) for run in learning] if name == "skab" else None
    hmm = NonparametricHMM().fit(pd.concat([window.rows for window in learning]), lengths)
    flags = pd.Series([hmm.check(window.rows).verdict in ("drift", "anomaly") for window in later])
    faults = pd.Series([window.fault for window in later])
    caught = flags[faults > 0]
    groups = flags[faults == 0], caught, caught.groupby(faults).any()
    return [f"{group.sum()} of {len(group)}" for group in groups]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds series/")
    parser.add_argument("--series", nargs="+", choices=SERIES, default=SERIES)
    options = parser.parse_args(arguments)
    print(
        "| Series | False alarms | Faulty days or runs caught | Events caught |\n|---|---|---|---|"
    )
    with warnings.catch_warnings(action="ignore"):
        for name in options.series:
            print(f"| {name} |", " | ".join(counts(options.data, name)), "|", flush=True)


if __name__ == "__main__":
    main()
