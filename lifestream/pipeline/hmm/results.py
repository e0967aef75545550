"""What the hidden-state steps give back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lifestream.hmm.drift import Comparison
from lifestream.hmm.predictive import Predictive
from lifestream.hmm.profile import Scores
from lifestream.hmm.watch import Verdict
from lifestream_storage.format.codec import to_json

QUANTILES = (0.05, 0.5, 0.95)


class _Result:
    def to_dict(self) -> dict[str, Any]:
        """Return what the command prints with `--json`."""
        return to_json(self)


@dataclass(frozen=True)
class Regime:
    """One hidden state."""

    name: str
    share: float
    """Of the rows, in the long run."""
    mean: float
    interval: tuple[float, float]
    """The central 90% of its values."""
    duration: float
    """The mean rows of one stay."""


@dataclass(frozen=True)
class Fitted(_Result):
    """A model that has been stored."""

    column: str
    version: int
    method: str
    n_states: int
    regimes: tuple[Regime, ...]
    """By rising mean. A spectral model has none to show."""
    transitions: tuple[tuple[float, ...], ...]
    """Row `i` is the distribution of the regime that follows regime `i`."""
    rows: int
    rows_counted: int
    """Those that the stored statistic did not yet cover."""
    triples: int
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
    sequence: str
    steps: Predictive
    """The `density`, `mean`, `mode` and `quantiles` of each step."""
    notes: tuple[str, ...]

    def to_dict(self, quantiles: Sequence[float] = QUANTILES) -> dict[str, Any]:
        """Return what the command prints with `--json`."""
        values = self.steps.quantiles(quantiles).T.tolist()
        return {
            "column": self.column,
            "sequence": self.sequence,
            "mean": self.steps.mean.tolist(),
            "mode": self.steps.mode.tolist(),
            "quantiles": dict(zip(map(str, quantiles), values, strict=True)),
            "notes": list(self.notes),
        }


@dataclass(frozen=True)
class Scored(_Result):
    """How well rows were predicted one step ahead."""

    column: str
    scores: Scores
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Tagged(_Result):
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
    """A window whose score is out of limits, placed by its last row."""

    kind: Literal["too_predictable", "too_surprising"]
    score: float
    source: str | None
    row: int
    """Among the rows kept of that source, from zero."""
    sequence: str
    time: str | None


@dataclass(frozen=True)
class Checked(_Result):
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
