"""What the hidden-state steps give back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lifestream.core.arrays import Array
from lifestream.hmm.cells import Densities
from lifestream.hmm.checks import Verdict
from lifestream.hmm.drift import Comparison
from lifestream.hmm.profile import Scores
from lifestream.hmm.regimes import Regime
from lifestream.pipeline.context import Result

QUANTILES = (0.05, 0.5, 0.95)
_REASONS: dict[str | None, str] = {
    "misfit": "the rows are unlike their regimes",
    "order": "the regimes follow each other in an unusual order",
    "rarity": "rare regimes are unusually common",
}


@dataclass(frozen=True)
class Fitted(Result):
    """A model that has been stored."""

    column: str
    """The model's name, which is that of its column if it has one."""
    columns: tuple[str, ...]
    version: int
    method: str
    n_states: int
    regimes: tuple[Regime, ...]
    """By rising mean for one column, and by falling share for several. Empty if spectral."""
    transitions: tuple[tuple[float, ...], ...]
    """Row `i` is the distribution of the regime that follows regime `i`."""
    rows: int
    rows_counted: int
    """Those that the stored statistic did not yet cover."""
    triples: int
    """Zero for several columns."""
    sequences: int
    gaps: int
    bandwidth: float
    scores: Scores
    """On a sample of the rows that were learned from."""
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Forecast:
    """The steps after the last row of a sequence."""

    column: str
    columns: tuple[str, ...]
    sequence: str
    steps: Densities
    """The `density`, `mean`, `mode` and `quantiles` of each step and, if several, column."""
    notes: tuple[str, ...]

    def to_dict(self, quantiles: Sequence[float] = QUANTILES) -> dict[str, Any]:
        """Return what the command prints with `--json`."""
        values = _listed(np.moveaxis(self.steps.quantiles(quantiles), -1, 0))
        return {
            "column": self.column,
            "columns": list(self.columns),
            "sequence": self.sequence,
            "mean": _listed(self.steps.mean),
            "mode": self.steps.mode.tolist(),
            "quantiles": dict(zip(map(str, quantiles), values, strict=True)),
            "notes": list(self.notes),
        }


def _listed(figures: Array) -> list[Any]:
    """A column of symbols has no mean and no quantiles, which JSON shows as null."""
    return np.where(np.isnan(figures), np.array(None), figures).tolist()


@dataclass(frozen=True)
class Scored(Result):
    """How well rows were predicted one step ahead."""

    column: str
    scores: Scores
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Tagged(Result):
    """The rows that were given regimes as their states."""

    column: str
    shards: tuple[int, ...]
    rows: dict[str, int]
    """By regime."""
    confidence: float | None
    """The mean probability of a row's tag, or None if no row needed one."""
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Anomaly:
    """A window that is out of limits, placed by its last row."""

    kind: Literal["too_predictable", "too_surprising"]
    score: float | None
    """None if most of its rows lack a column."""
    source: str | None
    row: int
    """Among the rows kept of that source, from zero."""
    sequence: str
    time: str | None
    column: str | None = None
    figure: str | None = None
    """A column's "level", "jump", "roughness" or "stuck"; or else "misfit", "order" or "rarity"."""

    @property
    def reason(self) -> str:
        if self.column is not None:
            return (
                f"{self.column!r} is stuck"
                if self.figure == "stuck"
                else f"the {self.figure} of {self.column!r} is unusual"
            )
        return _REASONS.get(self.figure, f"the rows are {self.kind.replace('_', ' ')}")


@dataclass(frozen=True)
class Checked(Result):
    """New rows, judged against those that the model learned from."""

    column: str
    version: int
    """Of the model."""
    verdict: Verdict
    scores: Scores
    comparison: Comparison | None
    """The permutation test, with the Weyl and Wedin figures. None if the rows are too few."""
    windows: int
    limits: tuple[float, float] | None
    """The range of ordinary window scores."""
    anomalous_windows: int
    anomalies: tuple[Anomaly, ...]
    """The worst window of each of the ten worst runs of them."""
    notes: tuple[str, ...]
    explanation: str | None = None
