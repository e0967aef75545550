"""Cross-validation over states: the folds, the predictor's penalty, and scores for each k."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import ceil

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.errors import DataError
from lifestream.core.moments import Moments
from lifestream.core.settings import Settings, state_priors
from lifestream.core.states import States, Summary, add
from lifestream.core.wording import METRICS, listed
from lifestream.evaluation.metrics import metrics_for
from lifestream.evaluation.predictors import Predictors, Regression
from lifestream.evaluation.rows import rows_of
from lifestream_storage.messages import Message, Option

FOLDS = 5
PENALTIES = (10, 1, 0.1, 1e-2, 1e-3, 1e-4, 1e-6)
"""From the strongest, which wins ties."""


@dataclass(frozen=True)
class Split:
    learning: tuple[str, ...]
    held: tuple[str, ...]


def split_states(
    names: Sequence[str], folds: int | None = None, forward: bool = False
) -> list[Split]:
    """Folds that leave two states to learn from, unless there are only two.

    With `forward`, `names` are in time order, and each fold learns only from those before it.
    """
    if folds is not None and not (isinstance(folds, int | np.integer) and folds >= 2):
        raise DataError(f"The number of folds must be a whole number from 2, not {folds!r}.")
    count = min(len(names), folds or FOLDS)
    if forward:
        if len(names) < 3:
            raise DataError("Folds that run forward need three states: two to learn, one to test.")
        first = max(len(names) // (count + 1), 2)
        blocks = [b for b in np.array_split(np.arange(first, len(names)), count) if len(b)]
        return [Split(tuple(names[: b[0]]), tuple(names[b[0] : b[-1] + 1])) for b in blocks]
    if len(names) - ceil(len(names) / count) < 2:
        count = len(names)
    # Dealt at random, as names in order often follow a cycle, such as the days of the week.
    dealt = np.random.default_rng(0).permutation(len(names)) % count
    every = np.array(sorted(names), object)
    return [Split(tuple(every[dealt != i]), tuple(every[dealt == i])) for i in range(count)]


class Validation:
    """A linear predictor's scores on states that it did not learn from. All must have a target.

    It holds one features² matrix for each fold. Making it takes two passes over the states.

    Attributes
    ----------
    metrics : tuple of str
        Those that suit the target. The first is the one that is scored here.
    raw, trivial : (states,) array
        The scores from all the columns, and from the target's distribution alone. NaN where a
        state cannot be scored.
    """

    def __init__(self, states: States, settings: Settings, metric: str | None = None) -> None:
        self.states, self.names = states, list(states.rows)
        self.splits = split_states(self.names)
        weigh = partial(_weighted, state_priors(settings, states.rows))
        parts = [states.only(split.held).total(weigh) for split in self.splits]
        self._parts = [moments for moments, _ in parts]
        self.metrics = metrics_for(reduce(add, self._parts))
        if metric is not None and metric not in self.metrics:
            raise DataError(
                Message(
                    Option("scoring"),
                    f" must be one of {listed(self.metrics)} for this target, not {metric!r}.",
                )
            )
        if metric is None and sum(mixed for _, mixed in parts) < 2:
            # The AUC and a balance need several classes within a state.
            metric = next(name for name in METRICS if name in self.metrics)
        self.metrics = tuple(sorted(self.metrics, key=lambda name: name != metric))

        scores = self._scores(lambda _, own: own.by_penalty(PENALTIES), len(PENALTIES) + 1)
        self._by_penalty, self.trivial = scores[:, :-1], scores[:, -1]
        self.raw = np.empty(len(self.names))
        for split in self.splits:
            held = self._among(split.held)
            self.raw[held] = scores[held, PENALTIES.index(self.penalty(split.learning))]

    def penalty(self, learning: Collection[str]) -> float:
        """The penalty under which these states scored best when each was held out."""
        return PENALTIES[int(np.argmax(np.nansum(self._by_penalty[self._among(learning)], axis=0)))]

    def by_k(self, directions: Callable[[Split], Array], ks: Sequence[int]) -> Array:
        """(states, ks): the scores from the first k of each fold's `directions`."""
        return self._scores(
            lambda split, own: own.by_k(directions(split), ks, self.penalty(split.learning)),
            len(ks),
        )

    def _scores(self, fit: Callable[[Split, Regression], Predictors], count: int) -> Array:
        found: dict[str, Array] = {}
        for i, split in enumerate(self.splits):
            if regression := Regression.of(reduce(add, self._parts[:i] + self._parts[i + 1 :])):
                term = partial(_score, fit(split, regression), self.metrics[0])
                found |= self.states.only(split.held).total(term, samples=self.metrics[0] != "r2")
        return np.array([found.get(name, np.full(count, np.nan)) for name in self.names])

    def _among(self, names: Collection[str]) -> np.ndarray:
        wanted = set(names)
        return np.array([name in wanted for name in self.names])


def _weighted(priors: Mapping[str, float], name: str, summary: Summary) -> tuple[Moments, int]:
    return summary.moments.weighted(priors[name]), int(len(summary.moments.classes) > 1)


def _score(predictors: Predictors, metric: str, name: str, summary: Summary) -> dict[str, Array]:
    rows = rows_of(name, summary) if predictors.classes else None
    return {name: predictors.score(summary.moments, rows, [metric])[0]}
