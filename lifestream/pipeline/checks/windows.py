"""Which of a state's shards are judged together.

One window over all of them would let a calm past dilute a late drift. One for each would leave
small shards too noisy to show a slight one. So a window grows, also from check to check, until its
noise no longer matters, and its newest shard is looked at alone first.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lifestream.monitor.floor import LEAST_FLOOR
from lifestream.monitor.view import rows_needed
from lifestream.pipeline.checks.calibrated import CalibratedModel
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.row_status import Selection
from lifestream.pipeline.records.tables import WINDOWS
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.shards import SHARDS


@dataclass(frozen=True)
class WindowPlan:
    """One state's windows, from the oldest."""

    groups: tuple[tuple[int, ...], ...]
    begun: frozenset[int]
    """The shards among them that have a verdict already."""
    newest: int | None
    """The shard to look at alone first, if it shares its window."""

    def windows(self, without_newest: bool) -> list[tuple[int, ...]]:
        """Those with a shard to judge. The newest is left out if it was flagged on its own."""
        *earlier, last = self.groups
        groups = [*earlier, last[:-1] if without_newest else last]
        return [group for group in groups if not self.begun.issuperset(group)]


def plan_windows(
    catalogue: Catalogue, current: CalibratedModel, unlearned: Selection, floor: float | None
) -> dict[str, WindowPlan]:
    """The windows of each state that has rows without a verdict from this model and floor."""
    k = current.model.k
    quiet = k * (k + 3) / 2 / LEAST_FLOOR  # where the expected noise falls to the least floor
    full = max(min(quiet, current.calibration.typical_rows), rows_needed(k))
    plan = {}
    for state, shards in row_status.without(unlearned, row_status.dismissed(catalogue)).items():
        record, begun = catalogue[WINDOWS].get(state), list[int]()
        if record and (record.model, record.floor) == (current.number, floor):
            checked, latest = set(record.checked), record.latest
            if not (shards := [number for number in shards if number not in checked]):
                continue
            calm = record.flagged.union(record.dismissed).isdisjoint(latest)
            if calm and row_status.count_rows(catalogue, state, latest) < full:
                begun = latest
        groups = tuple(_groups(catalogue, state, begun + shards, full))
        *before, newest = groups[-1]
        plan[state] = WindowPlan(groups, frozenset(begun), newest if before else None)
    return plan


def _groups(
    catalogue: Catalogue, state: str, shards: Sequence[int], full: float
) -> Iterator[tuple[int, ...]]:
    """Runs of at least `full` rows. Shards with targets and shards without never share one."""
    records = catalogue[SHARDS]
    groups: list[list[int]] = []
    for labelled in True, False:
        rows = full
        for number in (n for n in shards if records[n].labelled == labelled):
            if rows >= full:
                groups.append([])
                rows = 0
            groups[-1].append(number)
            rows += records[number].states[state]
    return map(tuple, sorted(groups, key=max))
