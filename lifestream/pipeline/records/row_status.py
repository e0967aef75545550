"""Where rows stand: learned by a model, checked against it, drifted, or new.

The unit is one state's rows in one shard. Everything here comes from the catalogue alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from lifestream_storage.errors import ConflictError
from lifestream_storage.format.catalogue import Catalogue, Change, Record

Selection: TypeAlias = dict[str, list[int]]
"""For each state, the numbers of some shards that hold it, ascending."""


def everything(catalogue: Catalogue) -> Selection:
    found: Selection = {}
    for number, shard in catalogue["shards"].items():
        for state in shard["states"]:
            found.setdefault(state, []).append(int(number))
    return found


def count_rows(catalogue: Catalogue, state: str, shards: Iterable[int]) -> int:
    return sum(catalogue["shards"][str(number)]["states"][state] for number in shards)


def without(rows: Mapping[str, Sequence[int]], others: Mapping[str, Sequence[int]]) -> Selection:
    left = {}
    for state, shards in rows.items():
        gone = set(others.get(state, ()))
        if kept := [number for number in shards if number not in gone]:
            left[state] = kept
    return left


def current_model(catalogue: Catalogue) -> int | None:
    return catalogue["settings"].get("current", {}).get("model")


def learned(catalogue: Catalogue, model: int) -> Selection:
    """What remains in the store of the rows that a model learned from."""
    record = catalogue["models"][str(model)]
    return _considered(catalogue, record, record["states"])


def unlearned(catalogue: Catalogue, model: int) -> Selection:
    """The rows to check against a model. Those too old for its window are not among them."""
    record = catalogue["models"][str(model)]
    states = None if record["window"] else record["states"]
    return without(everything(catalogue), _considered(catalogue, record, states))


def _considered(catalogue: Catalogue, model: Record, states: list[str] | None) -> Selection:
    found: Selection = {}
    named = None if states is None else set(states)
    for number, shard in catalogue["shards"].items():
        if shard["arrival"] <= model["version"]:
            for state in shard["states"]:
                if named is None or state in named:
                    found.setdefault(state, []).append(int(number))
    return without(found, model["left_out"]) if model["left_out"] else found


def unchecked(catalogue: Catalogue, model: int) -> Selection:
    """The rows that the model has neither learned from nor given a verdict on."""
    windows = catalogue["windows"].items()
    checked = {state: window["checked"] for state, window in windows if window["model"] == model}
    return without(unlearned(catalogue, model), checked)


def held(catalogue: Catalogue) -> Selection:
    """What a fit leaves out: rows that drifted, and what their state has sent unchecked since."""
    drifted = {s: window for s, window in catalogue["windows"].items() if window["drifted"]}
    rows, found = everything(catalogue) if drifted else {}, {}
    for state, window in drifted.items():
        bad, last = set(window["drifted"]), max(window["checked"] + window["drifted"])
        ongoing = last in bad
        if shards := [n for n in rows.get(state, ()) if n in bad or (ongoing and n > last)]:
            found[state] = shards
    return found


def record_verdicts(
    catalogue: Catalogue,
    model: int,
    check: int,
    floor: float | None,
    verdicts: Iterable[tuple[str, Sequence[int], str]],
) -> Change:
    """The change that notes, in turn, verdicts on windows of a state's shards.

    Rows that were too few stay unchecked, and so join the state's next window.
    """
    windows: dict[str, Record | None] = {}
    for state, shards, verdict in verdicts:
        if verdict == "too_few_rows":
            continue
        stored = catalogue["windows"].get(state, {"model": model, "checked": [], "drifted": []})
        before = windows.get(state) or stored
        checked = before["checked"] if before["model"] == model else []
        drifted = set(before["drifted"])
        # A later model may have learned a fault like theirs, so it cannot release drifted rows.
        may_release = floor is not None or (stored["model"] or 0) >= model
        if verdict == "drift":
            drifted.update(shards)
        elif may_release:
            drifted.difference_update(shards)
        windows[state] = {
            "model": model,
            "checked": sorted({*checked, *shards}),
            "latest": sorted(shards),
            "drifted": sorted(drifted),
            "check": check,
            "floor": floor,
        }
    return {"windows": windows}


def release(catalogue: Catalogue, rows: Mapping[str, Sequence[int]]) -> Change:
    """The change that forgets the verdicts on these rows, once they are learned or gone."""
    windows: dict[str, Record | None] = {}
    for state in rows.keys() & catalogue["windows"].keys():
        before, gone = catalogue["windows"][state], set(rows[state])
        after = {
            k: [n for n in before[k] if n not in gone] for k in ("checked", "latest", "drifted")
        }
        windows[state] = before | after if any(after.values()) else None
    return {"windows": windows}


def require_unchanged(before: Catalogue, now: Catalogue, shards: Iterable[int]) -> None:
    """For `Repository.commit`: refuse a result whose rows have since been removed or retagged."""
    if before["shards"] is now["shards"]:
        return
    for key in map(str, shards):
        if now["shards"].get(key, {}).get("folders") != before["shards"][key]["folders"]:
            raise ConflictError(f"Shard {key} was changed by another process meanwhile.")


def require_no_new_drift(before: Catalogue, now: Catalogue, rows: Selection) -> None:
    """For `Repository.commit`: refuse a model of rows that a check has meanwhile found to drift."""
    if before["windows"] is not now["windows"]:
        newly = without(held(now), held(before))
        if without(rows, newly) != rows:
            raise ConflictError("A check found drift in the learning rows meanwhile.")
