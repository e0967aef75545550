"""A fitted predictor: a frozen value that gives the rule for any state, and holds no rows."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import ClassVar, Literal, cast, get_args

from scipy.special import softmax

from lifestream.adapt.head import Head
from lifestream.adapt.linear import Linear
from lifestream.adapt.matching import Match, Shape, matched
from lifestream.adapt.predicting.classes import ClassModel, share_shift
from lifestream.core.arrays import Array, Rows, axes
from lifestream.core.errors import DataError
from lifestream.core.states import Summary
from lifestream.heldout.metrics import Expected, Task
from lifestream.heldout.rows import rows_of

FEWEST_ROWS = 16
"""A state with fewer rows is not adapted to."""

Adjustment = Literal["none", "dropped", "offsets", "means", "scales", "covariance"]
"""What is done to each state before the head sees it. "dropped" removes the directions that LIFE
would drop, and "offsets" centres each state given its targets: both apply only while learning. The
last three match a new state to the pool as well."""
Refinement = Literal["none", "shares", "classes", "classes and shares"]
Mix = Literal["usual", "unsure", "unusual"]

_REFINED = {
    "shares": "how common each class is",
    "classes": "where each class lies",
    "classes and shares": "where each class lies and how common it is",
}


@dataclass(frozen=True)
class Choice:
    """One way to predict: what is done to a state, and the head's settings."""

    alignment: Adjustment = "none"
    ridge: float = 0.0
    """Of the discriminant or of least squares."""
    penalty: float = 0.0
    """Of logistic regression."""
    blend: tuple[float, float] = (1.0, 0.0)
    """The weights of those two heads."""
    refinement: Refinement = "none"
    """What is estimated again from a new state's unlabelled rows."""
    level: tuple[float, float] | None = None
    """The `share` and `ridge` with which a state's mean features predict its mean target."""

    @property
    def aligns(self) -> bool:
        return self.alignment in get_args(Match)

    @property
    def adapts(self) -> bool:
        return self.aligns or self.refinement != "none"

    def __str__(self) -> str:
        steps = [f"match the state's {self.alignment}"] if self.aligns else []
        if self.level:
            steps.append("estimate the target's level")
        if self.refinement != "none":
            steps.append(f"re-estimate {_REFINED[self.refinement]}")
        return ", then ".join(steps)


@dataclass(frozen=True, eq=False)
class Unlabelled:
    """A state as a predictor sees it."""

    shape: Shape
    rows: Array


@dataclass(frozen=True, eq=False)
class Recipe:
    """A choice, with all that was learned for it."""

    stored_as: ClassVar = "Recipe"

    choice: Choice
    head: Head
    classes: ClassModel | None = None
    level: Linear | None = None
    weight: float = 1.0

    def rule(self, state: Unlabelled, goal: Shape) -> Head:
        rule, choice = self.head, self.choice
        if choice.aligns:
            rule = rule.after(matched(state.shape, goal, cast(Match, choice.alignment)))
        if self.level:
            rule = rule.plus(self.level(state.shape.mean))
        if self.classes and choice.refinement == "shares":
            rule = rule.plus(share_shift(rule(state.rows), self.classes.shares))
        elif self.classes and choice.refinement != "none":
            free = choice.refinement == "classes and shares"
            rule = self.classes.follow(state.rows, rule(state.rows), free=free)
        return rule if self.weight == 1 else rule.scaled(self.weight)


@dataclass(frozen=True, eq=False)
class Gate:
    """Tells a usual mix of classes from an unusual one, by a discriminant of `ClassModel.signs`."""

    low: float
    high: float
    """Between `low` and `high` it is unsure, and the state is not adapted to."""
    weights: Array = axes("sign")
    centre: Array = axes("sign")

    def __call__(self, signs: Array) -> Mix:
        odds = (signs - self.centre) @ self.weights
        return "usual" if odds < self.low else "unsure" if odds < self.high else "unusual"


@dataclass(frozen=True, eq=False)
class Predictor:
    """Predicts a target in new states. Its scores are those of held-out learning states."""

    task: Task
    front: Linear
    """From the features to standardised ones, without the directions that were dropped."""
    goal: Shape
    """What states are aligned onto."""
    fixed: tuple[Recipe, ...]
    """Summed, these are the model that needs no adapting."""
    usual: tuple[Recipe, ...]
    unusual: tuple[Recipe, ...]
    """For a usual and an unusual mix of classes. Either is empty if `fixed` serves there."""
    watcher: Recipe | None
    """The head and classes that give the gate its signs."""
    gate: Gate | None
    expected: Expected
    """With each state adapted to."""
    unadapted: Expected
    plain: Expected
    """Of scikit-learn's default logistic or ridge regression on standardised columns."""
    simulated: tuple[str, ...] = ()
    """The states that came as moments alone, and were scored on Gaussian rows."""

    @property
    def adapts(self) -> bool:
        return bool(self.usual or self.unusual)

    def rule(self, summary: Summary | None = None) -> Head:
        """From features to logits or targets: in this state, or with None, in any state.

        The summary's own targets are not looked at.
        """
        if summary is None or not self.adapts or summary.moments.count < FEWEST_ROWS:
            return reduce(add, (_weighted(recipe) for recipe in self.fixed)).after(self.front)
        state = self._seen(summary)
        recipes = {"usual": self.usual, "unusual": self.unusual}.get(self._mix(state)) or self.fixed
        return reduce(add, (recipe.rule(state, self.goal) for recipe in recipes)).after(self.front)

    def linear_rule(self, summary: Summary | None = None) -> Linear:
        """`rule`, for what needs its coefficients."""
        if not isinstance(rule := self.rule(summary), Linear):
            raise DataError("Only linear models are exported. Use your estimator's own tools.")
        return rule

    def mix(self, summary: Summary) -> Mix:
        """Whether this state's classes seem mixed as the learning states' were."""
        return self._mix(self._seen(summary))

    def outputs(self, X: Rows, summary: Summary | None = None) -> Array:
        """Each row's class probabilities, or its targets."""
        found = self.rule(summary)(X)
        return softmax(found, axis=1) if self.task.classes else found

    def score(self, summary: Summary, *, adapt: bool = True) -> float:
        """A labelled state's score, on its sample. NaN where the metric has no value."""
        rows = rows_of(summary)
        found = self.rule(summary if adapt else None)(rows.features)
        return self.task.score(found, self.task.truth(rows))

    def summary(self) -> str:
        """What is done in a new state, and the score to expect there."""
        usual, unusual = (
            "; or ".join(dict.fromkeys(str(r.choice) for r in recipes if r.choice.adapts))
            for recipes in (self.usual, self.unusual)
        )
        if not self.expected.scores:
            return "No state could be held out, so the score in a new one is unknown."
        text = f"In a new state, expect {self.expected}. The plain model has {self.plain.mean:.3f}."
        if not self.adapts:
            return f"{text} Adapting did not help on held-out states, and is not done."
        text += f" Without adapting it is {self.unadapted.mean:.3f}."
        text += f" To adapt: {usual}." if usual else ""
        if self.gate and unusual != usual:
            text += f" With an unusual mix of classes: {unusual or 'do not adapt'}."
        return text

    def _seen(self, summary: Summary) -> Unlabelled:
        shape = Shape.of(self.front.moments(summary.moments))
        return Unlabelled(shape, self.front(rows_of(summary).features))

    def _mix(self, state: Unlabelled) -> Mix:
        base = self.watcher
        if self.gate is None or base is None or base.classes is None:
            return "usual"
        return self.gate(base.classes.signs(state.rows, base.head(state.rows)))


def _weighted(recipe: Recipe) -> Head:
    return recipe.head if recipe.weight == 1 else recipe.head.scaled(recipe.weight)
