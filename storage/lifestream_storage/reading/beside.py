"""A table whose roles' columns are in a second one, with the same rows in the same order."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from lifestream_storage.errors import InputError
from lifestream_storage.reading.formats.arrow import plain
from lifestream_storage.reading.labels import to_levels
from lifestream_storage.reading.messages import quote, reading
from lifestream_storage.reading.source import Block, Field, Source
from lifestream_storage.roles import loose

_Pieces = list[tuple[Block, slice]]


class Beside(Source):
    """The columns of both. Those of the second can take a role, but are never features."""

    def __init__(self, main: Source, second: Source) -> None:
        super().__init__(main.label)
        self._main, self._second = main, second
        self.notes, self.is_bare, self.is_text = main.notes, main.is_bare, main.is_text
        self.skipped = main.skipped
        own = {loose(field.name): field for field in main.fields}
        self._theirs = {
            replace(field, is_index=True): field
            for field in second.fields
            if loose(field.name) not in own
        }
        self._shared = [
            (own[loose(field.name)], field)
            for field in second.fields
            if loose(field.name) in own and field.kind == own[loose(field.name)].kind == "text"
        ]
        self.fields = [*main.fields, *self._theirs]

    def check(self, fields: Sequence[Field]) -> None:
        self._main.check([field for field in fields if field not in self._theirs])

    def blocks(self, fields: Sequence[Field], rows: int) -> Generator[Block, None, None]:
        own = [f for f in fields if f not in self._theirs] + [a for a, _ in self._shared]
        theirs = [self._theirs[f] for f in fields if f in self._theirs]
        theirs += [b for _, b in self._shared]
        first = self._main.blocks(list(dict.fromkeys(own)) or self._main.fields[:1], rows)
        second = self._second.blocks(theirs or self._second.fields[:1], rows)
        with closing(first), closing(second):
            other, used = self._next(second), 0
            for block in first:
                pieces: _Pieces = []
                wanted = block.rows
                while wanted:
                    if other is None:
                        raise self._unequal("fewer")
                    taken = min(wanted, other.rows - used)
                    pieces.append((other, slice(used, used + taken)))
                    wanted, used = wanted - taken, used + taken
                    if used == other.rows:
                        other, used = self._next(second), 0
                self._compare(block, pieces)
                yield _Joined(block, pieces, self._theirs)
            if other is not None:
                raise self._unequal("more")

    def _next(self, blocks: Generator[Block, None, None]) -> Block | None:
        with reading(self._second.label):
            return next(blocks, None)

    def _unequal(self, how: str) -> InputError:
        return InputError(
            f"{self._second.label} has {how} rows than {self.label}. They need the same rows, in "
            "the same order, and each needs a header."
        )

    def _compare(self, block: Block, pieces: _Pieces) -> None:
        """Text columns that both have, such as an identifier, show whether the rows match."""
        for own, theirs in self._shared:
            both = map(to_levels, [block.values(own), _values(pieces, theirs)])
            a, b = (np.array([*found.names, ""], object)[found.codes] for found in both)
            if len(differing := np.flatnonzero(a != b)):
                row = int(differing[0])
                raise InputError(
                    f"{block.where(row)}: column {quote(own.name)} holds {quote(a[row])}, but "
                    f"{quote(b[row])} in {self._second.label}. Put their rows in the same order."
                )


def _values(pieces: _Pieces, field: Field) -> pa.Array:
    return pa.concat_arrays([plain(block.values(field))[rows] for block, rows in pieces])


class _Joined(Block):
    def __init__(self, main: Block, pieces: _Pieces, theirs: Mapping[Field, Field]) -> None:
        super().__init__(main.label, main.start, main.rows)
        self._main, self._pieces, self._theirs = main, pieces, theirs

    def where(self, row: int) -> str:
        return self._main.where(row)

    def values(self, field: Field) -> pa.Array:
        if field in self._theirs:
            return _values(self._pieces, self._theirs[field])
        return self._main.values(field)

    def numbers(self, fields: Sequence[Field], dtype: DTypeLike) -> NDArray[Any]:
        if self._theirs.keys().isdisjoint(fields):
            return self._main.numbers(fields, dtype)
        if len(fields) > 1:
            return np.hstack([self.numbers([field], dtype) for field in fields])
        own = [self._theirs[fields[0]]]
        return np.vstack([block.numbers(own, dtype)[rows] for block, rows in self._pieces])
