"""Whose a damaged file is, and what the user can do about it."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import NamedTuple

from lifestream_storage.errors import DamagedStoreError
from lifestream_storage.format.catalogue import Catalogue, Record

_REPAIR = "`lifestream verify --repair`"


class Owner(NamedTuple):
    """The record that holds a folder, and the folder's role in it."""

    table: str
    key: str
    role: str

    @property
    def is_source(self) -> bool:
        """Whether the folder came from the user's files, and so cannot be recomputed."""
        return self.table == "shards" and self.role != "tags"


def owners(catalogue: Catalogue) -> dict[str, Owner]:
    return {
        path: Owner(table, key, role)
        for table, records in catalogue.tables.items()
        for key, record in records.items()
        for role, path in record.get("folders", {}).items()
    }


def explained(catalogue: Catalogue, owner: Owner, key: str, problem: str) -> DamagedStoreError:
    record = catalogue[owner.table][owner.key]
    if owner.table == "shards":
        name = f"shard {owner.key}" + (f" ({record['source']})" if record["source"] else "")
        if owner.is_source:
            return DamagedStoreError(key, problem, name, _for_shard(catalogue["shards"], owner.key))
        remedy = f"{_REPAIR} drops these tags, and `lifestream hmm tag` assigns them again."
        return DamagedStoreError(key, problem, f"the tags of {name}", remedy)
    if owner.table == "moments":
        first, *others = record["shards"]
        more = f" and {len(others):,} more" if others else ""
        name = f"the moments of state {record['state']!r} in shard {first}{more}"
        remedy = f"{_REPAIR} drops them, and they are computed again when needed."
    elif owner.table == "models":
        name = f"model {owner.key}"
        remedy = f"`lifestream fit` learns a new model, and {_REPAIR} writes this one off."
    else:
        name = f"record {owner.key!r} of the table {owner.table!r}"
        remedy = f"{_REPAIR} drops it. Then repeat the command that made it."
    return DamagedStoreError(key, problem, name, remedy)


def _for_shard(shards: Mapping[str, Record], key: str) -> str:
    source, forget = shards[key]["source"], f"`lifestream forget STORE --shard {key}`"
    # After --add, one path stands for several shards, and --replace would take them all.
    if source is None or sum(other["source"] == source for other in shards.values()) > 1:
        remedy = f"Remove it with {forget}, and ingest its rows again."
    else:
        remedy = (
            f"Store it afresh with `lifestream ingest STORE {shlex.quote(source)} --replace` and "
            f"the options that it first had, or remove it with {forget}."
        )
    if forgotten := shards[key]["forgotten"]:
        remedy += f" Afterwards, forget {', '.join(map(repr, forgotten))} again."
    return remedy
