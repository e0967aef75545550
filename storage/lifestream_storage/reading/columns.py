"""Matching the roles' names to a table's columns."""

from __future__ import annotations

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lifestream_storage.errors import InputError
from lifestream_storage.limits import MAX_FEATURES, check_features
from lifestream_storage.reading.arrow import plain
from lifestream_storage.reading.messages import exclude_options, listing, names, quote
from lifestream_storage.reading.source import Block, Field, Source
from lifestream_storage.roles import Roles

_UNNAMED = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__|")


class Column(NamedTuple):
    """One value in each row: a scalar field, or an element of a vector field."""

    name: str
    field: Field
    element: int | None = None

    def values(self, block: Block) -> pa.Array:
        if self.field.constant is not None:
            return pa.repeat(self.field.constant, block.rows)
        values = block.values(self.field)
        return values if self.element is None else pc.list_element(plain(values), self.element)


class Matrix:
    """Reads some numeric columns of each block as one array."""

    def __init__(self, columns: Sequence[Column], dtype: Any = None) -> None:
        self.columns = list(columns)
        starts: dict[Field, int] = {}
        width = 0
        for column in columns:
            if column.field not in starts:
                starts[column.field] = width
                width += column.field.width or 1
        self._fields = list(starts)
        self.dtype = np.dtype(dtype or f"f{max(field.itemsize for field in starts)}")
        order = np.array([starts[column.field] + (column.element or 0) for column in columns])
        self._order = None if np.array_equal(order, np.arange(width)) else order

    def read(self, block: Block) -> NDArray[Any]:
        numbers = block.numbers(self._fields, self.dtype)
        return numbers if self._order is None else numbers.take(self._order, axis=1)


def loose(name: str) -> str:
    """A name without what people vary when they retype it."""
    return " ".join(name.split()).casefold()


class Catalogue:
    """A table's columns by name. An exact name wins over one that differs in case or spaces.

    A `key=value` folder can be named like a column that the file lacks, but is never a feature.
    """

    def __init__(self, source: Source, folders: Mapping[str, str]) -> None:
        self.source = source
        self.columns: list[Column] = []
        self._exact: dict[str, list[Column]] = {}
        repeats = Counter(field.name for field in source.fields)
        for field in source.fields:
            if field.width is None:
                name = "x0" if source.is_bare and field.name == "x" else field.name
                group = [Column(name, field)]
            elif field.width > MAX_FEATURES:  # It is refused or excluded, so spare the names.
                group = [Column(field.name, field)]
            else:
                stem = "x" if source.is_bare and field.name == "x" else f"{field.name}_"
                group = [Column(f"{stem}{i}", field, i) for i in range(field.width)]
                repeats.update(column.name for column in group)
                self._exact[field.name] = group
            self.columns += group
        if repeated := [name for name, count in repeats.items() if count > 1]:
            raise InputError(
                f"{source.label} has more than one column named {names(repeated)}. Give each "
                "column its own name."
            )
        self._exact.update((column.name, [column]) for column in self.columns)
        self._loose = defaultdict(list)
        for name in self._exact:
            self._loose[loose(name)].append(name)
        for key, value in folders.items():
            if loose(key) not in self._loose:
                self._exact[key] = [Column(key, Field(key, -1, "text", constant=value))]
                self._loose[loose(key)].append(key)

    def find(self, name: str) -> list[Column]:
        """The columns that a name means: several for a vector, and none if it is absent."""
        if name in self._exact:
            return self._exact[name]
        alike = self._loose.get(loose(name), [])
        return self._exact[alike[0]] if len(alike) == 1 else []

    def require(self, name: str, option: str) -> list[Column]:
        if found := self.find(name):
            return found
        close = difflib.get_close_matches(loose(name), list(self._loose)[:10_000])
        if near := [real for key in close for real in self._loose[key]]:
            hint = f"Did you mean {' or '.join(map(quote, near))}?"
        else:
            hint = f"Its columns are {names([column.name for column in self.columns])}."
        if self.source.is_bare:
            hint += " It has no column names of its own."
        if option == "--state-column":
            hint += " For a file that is all one state, pass --state or --state-from filename."
        raise InputError(f"{self.source.label} has no column {quote(name)} for {option}. {hint}")

    def require_one(self, name: str | None, option: str) -> Column | None:
        if name is None:
            return None
        found = self.require(name, option)
        if len(found) > 1:
            raise InputError(
                f"{self.source.label}: {quote(name)} holds {len(found)} values in each row, and "
                f"{option} needs one. Name one of them, such as {quote(found[0].name)}."
            )
        return found[0]


@dataclass(frozen=True)
class Plan:
    """The columns that fill each role."""

    features: list[Column]
    feature_names: tuple[str, ...]
    state: Column | None
    target: list[Column]
    time: Column | None
    sequence: Column | None


def make_plan(catalogue: Catalogue, roles: Roles, also_used: Sequence[str], strict: bool) -> Plan:
    """Resolve `roles`. Columns in `also_used` are expected, but are features only if listed.

    Unless `strict`, columns that have no role are left out rather than refused.
    """
    label = catalogue.source.label
    first = roles.features is None
    state = catalogue.require_one(roles.state_column, "--state-column")
    time = catalogue.require_one(roles.time_column, "--time-column")
    sequence = catalogue.require_one(roles.sequence_column, "--sequence-column")
    target = []
    if first or any(map(catalogue.find, roles.target)):
        target = [c for name in roles.target for c in catalogue.require(name, "--target")]
    taken = {c for c in (state, time, sequence, *target) if c is not None}
    for name in roles.exclude:
        taken.update(catalogue.require(name, "--exclude") if first else catalogue.find(name))
    expected = taken.union(*map(catalogue.find, also_used))

    free = [c for c in catalogue.columns if c not in expected]
    if roles.features is None:
        features = _without_indexes(catalogue.source, free)
        feature_names = tuple(column.name for column in features)
    else:
        features = _align(catalogue, roles.features, free, strict)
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
        raise InputError(
            f"{label} has no column left to be a feature. Check the file, and --exclude."
        )
    return Plan(features, feature_names, state, target, time, sequence)


def _without_indexes(source: Source, columns: Sequence[Column]) -> list[Column]:
    indexes = {c: None for c in columns if c.field.is_index or _UNNAMED.fullmatch(c.name)}
    if indexes:
        source.note(
            f"left out {names([column.name for column in indexes])}, as an index "
            "or a column with no name is not taken as a feature."
        )
    return [column for column in columns if column not in indexes]


def _align(
    catalogue: Catalogue, wanted: Sequence[str], free: Sequence[Column], strict: bool
) -> list[Column]:
    source = catalogue.source
    found: dict[Column, str] = {}
    for name in wanted:
        match = catalogue.find(name)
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
            remedies.append(f"Leave added columns out with {exclude_options(added)}")
        raise InputError(f"{source.label} {', and '.join(problems)}. {' '.join(remedies)}")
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
    if not first:
        raise InputError(
            f"{label}: features must be numbers, unlike {described}. "
            "Write them as plain numbers, with no units."
        )
    raise InputError(
        f"{label}: features must be numbers, unlike {described}. Give such a column a role "
        "(--state-column, --time-column, --sequence-column or --target), or leave it out with "
        f"{exclude_options([field.name for field in fields])}"
    )
