"""The linear predictor on held-out states: its penalty, and its scores for each k."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.moments import Moments
from lifestream.core.settings import Settings, state_priors
from lifestream.core.states import States, Summary, add
from lifestream.core.subspace import deviations
from lifestream.heldout.folds import Split, out_of_fold, split_states
from lifestream.heldout.metrics import Task
from lifestream.heldout.ridge import Path, Ridge
from lifestream.life.suspect import Suspect

PENALTIES = (10, 1, 0.1, 1e-2, 1e-3, 1e-4, 1e-6)
"""As shares of a column's variance, from the strongest, which wins ties."""


def standardised_ridge(pooled: Moments, task: Task) -> Ridge | None:
    """The ridge on these rows' standardised columns. None if a numeric target does not vary."""
    m = pooled.n_features
    if np.any(pooled.scatter.diagonal()[m:] / pooled.count <= (1e-12 * pooled.mean[m:]) ** 2):
        return None
    return Ridge.of(pooled, task, deviations(pooled.marginal()))


class Validation:
    """A linear predictor's scores on states that it did not learn from. All must have a target.

    It holds one features² matrix for each fold.

    Attributes
    ----------
    raw, trivial : (states,) array
        The scores from all the columns, and from the target's distribution alone. NaN where a
        state cannot be scored.
    """

    def __init__(self, states: States, settings: Settings, metric: str | None = None) -> None:
        self.states, self.names = states, list(states.rows)
        self.task, self.splits = Task.of(states, metric), split_states(states)
        weigh = partial(_weighted, state_priors(settings, states.rows))
        self._held = {split: states.only(split.held).total(weigh) for split in self.splits}
        scores = self._scores(lambda _, ridge: ridge.by_penalty(PENALTIES), 1 + len(PENALTIES))
        self.trivial, self._by_penalty = scores[:, 0], scores[:, 1:]
        self.raw = np.empty(len(self.names))
        for split in self.splits:
            held = self._among(split.held)
            self.raw[held] = self._by_penalty[held, PENALTIES.index(self.penalty(split.learning))]

    def penalty(self, learning: Collection[str]) -> float:
        """The penalty under which these states scored best when each was held out."""
        return PENALTIES[int(np.argmax(np.nansum(self._by_penalty[self._among(learning)], axis=0)))]

    def by_k(
        self, directions: Callable[[Split], Array], ks: Sequence[int], turned: Suspect | None = None
    ) -> Array:
        """(states, ks): the scores from the first k of each fold's `directions`.

        With `turned`, they are those of states in which that suspect points the other way.
        """

        def fit(split: Split, ridge: Ridge) -> Path:
            path = ridge.by_k(directions(split), ks, self.penalty(split.learning))
            return replace(path, weights=turned.turned_weights(path.weights)) if turned else path

        return self._scores(fit, len(ks))

    def _scores(self, fit: Callable[[Split, Ridge], Path], count: int) -> Array:
        def learn(split: Split) -> Callable[[Summary], Array] | None:
            pooled = reduce(add, (part for other, part in self._held.items() if other != split))
            ridge = standardised_ridge(pooled, self.task)
            return fit(split, ridge).scores if ridge else None

        scores = out_of_fold(self.states, self.splits, learn, samples=bool(self.task.classes))
        return np.vstack([scores.get(name, np.full(count, np.nan)) for name in self.names])

    def _among(self, names: Collection[str]) -> np.ndarray:
        wanted = set(names)
        return np.array([name in wanted for name in self.names])


def _weighted(priors: Mapping[str, float], name: str, summary: Summary) -> Moments:
    return summary.moments.weighted(priors[name])
