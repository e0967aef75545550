"""How a store of an older format is brought up to date.

Most changes to the format need no migration. A new table needs none, and nor does a new field
with a default, even one that differs for older data (see the codec). For anything else, add a
function here. Reading applies it in memory, and the next commit stores its change. It works on
plain JSON, since the record types move on and it must not.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from lifestream_storage.format import documents
from lifestream_storage.format.catalogue import Catalogue, Change, Json, combine

Migration = Callable[[Mapping[str, Mapping[str, Json]]], Change]


def _deliveries(tables: Mapping[str, Mapping[str, Json]]) -> Change:
    """In format 1, a path's last delivery is its newest shard."""
    found: dict[str, Json | None] = {
        shard["source"]: {
            "contents": shard["contents"],
            "rows": 0 if shard["forgotten"] else shard["rows"],
            "dropped": shard["dropped"],
            "fingerprint": shard["fingerprint"],
            "shards": [int(number)],
        }
        for number, shard in tables.get("shards", {}).items()
        if shard["source"]
    }
    return {"deliveries": found}


MIGRATIONS: list[tuple[int, Migration]] = [(2, _deliveries)]
"""In order, each with the format that it leads to. It is given the tables, and gives a change."""


def migrated(catalogue: Catalogue) -> tuple[Catalogue, Change]:
    """The catalogue in today's format, and the change that took it there."""
    change: Change = {}
    for target, migration in MIGRATIONS:
        if catalogue.version and catalogue.format < target <= documents.FORMAT:
            step = migration(catalogue.tables)
            change = combine(change, step)
            catalogue = replace(catalogue, tables=catalogue.after(step).tables, _parsed={})
    return catalogue, change
