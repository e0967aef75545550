"""Removing batch effects from real tables without their targets, beside Harmony and ComBat.

- *mixing*: the mean inverse Simpson index of the states among a row's 30 neighbours.
- *kept*: the share of a row's 15 neighbours within its state that stay its neighbours.
- *transfer*: how often a row's 15 neighbours from other states vote for its own target.
- *left*: the mean share of a column's variance that the state explains.
- *clusters*: the adjusted Rand index of k-means on 20 principal axes, against the target.
- *later*: the worst state's loss of transfer when it is mapped onto the pool of the others.
- *replicates*: the squared difference between samples of one genotype, over that between any two.

The cases of sc_mixology with fewer lines are means over ten draws of so many lines for each state.
"""

from __future__ import annotations

import contextlib
import io
from functools import partial

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors, kneighbors_graph

from lifestream import Align

FILES = {
    "pbmc": "pbmc",
    "pancreas_cepo": "batches/pancreas_cepo",
    "cytonorm": "batches/cytonorm",
    "lcms": "batches/lcms",
    "digester": "batches/digester",
    "fcon1000": "tables/fcon1000_age",
    "sc_mixology": "tables/sc_mixology",
}
LINES = {"sc_mixology, two lines": 2, "sc_mixology, one line": 1}
CASES = [*FILES, *LINES, "lcms, run order"]


def load(folder, case):
    """The columns, the numbered states, and the classes if there are any."""
    frame = pd.read_parquet(folder / f"{FILES[case]}.parquet").rename(columns={"donor": "state"})
    classes = frame.get("target")
    classes = None if classes is None or classes.dtype.kind == "f" else classes.to_numpy(str)
    X = frame.drop(columns=["state", "target", "order", "time"], errors="ignore").to_numpy(float)
    return X, np.unique(frame["state"], return_inverse=True)[1], classes


def mixing(Z, states):
    neighbours = states[NearestNeighbors(n_neighbors=30).fit(Z).kneighbors()[1]]
    shares = np.stack([np.mean(neighbours == state, axis=1) for state in np.unique(states)])
    return np.mean(1 / np.sum(shares**2, axis=0))


def kept(X, Z, states):
    shares = []
    for rows in (states == state for state in np.unique(states)):
        if (count := min(15, rows.sum() // 2)) > 0:
            both = kneighbors_graph(X[rows], count).multiply(kneighbors_graph(Z[rows], count))
            shares.append(both.sum() / count / rows.sum())
    return np.mean(shares)


def transfer(Z, states, classes):
    voted = np.empty_like(classes)
    for rows in (states == state for state in np.unique(states)):
        voted[rows] = KNeighborsClassifier(15).fit(Z[~rows], classes[~rows]).predict(Z[rows])
    return np.mean(voted == classes)


def left(Z, states):
    means = pd.DataFrame(Z).groupby(states).transform("mean").to_numpy()
    varies = Z.var(axis=0) > 0
    return np.mean(means.var(axis=0)[varies] / Z.var(axis=0)[varies])


def clusters(Z, classes):
    axes = PCA(20, random_state=0).fit_transform(Z)
    means = KMeans(len(set(classes)), n_init=10, random_state=0)
    return adjusted_rand_score(classes, means.fit_predict(axes))


def fewer_lines(correct, folder, count):
    X, states, classes = load(folder, "sc_mixology")
    scores = []
    for rng in map(np.random.default_rng, range(10)):
        keep = np.zeros(len(X), bool)
        for rows in (states == state for state in np.unique(states)):
            keep |= rows & np.isin(classes, rng.permutation(np.unique(classes[rows]))[:count])
        scores.append(clusters(correct(X[keep], states[keep]), classes[keep]))
    return np.mean(scores)


def replicates(correct, folder):
    """Only `Align` can take the run order. The controls are not scored."""
    X, states, genotypes = load(folder, "lcms")
    order = pd.read_parquet(folder / f"{FILES['lcms']}.parquet")["order"]
    Z = correct(X, states, **({"order": order} if correct is ours else {}))
    samples = pd.DataFrame(Z[genotypes != "ref"])
    return np.mean(samples.groupby(genotypes[genotypes != "ref"]).var().mean() / samples.var())


def later(X, Z, states, classes):
    losses = []
    for rows in (states == state for state in np.unique(states)):
        mapped = Align().fit(X[~rows], states=states[~rows]).transform(X, states)
        jointly, afterwards = (
            KNeighborsClassifier(15).fit(A[~rows], classes[~rows]).score(A[rows], classes[rows])
            for A in (Z, mapped)
        )
        losses.append(jointly - afterwards)
    return max(losses)


def figures(correct, folder, case):
    if case in LINES:
        return {"clusters": fewer_lines(correct, folder, LINES[case])}
    if case not in FILES:
        return {"replicates": replicates(correct, folder)}
    X, states, classes = load(folder, case)
    Z = correct(X, states)
    measured = {"mixing": mixing(Z, states), "kept": kept(X, Z, states), "left": left(Z, states)}
    if case in ("pancreas_cepo", "cytonorm", "digester", "sc_mixology"):
        measured["transfer"] = transfer(Z, states, classes)
    if case in ("pancreas_cepo", "cytonorm", "sc_mixology") and correct is ours:
        measured["later"] = later(X, Z, states, classes)
    if case == "sc_mixology":
        measured["clusters"] = clusters(Z, classes)
    return measured


def raw(X, states):
    return X


def harmony(X, states):
    from harmonypy import run_harmony

    tags = pd.DataFrame({"state": states.astype(str)})
    return np.asarray(run_harmony(X, tags, "state", verbose=False, random_state=0, ncores=1).Z_corr)


def combat(X, states):
    """neuroCombat's output. Columns that are constant in a state are left as they are."""
    from neuroCombat import neuroCombat

    varies = (pd.DataFrame(X).groupby(states).std() > 1e-9).all().to_numpy()
    Z = X.copy()
    with contextlib.redirect_stdout(io.StringIO()):
        Z[:, varies] = neuroCombat(X[:, varies].T, pd.DataFrame({"b": states}), "b")["data"].T
    return Z


def ours(X, states, **more):
    return Align().fit_transform(X, states=states, **more)


METHODS = {
    "raw": partial(figures, raw),
    "Harmony": partial(figures, harmony),
    "ComBat": partial(figures, combat),
    "lifestream": partial(figures, ours),
}
