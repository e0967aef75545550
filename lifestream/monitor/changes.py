"""What happened to the input columns in one window, from its faults and its statistics."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lifestream.core.arrays import Array
from lifestream.monitor.columns import Gauge
from lifestream.monitor.normal import Comparison, Normal
from lifestream.monitor.results import Change, ColumnChange
from lifestream.monitor.values import MUCH, Ranges, is_many
from lifestream.monitor.view import FEWEST_ROWS
from lifestream.monitor.window import Window

_LARGEST = 1e100
_MOST_JOINT = 3


@dataclass(eq=False)
class Changes:
    """Every column of one window against the learning states. Columns go by position."""

    window: Window
    muted: Any
    shift: Array
    """From what was expected, in the pool's standard deviations."""
    scale: Array
    faults: dict[int, ColumnChange] = field(default_factory=dict)
    novel: dict[int, ColumnChange] = field(default_factory=dict)
    """The most unusual first."""
    outside: list[int] = field(default_factory=list)
    """Columns whose level lies clearly past that of every learning state, the farthest first."""
    level_moved: bool = False

    def describe(self, columns: Iterable[int], names: Sequence[str]) -> dict[str, ColumnChange]:
        described: dict[str, ColumnChange] = {}
        for j in columns:
            plain = self._change(j, "outside" if j in self.outside else "moved")
            described.setdefault(names[j], self.faults.get(j) or self.novel.get(j) or plain)
        return described

    def find_faults(self, ranges: Ranges, steps: Array, source: str) -> None:
        """Note the columns that are broken. A few bad values are only novel."""
        window, rows = self.window, self.window.rows
        impossible = ranges.impossible(window)
        faults: list[tuple[Change, Array]] = [
            ("impossible", impossible * is_many(impossible, rows))
        ]
        strays: list[tuple[Change, Array]] = [("spike", impossible)]
        if rows >= FEWEST_ROWS:
            departed = ranges.departed(window, steps) * ~window.categorical
            faults += [
                ("missing", ranges.missing(window, source)),
                ("stuck", ranges.stuck(window, steps)),
                ("reset", np.where(window.constant, departed, 0)),
                ("varying", departed * is_many(departed, rows)),
            ]
            strays.append(("stray", departed))
        for findings, tests in (self.faults, faults), (self.novel, strays):
            for kind, shares in tests:
                for j in _ranked(np.nan_to_num(shares, nan=1), 0):
                    share = None if np.isnan(shares[j]) else float(shares[j])
                    self._note(findings, j, kind, share=share)
        for j, shares_of in ranges.unseen(window).items():
            share = sum(shares_of.values())
            self._note(self.novel, j, "unseen", share=share, levels=tuple(shares_of))
        for j, levels in ranges.absent(window).items():
            self._note(self.faults, j, "absent", levels=tuple(levels))

    def find_novel(
        self,
        ranges: Ranges,
        gauge: Gauge,
        normal: Normal,
        compared: Comparison,
        parts: Array | None,
    ) -> None:
        """Note the columns that are beyond their normal.

        `parts` is each column's part in the distance, if the model's features can tell.
        """
        score, slow = gauge.split(compared.score), gauge.split(compared.slow_score)
        timed = gauge.calendar.columns if gauge.calendar else []
        of_calendar, crept = np.zeros((2, len(self.shift)))
        of_calendar[timed] = np.maximum(score["timed"], score["misfit"])
        crept[timed] = slow["timed"]
        for j in _ranked(np.maximum(score["level"], score["spread"]), 1):
            self._note(self.novel, j, "level" if score["level"][j] > 1 else "spread")
        if np.any(ends := np.array([score["low"], score["high"]]) > 1):
            shares = np.sum(ends * ranges.out_of_range(self.window), axis=0)
            for j in _ranked(shares, MUCH):
                self._note(self.novel, j, "range", share=float(shares[j]))
        for j in _ranked(of_calendar, 1):
            self._note(self.novel, j, "calendar")
        for j in _ranked(np.maximum(slow["level"], crept), 1):
            self._note(self.novel, j, "slow")
        along = max(score["axes"].max(initial=0), slow["axes"].max(initial=0)) > 1
        if not self.novel and (along or score["distance"][0] > 1):
            each = np.max([score["level"], slow["level"], score["spread"] * (not along)], axis=0)
            each = (each if along or parts is None else parts) * ~self.muted
            for j in _ranked(each, each.max() / 2)[:_MOST_JOINT]:
                self._note(self.novel, j, "joint")
        self.level_moved = bool(np.any(score["level"] > 1))
        past = gauge.split(normal.past(compared, self.window.rows))["level"]
        self.outside = _ranked(np.where(self.muted, 0, past), 0)

    def _note(self, findings: dict[int, ColumnChange], j: int, kind: Change, **more: Any) -> None:
        if not self.muted[j] and j not in self.faults:
            findings.setdefault(j, replace(self._change(j, kind), **more))

    def _change(self, j: int, kind: Change) -> ColumnChange:
        shift, scale = np.clip([self.shift[j], self.scale[j]], -_LARGEST, _LARGEST).tolist()
        level = next((n for (_, n), column in self.window.known.items() if column == j), None)
        if level is None or kind not in ("level", "slow", "joint", "outside", "moved"):
            return ColumnChange(kind, shift, scale)
        return ColumnChange(kind, shift, scale, float(self.window.mean[j]), (level,))


def _ranked(sizes: Array, least: float) -> list[int]:
    """The places of those above `least`, the largest first."""
    return np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes > least)].tolist()
