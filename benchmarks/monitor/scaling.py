"""The time to check one new state, in a store of 10 states and in one of 1,000.

Each state is a file of 1,000 rows and 32 columns. Either the model learned from all the states, or
it learned from 8 and the rest were checked since. Each timing opens the store afresh, after the
new state has been ingested. The first check, which also calibrates the model, is timed apart.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from lifestream import Store

ROWS, WIDTH, KEPT, LEARNED = 1000, 32, 16, 8


class Site:
    def __init__(self, folder, states, learned, clock):
        self.folder, self.path = folder, folder / "store"
        self.rng, self.count = np.random.default_rng(0), 0
        folder.mkdir()
        self.add(learned)
        Store(self.path).fit(KEPT)
        self.add(states - learned)
        start = clock()
        Store(self.path).check()
        self.first = clock() - start

    def add(self, states):
        files = [self.folder / f"{self.count + i:05}.npy" for i in range(states)]
        for file in files:
            X = self.rng.standard_normal((ROWS, WIDTH))
            X[:, KEPT:] *= np.exp(self.rng.normal(0, 0.4, WIDTH - KEPT))
            np.save(file, X)
        if files:
            Store(self.path).ingest(*files, state_from="filename")
        self.count += states

    def in_process(self):
        assert len(Store(self.path).check().new) == 1

    def command(self):
        command = [sys.executable, "-m", "lifestream", "check", self.path]
        ran = subprocess.run(command, capture_output=True, text=True)
        assert ran.returncode in (0, 3), ran.stderr


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--cpu", action="store_true", help="CPU time, for a busy machine")
    parser.add_argument("--quick", action="store_true", help="a small run, to see that it works")
    options = parser.parse_args(arguments)
    sizes, repeats = ((10, 12), 1) if options.quick else ((10, options.states), options.repeats)
    ways = {"Store.check": Site.in_process, "lifestream check": Site.command}
    if options.quick:
        del ways["lifestream check"]

    def clock():
        if options.cpu:
            return time.process_time() + sum(os.times()[2:4])
        return time.perf_counter()

    print(
        f"| States | Call | {sizes[0]:,} states | {sizes[1]:,} states | Ratio |\n"
        + "|---" * 5
        + "|"
    )
    for kind in "learned", "checked":
        with tempfile.TemporaryDirectory() as folder:
            sites = [
                Site(Path(folder, str(n)), n, n if kind == "learned" else LEARNED, clock)
                for n in sizes
            ]
            seconds = defaultdict(list)
            for way, call in list(ways.items()) * repeats:
                for site in sites:
                    site.add(1)
                    start = clock()
                    call(site)
                    seconds[way, site].append(clock() - start)
        rows = {way: [np.median(seconds[way, site]) for site in sites] for way in ways}
        if kind == "learned":
            rows["calibration, once"] = [site.first for site in sites]
        for way, (few, many) in rows.items():
            print(f"| {kind} | {way} | {few:.3f} s | {many:.3f} s | {many / few:.2f} |", flush=True)


if __name__ == "__main__":
    main()
