"""What a store holds at one commit: tables of small JSON records."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, TypeAlias

Record: TypeAlias = dict[str, Any]
"""A record owns the folders named in its `"folders"`, a dictionary from role to path."""

Change: TypeAlias = dict[str, dict[str, Record | None]]
"""Per table, the records to put. None deletes one."""


@dataclass(frozen=True)
class Catalogue:
    """A consistent view. Neither it nor its records are ever changed."""

    version: int = 0
    tables: Mapping[str, Mapping[str, Record]] = field(default_factory=dict)
    id: str = ""
    """That of the commit, if this is what the log holds and not only a plan."""

    def __getitem__(self, table: str) -> Mapping[str, Record]:
        return self.tables.get(table, {})

    def after(self, change: Change) -> Catalogue:
        tables = dict(self.tables)
        for name, records in change.items():
            table = tables[name] = dict(self[name])
            for key, record in records.items():
                if record is None:
                    table.pop(key, None)
                else:
                    table[key] = record
        return Catalogue(self.version + 1, tables)

    def folders(self) -> set[str]:
        """Every folder that is in use."""
        return owned(record for table in self.tables.values() for record in table.values())

    def next_number(self, table: str) -> int:
        """A key for a numbered table that no record has ever had."""
        return int(self["counters"].get(table, {}).get("last", 0)) + 1

    def appended(self, table: str, record: Record) -> Change:
        """The change that adds `record` under `next_number(table)`."""
        number = self.next_number(table)
        return {table: {str(number): record}, "counters": {table: {"last": number}}}


def owned(records: Iterable[Record | None]) -> set[str]:
    return {path for record in records if record for path in record.get("folders", {}).values()}


def combine(*changes: Change) -> Change:
    """One change that does all of these. Later ones win."""
    combined: Change = {}
    for change in changes:
        for table, records in change.items():
            if records:
                combined.setdefault(table, {}).update(records)
    return combined


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
