"""Planted states."""

import numpy as np


def classes(seed, states=6, rows=150, shift=2.0, k=3, width=5):
    """Classes 4 deviations apart, which each state moves by its own offset."""
    rng = np.random.default_rng(seed)
    site, y = np.repeat(np.arange(states), rows), rng.integers(0, k, states * rows)
    X = 2.8 * np.eye(k, width)[y] + shift * rng.normal(size=(states, width))[site]
    return X + rng.normal(size=X.shape), y, site


def types(seed, mixes, rows=300, shift=0.5, width=12):
    """Three types 10 deviations apart, in each state's own shares."""
    rng = np.random.default_rng(seed)
    centres = 7 * np.linalg.qr(rng.normal(size=(width, 3)))[0].T
    kind = np.concatenate([rng.choice(3, rows, p=np.divide(mix, sum(mix))) for mix in mixes])
    site = np.repeat(np.arange(len(mixes)), rows)
    clean = centres[kind] + rng.normal(size=(len(site), width))
    return clean + shift * rng.normal(size=(len(mixes), width))[site], clean, kind, site


def misfit(found, clean):
    """The root mean square difference, less any shift of all rows alike."""
    return np.sqrt(np.var(found - clean, axis=0).mean())
