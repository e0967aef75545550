"""False alarms and sensor faults on real subjects, beside Kolmogorov–Smirnov tests.

Three folds each learn from 20 subjects and check the other 10: as they are, then under each fault.
Every sensor axis has ten summary columns, and a fault changes those as it would change the signal.
The magnitude columns cannot be recomputed from summaries, so they stay as they are.
"""

from __future__ import annotations

import argparse
import warnings
from collections import defaultdict
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import ks_2samp
from threadpoolctl import threadpool_limits

from lifestream import LIFE, LifestreamWarning

AXES = ("ax", "ay", "az", "gx", "gy", "gz")
GAINS = (1.1, 1.25, 1.5, 2, 3, 5)
OFFSETS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
"""In the sensor's units: g, or radians a second."""
LEVELS = ("mean", "min", "max")
MODELS = {
    "LIFE, defaults": {},
    "LIFE, independent": {"n_components": "independent"},
    "LIFE, unconditional": {"conditional": False},
}


def of_axis(X, axis):
    return [column for column in X.columns if column.startswith(f"{axis}_")]


def faults(X):
    """Each fault's group, the axes that it touches, and the new values of their columns."""
    for axis in AXES:
        own = X[of_axis(X, axis)]
        # The mildest way to stick: at the subject's own medians, so that no value is out of range.
        yield "stuck", [axis], own * 0 + own.median()
        level = own.columns.str.endswith(LEVELS)
        power = np.where(own.columns.str.contains("logpow"), 2, 1)
        if axis in ("ax", "gx"):
            for gain in GAINS:
                scaled = own * np.where(level, gain, 1) + np.where(level, 0, power * np.log(gain))
                yield f"{axis} gain {gain}", [axis], scaled
            for offset in OFFSETS:
                yield f"{axis} offset {offset}", [axis], own + level * offset
    for a, b in combinations(AXES, 2):
        first, second = of_axis(X, a), of_axis(X, b)
        group = "swapped within a sensor" if a[0] == b[0] else "swapped across sensors"
        yield group, [a, b], X[second + first].set_axis(first + second, axis=1)


class Life:
    def __init__(self, learning, X, options):
        self.life = LIFE(**options).fit(X, learning.activity, states=learning.subject)
        self.blamed = []

    def subject(self, X, y):
        def flags(changed, axes):
            found = self.life.check(X.assign(**changed), y).states["new"]
            if axes and found.verdict == "drift":
                self.blamed.append(next(iter(found.columns), "").split("_")[0] in axes)
            return found.flagged

        return flags


class Kolmogorov:
    """Any column below 1% after Bonferroni; or, calibrated, farther than any learning state."""

    def __init__(self, X, states, calibrated):
        self.X, self.calibrated = X, calibrated
        if calibrated:
            own = [states == name for name in np.unique(states)]
            self.limit = max(ks_2samp(X[~o], X[o], method="asymp").statistic.max() for o in own)

    def flagged(self, X):
        test = ks_2samp(self.X[X.columns], X, method="asymp")
        level = 0.01 / self.X.shape[1]
        flagged = test.statistic > self.limit if self.calibrated else test.pvalue < level
        return pd.Series(flagged, X.columns)

    def subject(self, X, y):
        clean = self.flagged(X)
        return lambda changed, axes: bool(
            clean.drop(changed.columns).any() or (axes and self.flagged(changed).any())
        )


def measure(data, options):
    """By method and group, whether each case was flagged; and the fitted LIFE monitors."""
    features, subjects = data.drop(columns=["subject", "activity"]), np.unique(data.subject)
    flagged, fitted = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for fold in np.array_split(subjects, 3)[-1 if options.quick else 0 :]:
        learning = data[~data.subject.isin(fold)]
        X = features.loc[learning.index]
        models = list(MODELS.items())[: 1 if options.quick else None]
        monitors = {name: Life(learning, X, settings) for name, settings in models}
        for name, monitor in monitors.items():
            fitted[name].append(monitor)
        monitors["KS, Bonferroni"] = Kolmogorov(X, learning.subject, calibrated=False)
        if not options.quick:
            monitors["KS, calibrated"] = Kolmogorov(X, learning.subject, calibrated=True)
        for subject in fold[: 1 if options.quick else None]:
            own = features[data.subject == subject]
            cases = [("harmless", [], own[[]]), *faults(own)]
            for name, monitor in monitors.items():
                flags = monitor.subject(own, data.activity[own.index])
                for group, axes, changed in cases:
                    flagged[name][group].append(flags(changed, axes))
    return flagged, fitted


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print()


def report(flagged, fitted):
    def share(cases):
        return f"{sum(cases)}/{len(cases)} ({np.mean(cases):.0%})"

    groups = ["harmless", "stuck", "swapped within a sensor", "swapped across sensors"]
    rows = [
        [name, *(share(own[group]) for group in groups), share(own[groups[2]] + own[groups[3]])]
        for name, own in flagged.items()
    ]
    table(["Flagged", *groups, "all swaps"], rows)
    for kind, sizes in ("gain", GAINS), ("offset", OFFSETS):
        rows = [
            [axis, name, *(sum(own[f"{axis} {kind} {size}"]) for size in sizes)]
            for axis in ("ax", "gx")
            for name, own in flagged.items()
        ]
        table(["Axis", f"Subjects flagged at {kind}", *sizes], rows)
    rows = [
        [
            name,
            ", ".join(str(monitor.life.n_components_) for monitor in folds),
            ", ".join(f"{monitor.life.sensitivity().shift.max():.1f}σ" for monitor in folds),
            share([right for monitor in folds for right in monitor.blamed]),
        ]
        for name, folds in fitted.items()
    ]
    table(["Model", "k", "stated shift", "first column blamed is of a faulty axis"], rows)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds activity/")
    parser.add_argument("--quick", action="store_true", help="a small run, to see that it works")
    options = parser.parse_args(arguments)
    files = sorted((options.data / "activity").glob("*.parquet"))
    data = pd.concat(map(pd.read_parquet, files), ignore_index=True)
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", LifestreamWarning)
        report(*measure(data, options))


if __name__ == "__main__":
    main()
