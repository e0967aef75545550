"""What each column of a table is for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from lifestream_storage.errors import InputError
from lifestream_storage.messages import Message, Option, joined

_CHOICES = {"state_from": ("filename", "hour", "day", "month"), "target_type": ("class", "numeric")}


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
        ways = "state_column", "state", "state_from"
        if sum(getattr(self, way) is not None for way in ways) > 1:
            raise InputError(Message("Give only one of ", joined(", ", map(Option, ways)), "."))
        for name, allowed in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *allowed):
                problem = f" must be {' or '.join(allowed)}, not {value!r}."
                raise InputError(Message(Option(name), problem))
        if self.state_from not in (None, "filename") and self.time_column is None:
            given = Option("state_from", self.state_from)
            raise InputError(Message(given, " needs ", Option("time_column"), "."))
