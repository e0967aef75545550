"""Assigning a table's columns to their roles, and aligning them to a store's features."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lifestream_storage.errors import InputError
from lifestream_storage.limits import check_features
from lifestream_storage.messages import Option
from lifestream_storage.reading import kinds
from lifestream_storage.reading.columns import Column, ColumnIndex
from lifestream_storage.reading.kinds import Use
from lifestream_storage.reading.messages import EXCLUDE, names, refusal
from lifestream_storage.reading.source import Field, Source
from lifestream_storage.roles import Roles, loose

_CATEGORICAL = Option("categorical")
UNNAMED = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__|")


@dataclass(frozen=True)
class Assignment:
    """The columns that fill each role."""

    features: dict[Column, Use]
    """In order. Each holds "numbers" or a "category", or is "empty"."""
    feature_names: tuple[str, ...]
    unusable: list[str]
    """Columns that were left out for what they hold."""
    state: list[Column]
    target: list[Column]
    time: Column | None
    sequence: Column | None
    key: Column | None
    unit: Column | None
    prediction: list[Column]

    @property
    def with_roles(self) -> list[Column]:
        single = self.time, self.sequence, self.key, self.unit
        return [*self.target, *self.state, *self.prediction, *filter(None, single)]


def assign(index: ColumnIndex, roles: Roles, also_used: Sequence[str]) -> Assignment:
    """Resolve `roles`. Columns in `also_used` are expected, but are features only if listed."""
    source, first = index.source, roles.features is None
    state = [c for name in roles.state_columns if (c := index.require_one(name, "state_column"))]
    time = index.require_one(roles.time_column, "time_column")
    sequence = index.require_one(roles.sequence_column, "sequence_column")
    unit = index.require_one(roles.unit_column, "unit_column")
    key, target, outputs = None, [], []
    if first or any(map(index.find, roles.prediction_column)):
        outputs = [
            c for n in roles.prediction_column for c in index.require(n, "prediction_column")
        ]
    if roles.key_column and (first or index.find(roles.key_column)):
        key = index.require_one(roles.key_column, "key_column")
    elif roles.key_column:
        source.note(f"lacks {names([roles.key_column])}, so its rows have no keys.")
    if first or any(map(index.find, roles.target)):
        target = [c for name in roles.target for c in index.require(name, "target")]
    taken = {c for c in (*state, time, sequence, key, unit, *target, *outputs) if c is not None}
    excluded = index.select(roles.exclude, "exclude" if first else None)
    expected = taken.union(excluded, *map(index.find, also_used))
    free = [c for c in index.columns if c not in expected]
    if roles.include:
        included = index.select(roles.include, "include" if first else None)
        free = [c for c in free if c in included]

    unusable: list[str] = []
    if roles.features is None:
        uses = _choose(index, roles, free)
        features = {c: use for c, use in uses.items() if use not in kinds.LEFT_OUT}
        feature_names = tuple(column.name for column in features)
        unusable = [column.name for column in uses if column not in features]
    else:
        feature_names = roles.features
        columns = _align(index, feature_names, free)
        taken.update(*map(index.find, roles.exclude))
        if clash := [c.name for c in columns if c in taken]:
            raise InputError(
                f"{source.label}: the store has {names(clash)} among its features, which cannot be "
                "excluded or take another role. Start a new store to change the features."
            )
        features = _as_before(source, roles, dict(zip(columns, feature_names, strict=True)))
    if not features and roles.features != ():
        said = f", as there are no numbers or categories in {names(unusable)}" if unusable else ""
        problem = f"{source.label} has no column left to be a feature{said}. Check it, and "
        raise refusal(problem, EXCLUDE, ".")
    parts = state, target, time, sequence, key, unit, outputs
    return Assignment(features, feature_names, unusable, *parts)


def as_stored(fields: Sequence[Field], roles: Roles) -> list[Field]:
    """The fields without the names of their values, where the store knows those by number.

    Formats 1 and 2 numbered the columns of a frame in `obsm`, and the labels of a `ClassLabel`.
    """
    features = set(roles.features or ())
    coded = *roles.state_columns, *roles.categorical, roles.sequence_column or ""
    numbered = set() if roles.label_names else set(map(loose, coded))

    def known(field: Field) -> Field:
        if field.classes and loose(field.name) in numbered:
            return replace(field, classes=tuple(map(str, range(len(field.classes)))))
        if field.elements and field.is_index and features:
            positions = (f"{field.name}_{i}" for i in range(len(field.elements)))
            if features.isdisjoint(field.elements) and not features.isdisjoint(positions):
                return replace(field, elements=None)
        return field

    return list(map(known, fields))


def roles_for_labels(index: ColumnIndex, roles: Roles) -> Roles | None:
    """The roles by which to read a table of labels alone. None for a table of rows.

    It has the target, a key or a time, and none of the features. Other columns, such as a
    reviewer's name, are passed over, unless so many hold numbers that they may be renamed features.
    """
    single = "key_column", "time_column", "sequence_column", "unit_column"
    lacking: dict[str, Any] = {r: None for r in single if not index.find(getattr(roles, r) or "")}
    if not (roles.target and all(map(index.find, roles.target))) or lacking.keys() >= {*single[:2]}:
        return None
    used = {c for name in roles.named for c in index.find(name)} | {
        *index.select(roles.exclude, None)
    }
    others = [
        c for c in index.columns if not (c in used or c.field.is_index or UNNAMED.fullmatch(c.name))
    ]
    numeric, features = sum(column.field.is_numeric for column in others), roles.features or ()
    if others and (2 * numeric >= len(features) or any(map(index.find, features))):
        return None
    timed = roles.state_from not in (None, "filename") and "time_column" not in lacking
    has_state = (
        roles.state or timed or (roles.state_columns and all(map(index.find, roles.state_columns)))
    )
    if not has_state or (roles.unit_column and "unit_column" in lacking):
        lacking |= dict.fromkeys(["state", "state_column", "state_from", "unit_column"])
    return replace(roles, features=(), prediction_column=(), **lacking)


def _choose(index: ColumnIndex, roles: Roles, free: Sequence[Column]) -> dict[Column, Use]:
    """The use of each column of a store's first table. One that is named outright is kept."""
    source = index.source
    named = {column for name in (*roles.include, *roles.categorical) for column in index.find(name)}
    columns = _without_indexes(source, free, named)
    count = sum((c.field.width or 1) if c.element is None else 1 for c in columns)
    check_features(source.label, count)
    marked = index.select(roles.categorical, "categorical")
    judged = kinds.judge(source, [column for column in columns if column not in marked])
    uses: dict[Column, Use] = {c: judged.get(c, "category") for c in columns}
    numeric = [c for c, use in uses.items() if use == "numbers" and c not in named]
    if len(counters := kinds.counters(source, numeric)) < len(uses):
        uses.update(dict.fromkeys(counters, "counter"))
    for use, what in kinds.LEFT_OUT.items():
        if left_out := tuple(column.name for column in uses if uses[column] == use):
            remedy = {
                "text": (" If one is a category, start a new store with ", _CATEGORICAL, "."),
                "counter": (
                    " To keep one, start a new store with ",
                    Option("include", ("*", left_out[0])),
                ),
            }
            source.note(f"left out {names(left_out)}, as {what}.", *remedy.get(use, ()))
    return uses


def _as_before(source: Source, roles: Roles, columns: dict[Column, str]) -> dict[Column, Use]:
    """Each feature keeps its kind. One that has been empty so far takes that of these values."""
    categorical, blank = set(roles.categorical), set(roles.blank)
    undecided = [
        column
        for column, name in columns.items()
        if name not in categorical and column.field.constant is None
        if name in blank or not column.field.is_numeric
    ]
    judged = kinds.judge(source, [c for c in undecided if columns[c] in blank])
    uses: dict[Column, Use] = {}
    for column, name in columns.items():
        if column.field.constant is not None:
            uses[column] = "empty"
        elif name in categorical:
            if name in roles.padded and column.field.is_numeric and not source.is_text:
                kinds.refuse_unpadded(source, column)
            uses[column] = "category"
        elif (use := judged.get(column, "numbers")) in kinds.LEFT_OUT:
            source.note(f"took {names([name])} as empty, as it holds {kinds.LEFT_OUT[use]}.")
            uses[column] = "empty"
        else:
            uses[column] = use
    for column in undecided:
        if column not in judged:
            kinds.require_empty(source, column)
            uses[column] = "empty"
    return uses


def _without_indexes(
    source: Source, columns: Sequence[Column], named: Collection[Column] = ()
) -> list[Column]:
    """The columns less indexes and unnamed ones, unless the user `named` them."""
    indexes = {
        c: None for c in columns if c.field.is_index or UNNAMED.fullmatch(c.name) if c not in named
    }
    if indexes:
        left = names(list({column.field.name: None for column in indexes}))
        source.note(f"left out {left}: an index, annotation or unnamed column is not a feature.")
    return [column for column in columns if column not in indexes]


def _align(index: ColumnIndex, wanted: Sequence[str], free: Sequence[Column]) -> list[Column]:
    """A column for each of the store's features. One that the table lacks holds only gaps."""
    source = index.source
    matched: dict[Column, str] = {}
    for name in wanted:
        match = index.find(name)
        # Of features `a` and `A`, a file that has only one must not supply both.
        if len(match) == 1 and (match[0] not in matched or match[0].name == name):
            matched[match[0]] = name
    extra = _without_indexes(source, [column for column in free if column not in matched])
    by_name = {name: column for column, name in matched.items()}
    missing = [name for name in wanted if name not in by_name]
    if missing and source.is_bare:
        unnamed = [c for c in free if not c.field.is_index]
        if len(unnamed) == len(wanted):
            return unnamed
        raise InputError(
            f"{source.label} has {len(unnamed):,} columns, and the store has {len(wanted):,} "
            f"features ({names(wanted)}). Columns without names are matched by position, so "
            "give exactly those, in that order."
        )
    # Unlike named columns, more or fewer values in a vector suggest another embedding.
    fields = {column.field for column in matched}
    fields = {field for field in fields if not field.elements}
    surplus = [c.name for c in extra if source.is_bare or c.field in fields]
    ends = {f"{field.name}_{field.width}" for field in fields if field.width}
    if surplus or ends.intersection(missing):
        which = "added" if surplus else "missing"
        raise InputError(
            f"{source.label} has {len(matched) + len(surplus):,} values in each row, and the store "
            f"has {len(wanted):,} features. Check that it comes from the same source or model; "
            f"the {which} ones are {names(surplus or missing)}."
        )
    added = [column.name for column in extra]
    if 2 * len(missing) > len(wanted):
        instead = f", and has {names(added)} instead" if added else ""
        raise InputError(
            f"{source.label} lacks most of the store's features, {names(missing)}{instead}. Add or "
            "rename the missing columns, or start a new store."
        )
    if missing:
        source.note(f"lacks {names(missing)}, taken as missing in every row.")
    if added:
        source.note(f"passed over {names(added)}, not among the store's features.")
    return [by_name.get(n) or Column(n, Field(n, -1, "number", constant="")) for n in wanted]
