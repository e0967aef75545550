"""The work that users really have: many small states, and years of small files.

Each entry of `ROWS` takes the shared `Workloads`, and yields lines of the table: the work, what was
measured, and the target.
"""

import argparse
import io
import itertools
import os
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import mean
from unittest import mock

import numpy as np
import pandas as pd

from lifestream import LIFE, LIFEClassifier, Store
from lifestream.cli.app import app
from lifestream_storage.batch import Batch, Labels
from lifestream_storage.format.catalogue import COUNTERS, Counter
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import DELIVERIES, SHARDS, write_shard

YEAR = 365 * 24
COLUMNS = list("abcdef")


class Workloads:
    """The inputs and stores that several rows share. Each is made when first needed."""

    def __init__(self, scratch, options):
        self.scratch, self.quick = scratch, options.quick
        self.clock = cpu_seconds if options.cpu else time.perf_counter
        self.many = 10 if self.quick else 1000
        self.settings = {"heads": "linear"} if self.quick else {}
        self.hours = options.hours or (3 if self.quick else 30 * 24)
        self.fitted, self._names = cache(self._fitted), itertools.count()

    def path(self, suffix=""):
        return self.scratch / f"{next(self._names)}{suffix}"

    def seconds(self, call, *args, **kwargs):
        start = self.clock()
        call(*args, **kwargs)
        return self.clock() - start

    def command(self, *words):
        """Its seconds, in a process of its own. A quick run spares the imports."""
        if self.quick:
            with redirect_stdout(io.StringIO()):
                return self.seconds(app, list(map(str, words)), standalone_mode=False)
        line = [sys.executable, "-m", "lifestream", *words]
        return self.seconds(subprocess.run, line, check=True, capture_output=True)

    def _fitted(self, states, labelled):
        """A store of so many small states, its input, and the seconds that its first fit took."""
        small_states(states, labelled).to_parquet(path := self.path(".parquet"))
        store = Store(self.path())
        store.ingest(path, state_column="site", target="y" if labelled else None)
        return store, path, self.seconds(store.fit, **self.settings)

    def hour(self, number):
        """A CSV file of 3 KB that is a state of its own."""
        frame = pd.DataFrame(hour_rows(number), columns=COLUMNS).assign(hour=f"h{number:05}")
        frame.to_csv(path := self.path(".csv"), index=False)
        return path

    def first_day(self):
        store = Store(self.path())
        store.ingest([self.hour(number) for number in range(24)], state_column="hour")
        return store


def small_states(states, labelled, seed=0):
    """States of 100 rows and 20 columns, which differ in the last four."""
    rng, site = np.random.default_rng(seed), np.repeat(np.arange(states), 100)
    X = rng.normal(size=(len(site), 20))
    X[:, -4:] += rng.normal(size=(states, 4))[site]
    frame = pd.DataFrame(X.astype(np.float32)).add_prefix("x")
    frame["site"] = [f"s{seed}-{number}" for number in site]
    return frame.assign(y=X[:, 0] + rng.normal(size=len(X)) > 0) if labelled else frame


def cpu_seconds():
    return time.process_time() + os.times().children_user + os.times().children_system


def hour_rows(number):
    return np.random.default_rng(number).normal(size=(58, 6)).round(4)


def age(store, hours):
    """Add the shards and records that ingesting these hours' files would have added."""
    repository, shards, deliveries = Repository(store.location), {}, {}
    first = repository.read()[SHARDS][1]
    delivery = repository.read()[DELIVERIES][first.source]
    for hour in hours:
        rows = hour_rows(hour)
        batch = Batch(rows, Labels(np.zeros(len(rows), np.int32), (f"h{hour:05}",)))
        shard, source = write_shard(repository, COLUMNS, [batch])[0], f"{first.source}-{hour}"
        shards[hour + 1] = replace(shard, source=source, ingested=first.ingested, arrival=2)
        deliveries[source] = replace(delivery, contents=shard.contents, shards=[hour + 1])
    counter = COUNTERS.put(SHARDS.name, Counter(max(shards)))
    repository.commit(SHARDS.put_all(shards) | DELIVERIES.put_all(deliveries) | counter)


def on_disk(store):
    """Its bytes, and how many files they are in."""
    sizes = [path.stat().st_size for path in Path(store.location).rglob("*") if path.is_file()]
    return np.array([sum(sizes), len(sizes)])


def ratio(slow, fast):
    return f"{slow / fast:.2f}× ({slow:.3g} s against {fast:.3g} s)"


def fit(work):
    for labelled, estimator in (True, LIFEClassifier(**work.settings)), (False, LIFE()):
        work.fitted(10, labelled)  # which loads the libraries
        _, path, stored = work.fitted(work.many, labelled)
        frame = pd.read_parquet(path)
        X, y = frame.filter(like="x"), frame.get("y")
        name = type(estimator).__name__
        yield (
            f"`fit` of a store with {work.many:,} small states, against `{name}`",
            ratio(stored, work.seconds(estimator.fit, X, y, states=frame["site"])),
            "1.5",
        )


def disk(work):
    store, path, _ = work.fitted(work.many, True)
    size, files = on_disk(store)
    measured = f"{size / path.stat().st_size:.2f}× its input, in {files:,} files"
    yield "That store, on disk", measured, "2.5, in under 300"


def few_and_many(work, name, target, words):
    """A first command learns and stores the alignment or the evaluation, which later ones reuse."""
    first, later = [], []
    for states in (work.many, 10):
        location = work.fitted(states, True)[0].location
        times = [work.command(name, location, *words()) for _ in range(1 if work.quick else 3)]
        first, later = [*first, times[0]], [*later, min(times)]
    yield f"`lifestream {name}` with {work.many:,} states, against 10", ratio(*later), target
    yield "The same, the first time after a fit", ratio(*first), target


def align(work):
    small_states(1, True, seed=1).to_parquet(new := work.path(".parquet"))
    yield from few_and_many(work, "align", "1.2", lambda: (new, "-o", work.path(".parquet")))


def report(work):
    yield from few_and_many(work, "report", "2", lambda: ("-o", work.path(".html")))


def hourly(work):
    """Every hour a file is ingested and checked, and every day the store is cleaned."""
    store = work.first_day()
    store.fit()
    store.check()  # which calibrates the model
    store.clean()
    before, times = on_disk(store), []
    for number in range(24, 24 + work.hours):
        times.append(work.seconds(store.ingest, work.hour(number)))
        store.check()
        if number % 24 == 23:
            store.clean()
    size, files = (on_disk(store) - before) / work.hours
    slowing = ratio(mean(times[-72:]), mean(times[:72]))
    yield (
        f"Hourly ingest and check of 3 KB, for {work.hours // 24:,} days",
        f"{size / 1000:.1f} KB and {files:.2f} files each; the last days' ingests {slowing}",
        "20 KB and one file",
    )


def year(work):
    """A year of hours would take too long, so its shards are stored in one commit, unchecked."""
    young, old, last = work.first_day(), work.first_day(), 48 if work.quick else YEAR
    later = itertools.count(last + 1)
    with mock.patch.object(os, "fsync"):
        age(old, range(24, last))
        old.ingest(work.hour(last))  # which hashes and indexes their rows
        old.clean()
    files = [work.hour(next(later)) for _ in range(3 if work.quick else 72)]
    times = [[work.seconds(store.ingest, path) for store in (old, young)] for path in files]
    name = f"An ingest of 3 KB after {last:,} such files, against one after 24"
    yield name, ratio(*np.mean(times, axis=0)), "1.5"
    times = [
        min(work.command("ingest", store.location, work.hour(next(later))) for _ in files[:3])
        for store in (old, young)
    ]
    yield "The same, as a command", ratio(*times), "1.5"


ROWS = {row.__name__: row for row in (fit, disk, align, report, hourly, year)}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--hours", type=int, help=f"of ingests and checks; a year has {YEAR}")
    parser.add_argument("--cpu", action="store_true", help="count CPU time, on a busy machine")
    parser.add_argument("--quick", action="store_true", help="tiny inputs, to test this command")
    options = parser.parse_args(arguments)
    print("| Work | Measured | Target |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        work = Workloads(Path(scratch), options)
        for name in options.only:
            for line in ROWS[name](work):
                print(f"| {' | '.join(line)} |", flush=True)


if __name__ == "__main__":
    main()
