"""The choices worth trying: for each alignment, a head tuned on held-out states."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from lifestream.adapt.predicting.predictor import Adjustment, Choice
from lifestream.adapt.predicting.scores import logit_factor, sure_gain
from lifestream.adapt.predicting.trials import Trials
from lifestream.core.arrays import Array

MOST_CLASSES = 64
"""With more classes there is only the discriminant, whose cost hardly grows with them."""
_MOST_FOR_COVARIANCE = 128
_STRENGTHS = (1e5, 1e4, 1e3, 100, 10, 1, 0.1, 0.01)
"""Logistic penalties, as multiples of the plain model's."""
_SHRINKAGES = tuple(10.0**power for power in range(1, -7, -1))
"""Ridges of the discriminant."""
_RIDGES = tuple(10.0 ** (power / 2) for power in (8, 4, 3, 2, 1, 0, -1, -2, -3, -4, -6, -8, -12))
"""Ridges of least squares."""
_LEVELS = tuple(product((0.0, 0.5, 1.0), (1e6, 1.0, 0.1, 0.01)))
"""Values of `Choice.level`."""
_SLIGHT = 0.002
"""A gain in the Brier score that is worth about a tenth of a point of accuracy."""
_GOOD_ENOUGH = 0.998
"""No adapting is tried where this accuracy is reached without it."""


def candidates(trials: Trials, adapt: bool) -> tuple[list[Choice], list[Choice]]:
    """The choices that need no adapting, and those that adapt."""
    alignments: list[Adjustment] = ["means", "scales"]
    rows = np.median([episode.state.shape.count for episode in trials.whole])
    if 1 < trials.width <= min(_MOST_FOR_COVARIANCE, rows / 2):
        alignments.append("covariance")
    search = _for_classes if trials.task.classes else _for_numbers
    return search(trials, alignments if adapt else [])


def _for_numbers(trials: Trials, aligned: list[Adjustment]) -> tuple[list[Choice], list[Choice]]:
    def within_states(choice: Choice) -> Array:
        pairs = zip(trials.try_once(choice), trials.whole, strict=True)
        return np.mean([np.var(f - e.truth, axis=0) / trials.task.variances for f, e in pairs], 1)

    unaligned: list[Adjustment] = ["none", "offsets"] if aligned else ["none"]
    if trials.problem.dropping:
        unaligned.append("dropped")
    fixed = [Choice(*pair) for pair in product(unaligned, _RIDGES)]
    if trials.own:
        levels = [level for level in _LEVELS if level[1] != 0.01]
        return [Choice()], [Choice(a, 0.1, level=level) for a in aligned for level in levels]
    tuned = [_descend([Choice(a, r) for r in _RIDGES], 7, within_states) for a in aligned]
    return fixed, [replace(choice, level=level) for choice in tuned for level in _LEVELS]


def _for_classes(trials: Trials, aligned: list[Adjustment]) -> tuple[list[Choice], list[Choice]]:
    few = len(trials.task.classes) <= MOST_CLASSES
    if trials.own:
        own = Choice(ridge=0.1)
        adapted = [replace(own, alignment=alignment) for alignment in aligned]
        return [own], [*adapted, replace(own, refinement="shares")] if aligned else []
    base = _tuned(trials, "none", None, few)
    right = [trials.task.score(trials.outputs(((base, 1),), e), e.truth) for e in trials.whole]
    if not aligned or np.mean(right) >= _GOOD_ENOUGH:
        return [base], []
    fixed = [base, _tuned(trials, "offsets", base, few)]
    if trials.problem.dropping:
        fixed.append(_tuned(trials, "dropped", base, few))
    adapted = [_tuned(trials, alignment, base, few) for alignment in aligned]
    if few:
        best = max(fixed, key=lambda choice: trials.utilities(((choice, 1),), trials.whole).mean())
        adapted += [replace(choice, refinement="classes") for choice in (best, *adapted)]
        adapted.append(replace(best, refinement="shares"))
        adapted.append(replace(best, refinement="classes and shares"))
    return fixed, adapted


def _tuned(trials: Trials, alignment: Adjustment, like: Choice | None, logistic: bool) -> Choice:
    """Logistic regression and a discriminant, blended, by the held-out Brier score.

    It starts from the plain model, and leaves it only for a gain beyond the states' noise. The
    logistic penalty, which is costly to try, is taken from `like` if there is one.
    """
    truths = [episode.truth for episode in trials.whole]
    tried: dict[Choice, tuple[float, Array]] = {}

    def brier(choice: Choice) -> Array:
        if choice not in tried:
            tried[choice] = logit_factor(trials.try_once(choice), truths)
        return tried[choice][1]

    start = _SHRINKAGES.index(like.ridge) if like else 2
    best = first = _descend([Choice(alignment, ridge) for ridge in _SHRINKAGES], start, brier)
    if logistic:
        penalties = [like.penalty] if like else [trials.plain_penalty * f for f in _STRENGTHS]
        path = [Choice(alignment, first.ridge, p, (0.0, 1.0)) for p in penalties]
        second = _descend(path, 0 if like else _STRENGTHS.index(1), brier, _SLIGHT)
        factors = tried[first][0], tried[second][0]
        path = [replace(second, blend=(factors[0] * w, factors[1] * (1 - w))) for w in (0.5, 1)]
        best = _descend([second, *path], 0, brier, _SLIGHT)
    return replace(best, blend=(best.blend[0] * tried[best][0], best.blend[1] * tried[best][0]))


def _descend(
    path: Sequence[Choice], start: int, losses: Callable[[Choice], Array], least: float = 0.0
) -> Choice:
    """Walk along the path from `start`, either way, while the states' losses fall.

    With `least`, the `sure_gain` of each step's gain must exceed it.
    """
    at, current = start, losses(path[start])
    for step in (-1, 1):
        while 0 <= at + step < len(path):
            gains = current - (found := losses(path[at + step]))
            if (sure_gain(gains) if least else gains.mean()) <= max(least, 1e-5):
                break
            at, current = at + step, found
        if at != start:
            break
    return path[at]
