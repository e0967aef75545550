"""Small exact models, and slow ways to the same answers."""

from itertools import pairwise, product

import numpy as np

from lifestream.hmm.cells import N_CELLS, CellMap
from lifestream.hmm.model import StateModel
from lifestream.hmm.stream import Chunk

UNIT_CELLS = CellMap(np.arange(N_CELLS + 1.0))
"""The value `g` falls in cell `g`."""


def random_model(states, seed):
    rng = np.random.default_rng(seed)
    transition = 0.5 * np.eye(states) + 0.5 * rng.dirichlet(np.ones(states), states).T
    centres, widths = np.linspace(20, 108, states), rng.uniform(8, 14, states)
    bumps = np.exp(-(((np.arange(N_CELLS)[:, None] - centres) / widths) ** 2) / 2) + 0.01
    emission = bumps * rng.uniform(0.5, 1.5, bumps.shape)
    stationary = np.linalg.matrix_power(transition, 512)[:, 0].copy()
    return StateModel(UNIT_CELLS, stationary, transition, emission / emission.sum(axis=0))


def triple_probabilities(model):
    o, t = model.emission, model.transition
    return np.einsum("ai,ij,bj,jk,ck,k->abc", o, t, o, t, o, model.initial, optimize=True)


def paths(model, chunk):
    """Every path of hidden states, and its joint probability with the values."""
    every = np.array(list(product(range(model.n_states), repeat=len(chunk))))
    weights = np.ones(len(every))
    for row, value in enumerate(chunk.values[:, 0]):
        if row == 0 or chunk.starts[row]:
            weights *= model.initial[every[:, row]]
        else:
            weights *= model.transition[every[:, row], every[:, row - 1]]
        if not np.isnan(value):
            weights *= model.emission[int(value), every[:, row]]
    return every, weights


def broken_chunk(rows, seed, missing=0.1, starts=0.1):
    rng = np.random.default_rng(seed)
    values = rng.integers(0, N_CELLS, rows).astype(float)
    values[rng.random(rows) < missing] = np.nan
    return Chunk(values[:, None], rng.random(rows) < starts)


def cut(chunk, cuts):
    bounds = sorted({0, len(chunk), *(row for row in cuts if row < len(chunk))})
    return [chunk[begin:end] for begin, end in pairwise(bounds)]


def unbroken(values, sequence=""):
    return Chunk.unbroken(np.asarray(values, float)[:, None], sequence)


def triples(counts):
    return counts.folds.sum(axis=0)


def count_by_hand(cells, runs):
    """Count the triples within each unbroken run of values."""
    counts = np.zeros((N_CELLS,) * 3, dtype=np.int64)
    for run in runs:
        index = np.clip(np.digitize(run, cells.edges) - 1, 0, N_CELLS - 1)
        for row in range(2, len(run)):
            if not np.isnan(run[row - 2 : row + 1]).any():
                counts[index[row], index[row - 1], index[row - 2]] += 1
    return counts
