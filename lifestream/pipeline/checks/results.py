"""What a check of a store gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from lifestream.monitor import Check, Sensitivity


@dataclass(frozen=True, kw_only=True)
class StoreCheck(Check):
    """A `Check` of a store.

    `together`, `harmless` and the advice cover all rows checked against this model so far.

    Attributes
    ----------
    model : int
        The version that the rows were checked against.
    number : int or None
        This check's number in the history. None if nothing was new, so nothing was recorded.
    new : tuple of str
        The states whose verdicts this check gave. The others' are repeated from earlier checks.
    checks : dict of int
        For each state, the number of the check that gave its verdict.
    shards : dict of tuple of int
        For each state, the window that its verdict is about.
    sensitivity : Sensitivity
        The smallest change that the model detects in the fewest rows that a verdict here is about,
        or without one, in a state the size of its learning states.
    """

    model: int
    number: int | None
    new: tuple[str, ...]
    checks: dict[str, int | None]
    shards: dict[str, tuple[int, ...]]
    sensitivity: Sensitivity = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        found, new = super().to_dict(), set(self.new)
        for name, state in found["states"].items():
            state.update(new=name in new, check=self.checks[name], shards=list(self.shards[name]))
        own = {"model": self.model, "check": self.number, "sensitivity": self.sensitivity.to_dict()}
        return found | own
