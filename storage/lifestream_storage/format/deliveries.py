"""What each ingested path last held, so that a file that grows or is corrected is recognised."""

from __future__ import annotations

from dataclasses import dataclass, field

from lifestream_storage.format.catalogue import Record, Table


@dataclass(frozen=True)
class Delivery(Record):
    """The version of a file that was last ingested. The record outlives its shards."""

    contents: dict[str, str]
    """The identity of the whole file, as in `Shard.contents`."""
    rows: int = 0
    """How many rows that covers, or 0 if that is not known."""
    dropped: int = 0
    fingerprint: str = ""
    """Changes with the file and with how it is read. While it is the same, reading is skipped."""
    shards: list[int] = field(default_factory=list)
    """The shards that were made from it: one, and another for each time that it grew."""
    copy_of: list[int] = field(default_factory=list)
    """The shards that already held the rest of its rows."""


DELIVERIES = Table("deliveries", str, Delivery)  # by path or URL
