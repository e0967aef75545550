"""Assigning a table's columns to their roles, and aligning them to a store's features."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from lifestream_storage.errors import InputError
from lifestream_storage.limits import check_features
from lifestream_storage.messages import Message, Option, joined
from lifestream_storage.reading.columns import Column, ColumnIndex
from lifestream_storage.reading.messages import EXCLUDE, excluding, listing, names, quote, refusal
from lifestream_storage.reading.source import Field, Source
from lifestream_storage.roles import Roles

_UNNAMED = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__|")
_ROLES = joined(", ", map(Option, ["state_column", "time_column", "sequence_column", "target"]))


@dataclass(frozen=True)
class Assignment:
    """The columns that fill each role."""

    features: list[Column]
    feature_names: tuple[str, ...]
    state: Column | None
    target: list[Column]
    time: Column | None
    sequence: Column | None


def assign(index: ColumnIndex, roles: Roles, also_used: Sequence[str], strict: bool) -> Assignment:
    """Resolve `roles`. Columns in `also_used` are expected, but are features only if listed.

    Unless `strict`, columns that have no role are left out rather than refused.
    """
    label = index.source.label
    first = roles.features is None
    state = index.require_one(roles.state_column, "state_column")
    time = index.require_one(roles.time_column, "time_column")
    sequence = index.require_one(roles.sequence_column, "sequence_column")
    target = []
    if first or any(map(index.find, roles.target)):
        target = [c for name in roles.target for c in index.require(name, "target")]
    taken = {c for c in (state, time, sequence, *target) if c is not None}
    for name in roles.exclude:
        taken.update(index.require(name, "exclude") if first else index.find(name))
    expected = taken.union(*map(index.find, also_used))

    free = [c for c in index.columns if c not in expected]
    if roles.features is None:
        features = _without_indexes(index.source, free)
        feature_names = tuple(column.name for column in features)
    else:
        features = _align(index, roles.features, free, strict)
        feature_names = roles.features
        if clash := [c.name for c in features if c in taken]:
            raise InputError(
                f"{label}: the store has {names(clash)} among its features, which cannot be "
                "excluded or take another role. Start a new store to change the features."
            )
    count = sum((c.field.width or 1) if c.element is None else 1 for c in features)
    check_features(label, count)
    _require_numbers(label, features, first)
    if not features:
        raise refusal(f"{label} has no column left to be a feature. Check it, and ", EXCLUDE, ".")
    return Assignment(features, feature_names, state, target, time, sequence)


def _without_indexes(source: Source, columns: Sequence[Column]) -> list[Column]:
    indexes = {c: None for c in columns if c.field.is_index or _UNNAMED.fullmatch(c.name)}
    if indexes:
        left = names(list({column.field.name: None for column in indexes}))
        source.note(f"left out {left}: an index, annotation or unnamed column is not a feature.")
    return [column for column in columns if column not in indexes]


def _align(
    index: ColumnIndex, wanted: Sequence[str], free: Sequence[Column], strict: bool
) -> list[Column]:
    source = index.source
    found: dict[Column, str] = {}
    for name in wanted:
        match = index.find(name)
        # Of features `a` and `A`, a file that has only one must not supply both.
        if len(match) == 1 and (match[0] not in found or match[0].name == name):
            found[match[0]] = name
    extra = _without_indexes(source, [column for column in free if column not in found])
    present = set(found.values())
    missing = [name for name in wanted if name not in present]
    if missing and source.is_bare:
        unnamed = [c for c in free if not c.field.is_index]
        if len(unnamed) == len(wanted):
            return unnamed
        raise InputError(
            f"{source.label} has {len(unnamed):,} columns, and the store has {len(wanted):,} "
            f"features ({names(wanted)}). Columns without names are matched by position, so "
            "give exactly those, in that order."
        )
    fields = {column.field for column in found}
    if not missing and (surplus := [c for c in extra if source.is_bare or c.field in fields]):
        # Unlike a named column, these suggest another embedding, which must not be cut to fit.
        raise InputError(
            f"{source.label} has {len(found) + len(surplus):,} values in each row, and the store "
            f"has {len(wanted):,} features. Check that it comes from the same source or model; "
            f"the added ones are {names([column.name for column in surplus])}."
        )
    added = [column.name for column in extra]
    if missing or (added and strict):
        problems, remedies = [], []
        if missing:
            problems.append(f"lacks the store's features {names(missing)}")
            remedies.append("Add or rename the missing columns, or start a new store.")
        if added:
            problems.append(f"has columns that the store does not: {names(added)}")
            remedies.append(Message("Leave added columns out with ", excluding(added)))
        raise refusal(f"{source.label} {', and '.join(problems)}. ", joined(" ", remedies))
    if added:
        source.note(f"ignored {names(added)}, not among the features.")
    return list(found)


def _content(field: Field) -> str:
    if field.example:
        return f"text such as {quote(field.example)}"
    return {"text": "text", "time": "dates"}.get(field.kind, "another type")


def _require_numbers(label: str, columns: Sequence[Column], first: bool) -> None:
    fields = list({c.field: None for c in columns if not c.field.is_numeric})
    if not fields:
        return
    described = listing([f"{quote(field.name)} ({_content(field)})" for field in fields])
    problem = f"{label}: features must be numbers, unlike {described}. "
    if not first:
        raise refusal(problem, "Write them as plain numbers, with no units.")
    remedy = "Give such a column a role (", _ROLES, "), or leave it out with "
    raise refusal(problem, *remedy, excluding([field.name for field in fields]))
