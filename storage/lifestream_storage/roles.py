"""What each column of a table is for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Roles:
    """How to read a table. At most one of the three `state` fields is set."""

    state_column: str | None = None
    state: str | None = None
    """One state for every row."""
    state_from: Literal["filename", "hour", "day", "month"] | None = None
    """The file's name, or a period of `time_column`."""
    target: tuple[str, ...] = ()
    target_type: Literal["class", "numeric"] | None = None
    time_column: str | None = None
    sequence_column: str | None = None
    exclude: tuple[str, ...] = ()
    features: tuple[str, ...] | None = None
    """The feature columns in order. None takes every column that has no other role."""
