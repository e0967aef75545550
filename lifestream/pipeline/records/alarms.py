"""What a store keeps for its operator: incidents, and the settings of single columns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from lifestream.core.wording import listed
from lifestream_storage.format.catalogue import KEY, Record, Slot, Table

Kind = Literal["novel", "drift", "hidden_anomaly", "hidden_drift"]
Ending = Literal["recovered", "dismissed", "accepted", "released"]


@dataclass(frozen=True)
class Position:
    """Where a window lies in its series.

    Attributes
    ----------
    state : str
        Empty for a hidden-state model.
    time : str or None
        When its rows begin, in ISO 8601, if they have times.
    shard : int
        Its last shard, or for a hidden-state model the number of its check.
    """

    state: str
    time: str | None = None
    shard: int = 0


@dataclass(frozen=True, kw_only=True)
class Incident(Record):
    """Consecutive alarms in one series of windows.

    Attributes
    ----------
    number : int
    kind : {"novel", "drift", "hidden_anomaly", "hidden_drift"}
        That of its gravest alarm.
    series : str
        The unit, the state if it stands alone, or the hidden-state model's name. Empty if the
        states are the periods of one stream.
    causes : list of str
        "column:NAME", "score", "outputs", "features" or "rows", in the order that they showed.
    broken : list of str
        The causes that are a broken column, or one beyond its hard limits.
    onset : Position
        Where the change began, which for a slow one is before its first alarm.
    opened, closed : str or None
        When it was opened and, if so, ended.
    ending : {"recovered", "dismissed", "accepted", "released"} or None
        None while it is open. `released`: its rows were learned, removed or judged harmless.
    alarms : int
        How many windows alarmed.
    first_check : int
        The check that opened it.
    check, model : int
        That check, or the last that made it worse, and the version of its model.
    rows : dict of list of int
        For each state, the shards that alarmed.
    broken_rows : dict of list of int
        Those of them from which `predict` does not learn, as a column that it reads was broken.
    reached : Position
        The last window that counted, for or against it.
    calm : int
        How many harmless windows have followed its last alarm.
    steady : int
        How many alarms in a row have named no new cause.
    """

    number: int = field(default=0, metadata={"stored": KEY})
    kind: Kind
    series: str
    causes: list[str]
    broken: list[str]
    onset: Position
    opened: str
    closed: str | None = None
    ending: Ending | None = None
    alarms: int = 1
    first_check: int
    check: int
    model: int
    rows: dict[str, list[int]] = field(repr=False)
    broken_rows: dict[str, list[int]] = field(default_factory=dict, repr=False)
    reached: Position = field(repr=False)
    calm: int = 0
    steady: int = field(default=0, repr=False)

    @property
    def hidden(self) -> bool:
        """Whether a hidden-state model raised it."""
        return self.kind.startswith("hidden")

    @property
    def columns(self) -> list[str]:
        """The columns among its causes."""
        return [cause[7:] for cause in self.causes if cause.startswith("column:")]

    @property
    def subject(self) -> str:
        """Its causes in words."""
        words = {"score": "the score", "outputs": "the predictions", "features": "the features"}
        named = [words.get(c, "the rows") for c in self.causes if not c.startswith("column:")]
        return ", ".join([*named, listed(self.columns, 3)] if self.columns else named)


@dataclass(frozen=True)
class Followed(Record):
    """The last check of each kind whose verdicts are in the incidents."""

    checks: int = 0
    hmm_checks: int = 0


@dataclass(frozen=True)
class ColumnSettings(Record):
    """How one column is checked, in its own units. `str` says it in words.

    Attributes
    ----------
    muted : bool
        Whether the statistical tests ignore it. Its hard limits still hold.
    tolerance : float or None
        A change of level that raises no alarm.
    low, high : float or None
        Hard limits. One value beyond them is a drift.
    """

    muted: bool = False
    tolerance: float | None = None
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        figures = {"tolerance": self.tolerance, "at least": self.low, "at most": self.high}
        parts = [f"{name} {value:.10g}" for name, value in figures.items() if value is not None]
        return ", ".join(["muted"] * self.muted + parts) or "no settings"


INCIDENTS = Table("incidents", int, Incident)
FOLLOWED = Slot("settings", "followed", Followed)
COLUMNS = Table("columns", str, ColumnSettings)  # by name
