"""Trying choices on held-out states, whole and with some of their classes thinned out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np

from lifestream.adapt.linear import Linear
from lifestream.adapt.matching import Shape
from lifestream.adapt.predicting.learner import Learner, Pooled, PredictionProblem, sample_of
from lifestream.adapt.predicting.predictor import FEWEST_ROWS, Choice, Recipe, Unlabelled
from lifestream.adapt.predicting.scores import logit_factor, utility
from lifestream.core.arrays import Array, Rows
from lifestream.core.states import StatesInMemory, Summary
from lifestream.heldout.folds import deal, ranked, splits_of

_LEAST_REBALANCED = 20
"""If states are few, each is rebalanced in several ways, to give about this many."""
Kind = Literal["whole", "few classes", "thinned"]
Blend = tuple[tuple[Choice, float], ...]
"""Choices, each with the weight of its outputs in a sum."""


@dataclass(frozen=True, eq=False)
class Episode:
    """Rows of one held-out state."""

    name: str
    fold: int
    kind: Kind
    state: Unlabelled
    truth: Rows


class Trials:
    """Each choice's outputs on each episode, from the other folds, worked out when first needed.

    The summaries hold standardised features, and no more rows than are to be used.
    """

    def __init__(self, summaries: Mapping[str, Summary], problem: PredictionProblem) -> None:
        task, self.problem = problem.task, problem
        self.task, self.own = task, problem.own
        self.plain_penalty = 1 / problem.count
        """scikit-learn's default."""
        states = StatesInMemory(summaries)
        folds = deal(names := ranked(states))
        self.width = summaries[names[0]].moments.n_features
        same = Linear.shift(np.zeros(self.width))
        self.learners, self.whole = [], []
        for split in splits_of(folds):
            rest = states.only(split.learning)
            rows = sum(rest.rows.values())
            self.learners.append(Learner(rest, same, Pooled.of(rest), problem, rows))
        for name in names:
            sample = sample_of(summaries[name])
            state = Unlabelled(Shape.of(summaries[name].moments), sample.features)
            self.whole.append(Episode(name, folds[name], "whole", state, task.truth(sample)))
        self._recipes: dict[tuple[int, Choice], Recipe] = {}
        self._outputs: dict[tuple[Choice, Episode], Array] = {}
        self._utilities: dict[tuple[Blend, Episode], float] = {}
        self._signs: dict[Episode, Array] = {}
        self._factors: dict[Choice, float] = {}

    def rebalanced(self) -> list[Episode]:
        """Each state cut to a third of its classes, and with half of them thinned to a fifth."""
        found = []
        draws = min(-(-_LEAST_REBALANCED // len(self.whole)), 3, len(self.task.classes))
        for (i, whole), draw in product(enumerate(self.whole), range(draws)):
            rng = np.random.default_rng(i)
            present = rng.permutation(np.unique(whole.truth))
            present = np.roll(present, draw * max(len(present) // 3, 1))
            few = np.isin(whole.truth, present[: max(round(len(present) / 3), 1)])
            thinned = np.isin(whole.truth, present[len(present) // 2 :])
            thinned |= rng.random(len(few)) < 0.2
            kinds: dict[Kind, Rows] = {"few classes": few, "thinned": thinned}
            for kind, kept in kinds.items():
                rows = whole.state.rows[kept]
                if FEWEST_ROWS <= len(rows) < len(kept):
                    centred = rows - rows.mean(axis=0)
                    shape = Shape(len(rows), rows.mean(axis=0), centred.T @ centred / len(rows))
                    state = Unlabelled(shape, rows)
                    found.append(Episode(whole.name, whole.fold, kind, state, whole.truth[kept]))
        return found

    def try_once(self, choice: Choice) -> list[Array]:
        """The outputs on the whole states, for a choice that is not worth remembering."""
        recipes = [learner.recipe(choice) for learner in self.learners]
        return [self._apply(recipes[episode.fold], episode) for episode in self.whole]

    def outputs(self, blend: Blend, episode: Episode) -> Array:
        for choice, _ in blend:
            if (choice, episode) not in self._outputs:
                recipe = self._recipe(choice, episode.fold)
                self._outputs[choice, episode] = self._apply(recipe, episode)
        return np.sum([self._outputs[choice, episode] * w for choice, w in blend], axis=0)

    def utilities(self, blend: Blend, episodes: Sequence[Episode]) -> Array:
        for episode in episodes:
            if (blend, episode) not in self._utilities:
                found = utility(self.task, self.outputs(blend, episode), episode.truth)
                self._utilities[blend, episode] = found
        return np.array([self._utilities[blend, episode] for episode in episodes])

    def averaged(self, choices: Sequence[Choice]) -> Blend:
        """The mean of these choices, after the logits of each have been calibrated."""
        for choice in choices:
            if choice not in self._factors:
                self._factors[choice] = self.factor(((choice, 1.0),), self.whole)
        return tuple((choice, self._factors[choice] / len(choices)) for choice in choices)

    def factor(self, blend: Blend, episodes: Sequence[Episode]) -> float:
        """The factor that calibrates a blend's logits on these episodes."""
        if not self.task.classes or self.own or not episodes:
            return 1.0
        logits = [self.outputs(blend, episode) for episode in episodes]
        return logit_factor(logits, [episode.truth for episode in episodes])[0]

    def signs(self, base: Choice, episode: Episode) -> Array:
        if episode not in self._signs:
            recipe, rows = self._recipe(base, episode.fold), episode.state.rows
            assert recipe.classes is not None
            self._signs[episode] = recipe.classes.signs(rows, recipe.head(rows))
        return self._signs[episode]

    def _recipe(self, choice: Choice, fold: int) -> Recipe:
        if (fold, choice) not in self._recipes:
            wanted = bool(self.task.classes) and not choice.aligns
            self._recipes[fold, choice] = self.learners[fold].recipe(choice, with_classes=wanted)
        return self._recipes[fold, choice]

    def _apply(self, recipe: Recipe, episode: Episode) -> Array:
        return recipe.rule(episode.state, self.learners[episode.fold].goal)(episode.state.rows)
