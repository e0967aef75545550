"""Each column's health: how far it lies from the learning rows, and what the checks said of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.states import States, Summary, pooled
from lifestream.core.summarising.small_groups import SMALLEST_GROUP
from lifestream.core.wording import natural
from lifestream.life.model import Model
from lifestream.report.checks import CheckEntry

Health = Literal["drift", "novel", "ok"]
_ORDER: tuple[Health, ...] = ("drift", "novel", "ok")


@dataclass(frozen=True)
class Column:
    name: str
    health: Health
    """The gravest finding that has not been dismissed."""
    alarms: int
    """How many findings name it."""
    finding: str
    """The latest of the gravest."""
    most_missing: float
    """The largest share of gaps in a learning state."""
    learned_shift: float | None
    """The largest shift of a learning state, without its sign."""


@dataclass(frozen=True, eq=False)
class Shifts:
    """Each state's mean less that of the learning rows, in their standard deviations."""

    columns: list[str]
    learned: dict[str, Array]
    checked: dict[str, Array]


def shifts_of(
    model: Model, columns: Sequence[str], learned: States, checked: States | None
) -> Shifts:
    """A category's shift is that of the level that moved most. The states are encoded."""
    pool = pooled(learned)
    spread = np.sqrt(pool.covariance.diagonal())
    unit, sources = np.where(spread > 0, spread, np.inf), model.encoder.sources

    def by_column(states: States) -> dict[str, Array]:
        means, found = states.total(_mean), {}
        for name in sorted((s for s in means if states.rows[s] >= SMALLEST_GROUP), key=natural):
            shift = (means[name] - pool.mean) / unit
            ascending = np.argsort(np.abs(shift))
            found[name] = np.zeros(len(columns))
            found[name][sources[ascending]] = shift[ascending]  # the last one written stays
        return found

    return Shifts(list(columns), by_column(learned), by_column(checked) if checked else {})


def _mean(name: str, summary: Summary) -> dict[str, Array]:
    return {name: summary.moments.marginal().mean}


def health_of(
    model: Model, columns: Sequence[str], entries: Sequence[CheckEntry], shifts: Shifts | None
) -> list[Column]:
    """The gravest first, and then those that differ most between the learning states."""
    gravest: dict[str, tuple[Health, str]] = {}
    alarms: Counter[str] = Counter()
    for entry in entries:
        result = entry.result
        if entry.dismissed or not result.flagged:
            continue
        for name in dict.fromkeys([*result.columns, *result.novel]):
            alarms[name] += 1
            health: Health = "drift" if name in result.columns else "novel"
            if health == "drift" or gravest.get(name, ("novel",))[0] == "novel":
                change = result.changes.get(name, "is behind the drift")
                gravest[name] = health, f"In {entry.state!r} it {change}."
    largest = np.abs([*shifts.learned.values()]).max(axis=0).tolist() if shifts else None
    found = []
    for i, name in enumerate(columns):
        health, finding = gravest.get(name, ("ok", ""))
        missing = float(model.encoder.most_missing[i])
        shift = largest[i] if largest else None
        found.append(Column(name, health, alarms[name], finding, missing, shift))
    return sorted(found, key=lambda c: (_ORDER.index(c.health), -(c.learned_shift or 0)))
