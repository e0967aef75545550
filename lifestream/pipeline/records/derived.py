"""What must go, or be marked, when rows leave the store or change their states."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from lifestream.pipeline.records import hmm as hidden
from lifestream.pipeline.records import row_status
from lifestream_storage.format.catalogue import Catalogue, Change, Record, combine


def invalidated(catalogue: Catalogue, rows: Mapping[str, Sequence[int]], reason: str) -> Change:
    """For rows that leave the store: `regrouped`, and what was learned from their order too."""
    shards = {number for numbers in rows.values() for number in numbers}
    return combine(regrouped(catalogue, rows, reason), hidden.without_rows(catalogue, shards))


def regrouped(catalogue: Catalogue, rows: Mapping[str, Sequence[int]], reason: str) -> Change:
    """Drop the moments, samples and calibrations that hold these rows, and mark their models.

    `reason` completes "it learned from …".
    """
    gone = {state: set(shards) for state, shards in rows.items()}

    def touches(state: str, shards: Collection[int]) -> bool:
        return state in gone and not gone[state].isdisjoint(shards)

    basis = catalogue["settings"].get("basis")
    marked: dict[str, Record | None] = {
        key: record | {"stale": list(dict.fromkeys([*record["stale"], reason]))}
        for key, record in catalogue["models"].items()
        if any(touches(*pair) for pair in row_status.learned(catalogue, int(key)).items())
    }
    # A basis remembers the rows that it was found from, so the next fit finds a new one.
    old_basis = basis is not None and any(
        catalogue["shards"][str(n)]["arrival"] <= basis["version"]
        for ns in gone.values()
        for n in ns
    )
    pieces = catalogue["moments"].items()
    return combine(
        {
            "moments": {
                key: None for key, piece in pieces if touches(piece["state"], piece["shards"])
            }
        },
        {"models": marked},
        {"calibrations": {key: None for key in marked if key in catalogue["calibrations"]}},
        {"tallies": dict.fromkeys(catalogue["tallies"])},
        {"evaluations": dict.fromkeys(catalogue["evaluations"])},
        {"settings": {"basis": None}} if old_basis else {},
        row_status.release(catalogue, rows),
    )


def removed(catalogue: Catalogue, shards: Collection[int], reason: str) -> Change:
    """Take whole shards out of the store, with all that was derived from them."""
    rows: dict[str, list[int]] = {}
    for number in shards:
        for state in catalogue["shards"][str(number)]["states"]:
            rows.setdefault(state, []).append(number)
    dropped: Change = {"shards": dict.fromkeys(map(str, shards))}
    return combine(
        regrouped(catalogue, rows, reason), hidden.without_shards(catalogue, shards), dropped
    )
