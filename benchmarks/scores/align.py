"""Removing batch effects from real tables without their targets, beside Harmony and ComBat.

- *mixing*: the mean inverse Simpson index of the states among a row's 30 neighbours.
- *kept*: the share of a row's 15 neighbours within its state that stay its neighbours.
- *transfer*: how often a row's 15 neighbours from other states vote for its own target.
- *left*: the mean share of a column's variance that the state explains.
- *clusters*: the adjusted Rand index of k-means on 20 principal axes, against the target.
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
CASES = list(FILES)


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


def figures(correct, folder, case):
    X, states, classes = load(folder, case)
    Z = correct(X, states)
    measured = {"mixing": mixing(Z, states), "kept": kept(X, Z, states), "left": left(Z, states)}
    if case in ("pancreas_cepo", "cytonorm", "digester", "sc_mixology"):
        measured["transfer"] = transfer(Z, states, classes)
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


def ours(X, states):
    return Align().fit_transform(X, states=states)


METHODS = {
    "raw": partial(figures, raw),
    "Harmony": partial(figures, harmony),
    "ComBat": partial(figures, combat),
    "lifestream": partial(figures, ours),
}
