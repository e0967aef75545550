"""The sums by state and type from which an alignment is solved. They merge by addition."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from lifestream.adapt.aligning.design import Design, Prepared, chunks
from lifestream.adapt.aligning.mixture import Placing, memberships_of
from lifestream.adapt.aligning.rows import Blocks
from lifestream.core.arrays import Array
from lifestream.core.extremes.bounds import Fences


@dataclass(frozen=True, eq=False)
class Sums:
    """Of one state's residuals `E` and regressors `Z`, with `R` its rows' weighted memberships.

    `stacked` gives each array a leading axis of states.
    """

    counts: Array
    """(types,)"""
    seen: Array
    """(types, features): the counts, less gaps."""
    first: Array
    """`RᵀE`"""
    second: Array
    """`RᵀE²`"""
    regressors: Array
    """`RᵀZ`"""
    gram: Array
    """`ZᵀZ`"""
    cross: Array
    """`ZᵀE`"""
    scatter: Array
    """`EᵀE`, which is empty unless covariances are matched."""

    def __add__(self, other: Sums) -> Sums:
        return Sums(*(a + b for a, b in zip(self._arrays(), other._arrays(), strict=True)))

    @staticmethod
    def stacked(states: Sequence[Sums]) -> Sums:
        return Sums(*map(np.array, zip(*(sums._arrays() for sums in states), strict=True)))

    def _arrays(self) -> list[Any]:
        return [getattr(self, field.name) for field in fields(self)]


@dataclass(frozen=True, eq=False)
class Estimate:
    """What a state's sample says of it. Sums are taken about this, and so stay small and exact."""

    fences: Fences
    span: Array
    centre: Array
    """The mean of the features less the regressors' effects."""
    middle: Array
    """The mean of the regressors."""
    slopes: Array
    """(regressors, features)"""
    types: int = 1
    type_: int = 0
    """The type of all its rows, if neither their classes nor a `placing` says."""
    placing: Placing | None = None
    counted: bool = True
    """Whether it is part of the pool."""


@dataclass(frozen=True, eq=False)
class Summing:
    """A task that gives the `Sums` of each state that has an estimate."""

    design: Design
    keep_zeros: bool
    scatter: bool
    axes: Array | None
    origin: Array
    """The residual that lies at zero on the axes."""
    estimates: Mapping[str, Estimate]

    def __call__(self, blocks: Blocks) -> dict[str, Sums]:
        totals: dict[str, Sums] = {}
        for name, block in blocks:
            if not (estimate := self.estimates.get(name)):
                continue
            for some in chunks(*block.rows.shape):
                rows = self.design.prepared(
                    block[some], estimate.fences, estimate.span, self.keep_zeros
                )
                sums = self.sums(rows, estimate)
                totals[name] = totals[name] + sums if name in totals else sums
        return totals

    def sums(self, rows: Prepared, estimate: Estimate) -> Sums:
        E, Z, weights = rows.X - estimate.centre, rows.Z - estimate.middle, rows.weights
        if Z.size:
            E -= rows.Z @ estimate.slopes
        if (placing := estimate.placing) and self.axes is not None:
            U = E @ self.axes + (estimate.centre - self.origin) @ self.axes
            R = memberships_of(U, placing.logits)
            if np.isfinite(placing.reach):
                weights = weights * placing.familiarity(U)
        else:
            R = np.zeros((len(E), estimate.types))
            R[np.arange(len(E)), estimate.type_ if rows.classes is None else rows.classes] = 1
        R *= weights[:, None]
        counts = np.ones(len(R)) @ R
        seen = np.outer(counts, np.ones(E.shape[1]))
        if rows.gaps is not None:
            E[rows.gaps] = 0
            seen = R.T @ ~rows.gaps
        weighted = Z.T * weights
        scatter = E.T * weights @ E if self.scatter else np.empty((0, 0))
        return Sums(counts, seen, R.T @ E, R.T @ E**2, R.T @ Z, weighted @ Z, weighted @ E, scatter)
