"""Planted states: three stable latent features and three that move, behind a fixed mixing."""

import numpy as np

from lifestream import LIFE
from lifestream.core.states import StatesInMemory
from lifestream.core.summarising.kernel import Coded, summarise

KEPT, WIDTH = 3, 6
MIXING = np.random.default_rng(0).standard_normal((WIDTH, WIDTH)) + 2 * np.eye(WIDTH)


def draw(rng, rows=1000, shift=0.0, scale=1.0):
    """A new state. `shift` and `scale` act on the first stable feature."""
    z = rng.standard_normal((rows, WIDTH))
    z[:, KEPT:] = z[:, KEPT:] * np.exp(rng.normal(0, 0.4, KEPT)) + rng.normal(0, 1.5, KEPT)
    z[:, 0] = z[:, 0] * scale + shift
    return z @ MIXING


def learning(rng, states=8, rows=1000):
    return np.vstack([draw(rng, rows) for _ in range(states)]), np.repeat(np.arange(states), rows)


def fitted(seed=0, states=8, **settings):
    X, tags = learning(np.random.default_rng(seed), states)
    return LIFE(**{"n_components": KEPT} | settings).fit(X, states=tags)


def summaries(X, tags, target=None):
    names, codes = np.unique(np.asarray(tags).astype(str), return_inverse=True)
    return StatesInMemory(summarise(X, Coded(codes, tuple(names.tolist())), target))
