"""Labelled events that `check` catches in real streams, by the monitor's protocol."""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path

import pandas as pd

from benchmarks.scores.monitor import TRIALS
from lifestream import NonparametricHMM

SERIES = ("taxi", "machine_temperature", "skab", "batadal")


def counts(folder: Path, name: str) -> list[str]:
    """Check each later day, or each run of SKAB, on its own. An event may span several days."""
    ((learning, harmless, faulty),) = TRIALS[name](folder)
    lengths = [len(run) for run in learning] if name == "skab" else None
    hmm = NonparametricHMM().fit(pd.concat(learning), lengths)
    alarms, caught = (
        pd.Series([hmm.check(rows).verdict in ("drift", "anomaly") for rows in group])
        for group in (harmless, faulty)
    )
    events = caught
    if name != "skab":
        fault = pd.read_parquet(folder / f"series/{name}.parquet")["fault"]
        events = caught.groupby(pd.Series([fault[day.index].max() for day in faulty])).any()
    return [f"{flags.sum()} of {len(flags)}" for flags in (alarms, caught, events)]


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
