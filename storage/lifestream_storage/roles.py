"""What each column of a table is for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from lifestream_storage.errors import InputError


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

    def check(self) -> None:
        """Refuse roles that contradict one another, whatever the table."""
        if sum(way is not None for way in (self.state_column, self.state, self.state_from)) > 1:
            raise InputError("Give only one of --state-column, --state and --state-from.")
        if self.state_from not in (None, "filename", "hour", "day", "month"):
            raise InputError(
                f"--state-from must be filename, hour, day or month, not {self.state_from!r}."
            )
        if self.state_from not in (None, "filename") and self.time_column is None:
            raise InputError(f"--state-from {self.state_from} needs --time-column.")
        if self.target_type not in (None, "class", "numeric"):
            raise InputError(f"--target-type must be class or numeric, not {self.target_type!r}.")
