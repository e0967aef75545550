"""A table's columns, and finding them by the names that users give."""

from __future__ import annotations

import difflib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lifestream_storage.errors import InputError
from lifestream_storage.limits import MAX_FEATURES
from lifestream_storage.messages import Message, Option
from lifestream_storage.reading.formats.arrow import plain
from lifestream_storage.reading.messages import names, quote, refusal
from lifestream_storage.reading.source import Block, Field, Source
from lifestream_storage.roles import loose, matching

_REPEATED = "state_column", "target", "include", "exclude", "categorical", "keep"
"""The options that take several columns."""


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
    """Reads some numeric columns of each block as one array, with NaN for the `missing` ones."""

    def __init__(
        self, columns: Sequence[Column], dtype: Any = None, missing: Sequence[float] = ()
    ) -> None:
        self.columns, self._missing = list(columns), missing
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
        with np.errstate(over="ignore"):
            for code in self._missing:  # A float32 column holds the code rounded, even if widened.
                numbers[(numbers == code) | (numbers == np.float32(code))] = np.nan
        return numbers if self._order is None else numbers.take(self._order, axis=1)


class ColumnIndex:
    """A table's columns by name. An exact name wins over one that differs in case or spaces.

    A `key=value` folder can be named like a column that the file lacks, but is never a feature.
    """

    def __init__(
        self, source: Source, folders: Mapping[str, str], exclude: Sequence[str] = ()
    ) -> None:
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
                elements = field.elements or [f"{stem}{i}" for i in range(field.width)]
                group = [Column(name, field, i) for i, name in enumerate(elements)]
                repeats.update(column.name for column in group)
                self._exact[field.name] = group
            self.columns += group
        repeated = [name for name, count in repeats.items() if count > 1]
        unused = {name for pattern in exclude for name in matching(pattern, repeated)}
        self.columns = [column for column in self.columns if column.name not in unused]
        if repeated := [name for name in repeated if name not in unused]:
            raise InputError(
                f"{source.label} has more than one column named {names(repeated)}. Give each "
                "column its own name."
            )
        self._exact.update((column.name, [column]) for column in self.columns)
        self._exact.update((f.name, [Column(f.name, f)]) for f in source.fields if f.name in unused)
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

    def select(self, patterns: Sequence[str], option: str | None = None) -> set[Column]:
        """The columns that these names or patterns mean. With `option`, each must mean some."""
        selected: set[Column] = set()
        for pattern in patterns:
            matches = self.find(pattern) or [
                column for name in matching(pattern, self._exact) for column in self._exact[name]
            ]
            if option and not matches and not matching(pattern, self.source.skipped):
                self.require(pattern, option)
            selected.update(matches)
        return selected

    def require(self, name: str, option: str) -> list[Column]:
        """Like `find`, but an absent name is an error that blames this option."""
        if columns := self.find(name):
            return columns
        close = difflib.get_close_matches(loose(name), list(self._loose)[:10_000])
        hint: str
        if option in _REPEATED and all(map(self.find, parts := name.split(","))):
            hint = Message("To name several, pass ", Option(option, tuple(parts)), ".")
        elif near := [real for key in close for real in self._loose[key]]:
            hint = f"Did you mean {' or '.join(map(quote, near))}?"
        else:
            hint = f"Its columns are {names([column.name for column in self.columns])}."
        if self.source.is_bare:
            hint += " It has no column names of its own."
        if option == "state_column":
            ways = Option("state"), " or ", Option("state_from", "filename")
            hint = Message(hint, " For a file that is all one state, pass ", *ways, ".")
            hint = Message(
                hint, " If a second file has the column, pass ", Option("roles_from"), "."
            )
        problem = f"{self.source.label} has no column {quote(name)} for "
        raise refusal(problem, Option(option), ". ", hint)

    def require_one(self, name: str | None, option: str) -> Column | None:
        if name is None:
            return None
        columns = self.require(name, option)
        if len(columns) > 1:
            problem = (
                f"{self.source.label}: {quote(name)} holds {len(columns)} values in each row. "
            )
            raise refusal(problem, Option(option), f" needs one, such as {quote(columns[0].name)}.")
        return columns[0]
