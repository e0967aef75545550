"""A learned alignment: a frozen pool, onto which any state is mapped from its own summary."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lifestream.adapt.aligning.design import Design
from lifestream.adapt.aligning.kinship import akin, alike, narrowed, overlapping
from lifestream.adapt.aligning.mixture import PRIOR_ROWS, Mixture, Placing
from lifestream.adapt.aligning.patterns import Pattern
from lifestream.adapt.aligning.state_map import StateMap
from lifestream.adapt.linear import Linear
from lifestream.adapt.matching import Match, Shape, matched, shrunk_offset, stretching
from lifestream.adapt.prediction.predictor import Predictor
from lifestream.core.arrays import Array
from lifestream.core.states import Summary
from lifestream.core.wording import listed
from lifestream.heldout.rows import has_rows, rows_of
from lifestream_storage.messages import Message, Option

FEWEST_TO_ALIGN = 3
"""Aligning fewer rows would erase their differences, and their map would reveal their values."""


@dataclass(frozen=True, eq=False)
class Types:
    """The pool as a mixture of types of rows, in the user's columns."""

    mixture: Mixture
    centres: Array
    """(components, columns): where each component's rows are taken."""
    within: Shape
    """The covariance about those centres."""
    back: Array
    """From the mixture's axes to standardised ones, on which lengths can be compared."""
    starts: Mapping[str, Array]
    """The offsets that were found together with the mixture."""

    def placing(self, name: str | None, rows: Array, shape: Shape, pool: Shape) -> Placing | None:
        """Where the types lie in one state, or None if they cannot be recognised."""
        mixture, U = self.mixture, self.mixture.axes(rows)
        if name is not None and name in self.starts:
            return mixture.place(U, self.starts[name])

        def recognised(found: Placing) -> bool:
            return mixture.holds_several(found.counts) and found.counts.sum() > len(U) / 2

        pattern = Pattern(mixture.means @ self.back, mixture.counts / mixture.counts.sum())
        offset, proven = Pattern.of(U @ self.back).within(pattern)
        if proven or alike(shape, pool):
            found = mixture.place(U, offset @ np.linalg.inv(self.back))
            if recognised(found):
                return found
        found = mixture.place(U, np.zeros(U.shape[1]))
        sound = mixture.is_near(found) or (recognised(found) and overlapping(shape, pool))
        return found if sound else None

    def located(self, placing: Placing, rows: Array, mean: Array) -> tuple[Array, Shape]:
        """The state's centres, and its covariance about them. `mean` is that of all its rows."""
        weights, counts = placing.weights, placing.counts[:, None]
        sums = weights.T @ rows - counts * self.centres
        count = max(counts.sum(), 1)
        offset = sums.sum(axis=0) / count
        own = (sums - counts * offset) / (counts + PRIOR_ROWS)
        centres = self.centres + shrunk_offset(offset, count, self.within.scale) + own
        used = weights.sum(axis=1) > 0.5
        residuals = rows[used] - weights[used] @ centres / weights[used].sum(axis=1, keepdims=True)
        within = Shape(count, self.within.mean, residuals.T @ residuals / count)
        return centres + mean - rows.mean(axis=0), within


@dataclass(frozen=True, eq=False)
class Alignment:
    """What states are moved onto, and how. It holds no rows."""

    match: Match
    design: Design
    goals: tuple[Shape, ...]
    """Of the residuals. There are several if the learning states are not all akin."""
    guarded: bool
    """Whether a state must be akin to a goal to be moved onto it."""
    homes: Mapping[str, int]
    """The goal of each learning state that was compared with the others."""
    reference: str | None = None
    types: Types | None = None
    predictor: Predictor | None = None

    def summary(self) -> str:
        within = ", keeping the target's effects" if len(self.design.effects) else ""
        if self.types:
            within = f", within each of {self.types.mixture.types.max() + 1} types of rows"
        onto = "the pool" if self.reference is None else repr(self.reference)
        what = {"scales": "means and scales", "covariance": "means and covariances"}
        return f"States are matched to {onto} in their {what.get(self.match, 'means')}{within}."

    def map(self, summary: Summary, name: str | None = None) -> StateMap:
        """The map of the state with this summary. `name` is given for a learning state only."""
        if name is not None and name == self.reference:
            return StateMap.identity(summary.moments.n_features)
        if summary.moments.count < FEWEST_TO_ALIGN:
            return StateMap.identity(summary.moments.n_features, refused=True)
        own = self.design.residuals(summary)
        shape = Shape.of(own.moments)
        if len(self.design.effects):
            found = self._by_target(summary, shape)
        elif self.types and has_rows(summary):
            found = self._by_type(self.types, name, rows_of(own).features, shape)
        else:
            found = self._whole(name, shape)
        return self.design.restored(found)

    def _whole(self, name: str | None, shape: Shape) -> StateMap:
        """One map for all the rows, onto the nearest goal that the state may be merged with."""
        goals = sorted(self.goals, key=lambda g: np.sum(((g.mean - shape.mean) / g.scale) ** 2))
        if name is not None and name in self.homes:
            alone = len(goals) > 1 and list(self.homes.values()).count(self.homes[name]) == 1
            goals = [] if alone else [self.goals[self.homes[name]]]
        elif self.guarded:
            goals = [goal for goal in goals if akin(narrowed(shape), narrowed(goal))]
        if not goals:
            return StateMap.identity(len(shape.mean), refused=True)
        return StateMap(matched(shape, goals[0], self.match))

    def _by_type(self, types: Types, name: str | None, rows: Array, shape: Shape) -> StateMap:
        placing = types.placing(name, rows, narrowed(shape), narrowed(self.goals[0]))
        if placing is None:
            return StateMap.identity(len(shape.mean), refused=True)
        centres, within = types.located(placing, rows, shape.mean)
        linear = Linear(stretching(within, types.within, self.match), np.zeros(len(shape.mean)))
        membership = placing.membership.after(types.mixture.axes)
        return StateMap(linear, membership, types.centres - linear(centres))

    def _by_target(self, summary: Summary, shape: Shape) -> StateMap:
        """Onto the pool as it would be with this state's target, known or estimated."""
        design, match = self.design, self.match
        if summary.moments.labelled:
            target = design.target_of(summary.moments)
        elif predicted := self._predicted(summary):
            target = predicted
        else:
            target, match = self._unmixed(shape), "means"
        return StateMap(matched(shape, design.given(self.goals[0], target), match))

    def _predicted(self, summary: Summary) -> Shape | None:
        """The classes of a state with the usual mix, if adapting to such states helps."""
        predictor, count = self.predictor, summary.moments.count
        if not (predictor and self.design.classes):
            return None
        if (rule := predictor.rule_for(summary)).trust < 0.8:
            return None
        shares = rule(rows_of(summary).features).mean(axis=0)
        return Shape(count, shares, np.diag(shares) - np.outer(shares, shares))

    def _unmixed(self, shape: Shape) -> Shape:
        """The target's mean in a state, chosen so that aligning it changes no mean prediction."""
        assert self.predictor is not None
        assert self.predictor.linear is not None
        design = self.design
        reading = self.predictor.linear.matrix[design.free]
        if design.classes:
            reading = reading - reading.mean(axis=1, keepdims=True)
        seen = (shape.mean - self.goals[0].mean) @ reading
        change = seen @ np.linalg.pinv(design.effects @ reading, 1e-6)
        return replace(design.target, mean=design.target.mean + change)


def refusal_notes(names: Sequence[str]) -> list[str]:
    """What to tell the user of the states that were left as they are."""
    left = (
        f"Left as they are: {listed(names)}. They have under {FEWEST_TO_ALIGN} rows, or are so "
        "unlike the pool that they may hold other kinds of rows. If all states hold the same mix, "
        "pass "
    )
    return [Message(left, Option("mix", "same"), ".")] if names else []
