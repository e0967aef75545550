"""What a check needs to know of the earlier windows of a unit or a stream, from past findings."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from lifestream.monitor.normal import OWN_WINDOWS, SPANS
from lifestream.monitor.series import Memory, Reading
from lifestream.pipeline.checks.calibrated import CalibratedModel
from lifestream.pipeline.checks.history import Finding, load_details
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.tables import CHECKS, WINDOWS
from lifestream_storage.batch import unit_of
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS


@dataclass(frozen=True)
class _Entry:
    state: str
    shards: Sequence[int]
    series: str
    readings: Mapping[str, Reading]
    """By the number of the model that took each."""


class Recollection:
    """The windows that were judged before, and during this check, in the series of some states."""

    def __init__(self, repository: Repository, current: CalibratedModel, states: Iterable[str]):
        self._catalogue = catalogue = current.catalogue
        self._entries: dict[str, list[_Entry]] = {}
        self._rounded = False
        calibration = current.calibration
        series_of = unit_of if calibration.has_units else lambda _: ""
        wanted = (
            set(map(series_of, states)) if calibration.has_units or calibration.is_stream else ()
        )
        numbers = sorted(catalogue[CHECKS])[-SPANS[-1] if wanted else -1 :]
        by_series: dict[str, list[tuple[int, bool]]] = {name: [] for name in wanted}
        for state, window in catalogue[WINDOWS].items():
            if window.model == current.number and (name := series_of(state)) in by_series:
                by_series[name].append((window.check, not window.doubted))
        for windows in map(sorted, by_series.values()):
            numbers += [number for number, harmless in windows if harmless][:OWN_WINDOWS]
            numbers += [number for number, _ in windows[-SPANS[-1] :]]
        cleared = row_status.dismissed(catalogue), row_status.learned(catalogue, current.number)
        for number in sorted(set(numbers).intersection(catalogue[CHECKS])):
            for detail in load_details(repository, catalogue, number):
                state, shards, result = detail["state"], detail["shards"], detail["result"]
                self._rounded |= bool(result.get("rounded"))
                if result.get("unit") in wanted and _remain(catalogue, state, shards):
                    harmless = any(set(shards) <= set(rows.get(state, ())) for rows in cleared)
                    readings = _parsed(detail.get("readings"), harmless)
                    self._put(_Entry(state, shards, result["unit"], readings))

    def add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._rounded |= bool(finding.result.rounded)
            if (series := finding.result.unit) is not None:
                readings = _parsed(finding.readings, False)
                self._put(_Entry(finding.state, finding.shards, series, readings))

    def memory(self, model: int, due: Mapping[str, Collection[int]]) -> Memory:
        """For one model, and without the rows that are about to be judged."""
        entries = [e for state in self._entries for e in self._apart(state, due.get(state, ()))]
        ranks = self.ranks({(entry.state, entry.shards[0]) for entry in entries})
        entries.sort(key=lambda entry: ranks[entry.state, entry.shards[0]])
        readings = [(e.series, e.readings[str(model)]) for e in entries if str(model) in e.readings]
        return Memory().then(readings, self._rounded)

    def order(self, due: Mapping[str, Sequence[int]]) -> list[str]:
        """These windows' states, in the order in which their rows came."""
        ranks = self.ranks({(state, shards[0]) for state, shards in due.items()})
        return sorted(due, key=lambda state: ranks[state, due[state][0]])

    def ranks(self, rows: Collection[tuple[str, int]]) -> dict[tuple[str, int], tuple[int, int]]:
        records = self._catalogue[SHARDS]
        return {
            (state, number): (records[number].place or number, i)
            for number in {number for _, number in rows}
            for i, state in enumerate(records[number].states)
        }

    def _put(self, entry: _Entry) -> None:
        self._entries[entry.state] = [*self._apart(entry.state, entry.shards), entry]

    def _apart(self, state: str, shards: Collection[int]) -> list[_Entry]:
        return [e for e in self._entries.get(state, ()) if set(shards).isdisjoint(e.shards)]


def as_text(readings: Mapping[int, Reading | None], harmless: bool) -> str:
    """A finding's readings, by model. As text, they need not be parsed with the finding."""
    known = {n: vars(one) | {"harmless": harmless} for n, one in readings.items() if one}
    return json.dumps(known) if known else ""


def _parsed(text: str | None, harmless: bool) -> dict[str, Reading]:
    return {
        model: Reading(**fields | {"harmless": harmless or fields["harmless"]})
        for model, fields in json.loads(text or "{}").items()
    }


def _remain(catalogue: Catalogue, state: str, shards: Iterable[int]) -> bool:
    records = catalogue[SHARDS]
    return all(number in records and state in records[number].states for number in shards)
