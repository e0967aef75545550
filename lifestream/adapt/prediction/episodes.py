"""The batches on which a predictor is tried: each held-out state whole, and as users may send it.

No batch depends on the order of the rows. Consecutive rows are near copies, so a row's nearest
neighbours stand in for them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np

from lifestream.adapt.prediction.examples import Examples, Indices, Quota
from lifestream.adapt.prediction.learners import Layout
from lifestream.adapt.prediction.views import Context
from lifestream.core.arrays import Array

MOST_STATES = 256
_WHOLE_ROWS = 12_288
_PARTIAL_BATCHES, _PARTIAL_ROWS = 160, 128
_MOVED_STATES = 24
_KINDS = "random", "neighbours", "by column", "by target", "neighbours", "by column", "by target"


@dataclass(frozen=True, eq=False)
class Episode:
    """A batch of one held-out state."""

    state: int
    fold: int
    kind: str
    rows: Indices
    """The positions in the sample of the rows that are scored."""
    count: float
    context: Context
    shift: Array | None = None
    """What is added to each of the rows."""


def whole_states(layout: Layout, sample: Examples, order: Sequence[int]) -> list[Episode]:
    """The first states in this order, or else the folds of the one state."""
    if len(layout.folds) > 1:
        rows = dict(sample.by_state())
        groups = [
            (state, int(layout.folds[state]), rows[state]) for state in order if state in rows
        ]
    else:
        folds = layout.fold_of(sample)
        groups = [(0, int(fold), np.flatnonzero(folds == fold)) for fold in np.unique(folds)]
    groups, classes = groups[:MOST_STATES], len(layout.task.classes)
    most = min(_WHOLE_ROWS, 2**20 // max(classes, sample.y.shape[1]))
    each = min(Quota.of((len(at) for *_, at in groups), most).state, layout.views.sampled_rows)
    return [
        Episode(state, fold, "whole", at[:each], sample.weights[at].sum(), layout.contexts[state])
        for state, fold, at in groups
    ]


def partial_batches(
    layout: Layout, sample: Examples, whole: Sequence[Episode], relevance: Array
) -> Iterator[Episode]:
    """Parts of these states. A column selects rows as often as its `relevance` to the target."""
    rng, rows, all_weights = np.random.default_rng(0), dict(sample.by_state()), sample.weights
    usable = [episode for episode in whole if len(rows[episode.state]) > 3]
    count = min(_PARTIAL_BATCHES, sum(len(episode.rows) for episode in usable) // 8)
    classes = len(layout.task.classes)
    for i, episode in enumerate(islice(cycle(usable), count)):
        kind = _KINDS[(i % len(usable) + i // len(usable)) % len(_KINDS)]
        at = rows[episode.state][: layout.views.sampled_rows]
        if kind == "random":
            picked = rng.permutation(len(at))[: _log_uniform(rng, 2, len(at))]
        elif kind == "neighbours":
            X, anchor = layout.views.own(sample.X[at]), rng.integers(len(at))
            distances = np.sum((X - X[anchor]) ** 2, axis=1)
            if classes and rng.random() < 0.5:
                distances += distances.max() * (sample.y[at, 0] != sample.y[at[anchor], 0])
            size = _log_uniform(rng, 2, min(len(at) // 2, 64))
            picked = np.argsort(distances, stable=True)[:size]
        elif kind == "by target" and classes:
            labels = sample.labels[at]
            present = rng.permutation(np.unique(labels))
            common = present[: max(round(len(present) * rng.uniform(0.1, 0.6)), 1)]
            picked = np.flatnonzero(np.isin(labels, common) | (rng.random(len(at)) < i % 2 / 5))
        else:
            column = rng.choice(len(relevance), p=relevance / relevance.sum())
            values = sample.X[at, column] if kind == "by column" else sample.y[at, 0]
            size = max(round(len(at) * rng.uniform(0.15, 0.5)), 2)
            picked = np.argsort(values * rng.choice([-1, 1]), stable=True)[:size]
        if 1 < len(at := at[np.sort(picked)]) < len(rows[episode.state]):
            size = sample.copies[at].sum()
            context = layout.views.context(sample.X[at], all_weights[at], size)
            yield Episode(episode.state, episode.fold, kind, at[:_PARTIAL_ROWS], size, context)


def moved_states(layout: Layout, sample: Examples, whole: Sequence[Episode]) -> Iterator[Episode]:
    """States of classes with their offsets doubled or reversed, as a new state's may be.

    An offset is how far a state's rows lie from their classes' means. A few states seldom include
    one that lies far enough out to show what row-by-row prediction can lose.
    """
    at = np.concatenate([episode.rows for episode in whole])
    X, labels = sample.X[at].clip(layout.views.own.low, layout.views.own.high), sample.labels[at]
    means = np.zeros((len(layout.task.classes), X.shape[1]))
    np.add.at(means, labels, X / np.bincount(labels)[labels, None])
    parts = np.split(X - means[labels], np.cumsum([len(episode.rows) for episode in whole])[:-1])
    moves = [
        (e, k * part.mean(axis=0)) for e, part in zip(whole, parts, strict=True) for k in (1, -2)
    ]
    for episode, shift in moves[:_MOVED_STATES]:
        rows = episode.rows[: layout.views.sampled_rows]
        context = layout.views.context(sample.X[rows] + shift, sample.weights[rows], len(rows))
        yield replace(
            episode, kind="moved", rows=rows[:_PARTIAL_ROWS], context=context, shift=shift
        )


def _log_uniform(rng: np.random.Generator, low: int, high: int) -> int:
    return round(np.exp(rng.uniform(np.log(low), np.log(high))))
