"""What the hidden-state steps give back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lifestream.hmm.cells import Densities
from lifestream.hmm.checks import Verdict
from lifestream.hmm.drift import Comparison
from lifestream.hmm.profile import Scores
from lifestream.hmm.regimes import Regime
from lifestream.pipeline.context import Result

QUANTILES = (0.05, 0.5, 0.95)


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
        values = np.moveaxis(self.steps.quantiles(quantiles), -1, 0).tolist()
        return {
            "column": self.column,
            "columns": list(self.columns),
            "sequence": self.sequence,
            "mean": self.steps.mean.tolist(),
            "mode": self.steps.mode.tolist(),
            "quantiles": dict(zip(map(str, quantiles), values, strict=True)),
            "notes": list(self.notes),
        }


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
    """If a column's own "level", "jump" or "roughness" is out of limits, or it is "stuck"."""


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
    """The ten furthest out."""
    notes: tuple[str, ...]
