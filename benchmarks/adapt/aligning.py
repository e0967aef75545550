"""Removing batch effects from real tables, beside Harmony and ComBat.

python -m benchmarks.adapt.aligning --data DIR [--seeds N]
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier, kneighbors_graph

from benchmarks.accuracy import protocol
from benchmarks.accuracy.methods import installed
from benchmarks.accuracy.reporting import Table, parser_for, running, seeds_of
from benchmarks.adapt.peers import Mapped, combat_rows
from benchmarks.adapt.predicting import thirds
from lifestream import Align

NEIGHBOURS = 30
CLASS_TABLES = (
    "vowel",
    "emg_gestures",
    "activity",
    "gas",
    "crc_microbiome",
    "bbbc021_moa",
    "office_googlenet",
)


def _centred(X, states):
    return X - pd.DataFrame(X).groupby(states).transform("mean").to_numpy()


def corrections(X, states, seed, harmony=True):
    found = {
        "Raw": X,
        "Align": Align().fit_transform(X, states=states),
        "Centring": _centred(X, states),
    }
    if installed("neuroCombat"):
        found["ComBat"] = combat_rows(X, states)
    if harmony and installed("harmonypy"):
        from harmonypy import run_harmony

        tags = pd.DataFrame({"state": states})
        run = run_harmony(X, tags, "state", verbose=False, random_state=seed, ncores=1)
        found["Harmony"] = np.asarray(run.Z_corr)
    return found


def pbmc(folder, seeds):
    """The first seed takes all cells, and each other one four fifths."""
    frame, table = pd.read_parquet(folder / "pbmc.parquet"), Table("pbmc, %")
    donors, X = frame.pop("donor").to_numpy(), frame.to_numpy(float)
    for seed in seeds:
        whole = seed == seeds[0]
        cells = np.random.default_rng(seed).permutation(len(X))[
            : None if whole else len(X) * 4 // 5
        ]
        raw, donor, part = X[cells], donors[cells], "all cells" if whole else "four fifths"
        folds = StratifiedKFold(5, shuffle=True, random_state=seed)
        for name, Z in corrections(raw, donor, seed).items():
            guesser = KNeighborsClassifier(NEIGHBOURS)
            guessed = cross_val_score(guesser, Z, donor, cv=folds, scoring="balanced_accuracy")
            table.add(name, f"donor guessed, {part}", 100 * guessed.mean())
            kept = [_kept(raw[donor == d], Z[donor == d]) for d in np.unique(donor)]
            table.add(name, f"neighbours kept, {part}", 100 * np.mean(kept))
    return table


def _kept(before, after):
    shared = kneighbors_graph(before, NEIGHBOURS).multiply(kneighbors_graph(after, NEIGHBOURS))
    return shared.sum() / NEIGHBOURS / len(before)


def cell_lines(folder, seeds):
    """The adjusted Rand index of k-means on 20 axes, with all, two or one cell line a state."""
    data, table = protocol.load(folder, "sc_mixology"), Table("sc_mixology", 2)
    cases = [("all lines", data, 0)]
    for count, column in ((2, "two lines a state"), (1, "one line a state")):
        for seed in seeds:
            rng, keep = np.random.default_rng(seed), np.zeros(len(data.y), bool)
            for name in np.unique(data.states):
                own = data.states == name
                keep |= own & np.isin(data.y, rng.permutation(np.unique(data.y[own]))[:count])
            cases.append((column, data[keep], seed))
    losses = {}
    for column, part, seed in cases:
        scores = {}
        for name, Z in corrections(part.X, part.states, seed, harmony=False).items():
            axes = PCA(20, random_state=0).fit_transform(Z)
            found = KMeans(len(set(part.y)), n_init=10, random_state=0).fit_predict(axes)
            scores[name] = adjusted_rand_score(part.y, found)
            table.add(name, column, scores[name])
            losses.setdefault(name, []).append(scores["Raw"] - scores[name])
    for name, own in losses.items():
        table.add(name, "cases below raw", np.sum(np.array(own) > 0.005))
        table.add(name, "worst loss", max(own))
    return table


def sites(folder):
    """What site explains beyond age, and how age's slopes within sites are kept."""
    data, table = protocol.load(folder, "fcon1000_age"), Table("fcon1000", 2)
    age, site = data.y, pd.get_dummies(data.states).to_numpy(float)
    later = np.empty_like(data.X)
    for seen, _ in protocol.folds(data.states):
        old = np.isin(data.states, seen)
        align = Align().fit(data.X[old], states=data.states[old], covariates=age[old])
        later[~old] = align.transform(data.X[~old], data.states[~old], age[~old])
    found = {
        "Raw": data.X,
        "Align": Align().fit_transform(data.X, states=data.states, covariates=age),
        "Align, sites held out": later,
        "Centring": _centred(data.X, data.states),
    }
    if installed("neuroCombat"):
        found["ComBat"] = combat_rows(data.X, data.states, age=age)

    def fit(Z, *columns):
        return np.linalg.lstsq(np.column_stack(columns), Z)[:2]

    within = fit(data.X, age, site)[0][0]
    for name, Z in found.items():
        (slopes, _), residual = fit(Z, age, np.ones(len(age)))
        table.add(name, "site explains, %", 100 * np.mean(1 - fit(Z, age, site)[1] / residual))
        table.add(name, "age's slope, over that within sites", slopes @ within / (within @ within))
    return table


def before_a_classifier(folder, names):
    """`Align` with the target, and then the plain model."""
    table = Table("Accuracy")
    for name in names:
        data, found = protocol.load(folder, name), {}
        for learning, held in protocol.standardised(data, protocol.folds(data.states)):
            align = Align()
            aligned = align.fit_transform(learning.X, learning.y, learning.states)
            centred = _centred(learning.X, learning.states)
            models = {
                "raw": protocol.plain(learning),
                "centred": _after(learning, centred, lambda X: X - X.mean(axis=0)),
                "aligned": _after(
                    learning, aligned, lambda X, a=align: a.transform(X, ["new"] * len(X))
                ),
            }
            for i, state in enumerate(held):
                parts = {"": [state], "a third, ": thirds(state, np.random.default_rng(i))}
                for way, model in models.items():
                    for kind, own in parts.items():
                        scores = [protocol.score(model, part, learning) for part in own]
                        found.setdefault(kind + way, []).append(np.mean(scores))
        for column in sorted(found, key=lambda column: "third" in column):
            table.add(name, column, np.mean(found[column]))
    return table


def _after(learning, X, onto):
    return Mapped(protocol.plain(replace(learning, X=X)), onto)


def main(arguments=None):
    parser = parser_for(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see docs/results.md")
    parser.add_argument("--only", choices=["pbmc", "sc_mixology", "fcon1000", "classes"])
    options = parser.parse_args(arguments)
    data, seeds = options.data, seeds_of(options)
    parts = {
        "pbmc": lambda: pbmc(data, seeds),
        "sc_mixology": lambda: cell_lines(data, seeds),
        "fcon1000": lambda: sites(data),
        "classes": lambda: before_a_classifier(data, CLASS_TABLES[: 1 if options.quick else None]),
    }
    with running("harmonypy", "neuroCombat"):
        for name, part in parts.items():
            if options.only in (None, name):
                print(part(), flush=True)


if __name__ == "__main__":
    main()
