"""Rows of text cells, which become numbers only when they are asked for as such."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import DTypeLike, NDArray

from lifestream_storage.errors import InputError
from lifestream_storage.reading.formats.text_numbers import (
    MISSING,
    CellError,
    NumberParser,
    is_number,
)
from lifestream_storage.reading.messages import quote, refusal
from lifestream_storage.reading.source import Block, Field


class TextBlock(Block):
    def __init__(
        self,
        label: str,
        parser: NumberParser,
        start: int,
        cells: pa.Table,
        lines: NDArray[np.int64],
    ) -> None:
        super().__init__(label, start, len(lines))
        self._parser, self._cells, self._lines = parser, cells, lines
        self.numerals = cells
        """The cells as they are parsed, if that is not as they are shown."""

    def where(self, row: int) -> str:
        return f"{self.label}, row {self.start + row + 1} (line {self._lines[row]})"

    def _take(self, fields: Sequence[Field], table: pa.Table) -> pa.Array:
        """The trimmed cells of these fields, one field after another."""
        chunks = [chunk for field in fields for chunk in table[field.position].chunks]
        cells = pa.concat_arrays(chunks)
        # Most files have no space to trim. As int8, each byte of one is at most 32.
        is_trim = np.frombuffer(cells.buffers()[-1] or b"", np.int8).min(initial=33) > 32
        return cells if is_trim else pc.utf8_trim_whitespace(cells)

    def values(self, field: Field) -> pa.Array:
        if field.width:
            return pa.FixedSizeListArray.from_arrays(self._lists(field).ravel(), field.width)
        return self._take([field], self._cells)

    def numbers(self, fields: Sequence[Field], dtype: DTypeLike) -> NDArray[Any]:
        parts: list[NDArray[Any]] = []
        for are_lists, group in groupby(fields, lambda field: bool(field.width)):
            some = list(group)
            parts += map(self._lists, some) if are_lists else [self._scalars(some)]
        out = np.empty((self.rows, sum(part.shape[1] for part in parts)), dtype)
        return np.concatenate(parts, axis=1, out=out)

    def _lists(self, field: Field) -> NDArray[np.float64]:
        """Cells such as `[1, 2]`, as Python and JSON write them, or `[1 2]`, as NumPy does."""
        cells = self._take([field], self._cells)
        missing = pc.is_in(pc.utf8_lower(cells), pa.array([*MISSING, "[]"]))
        rows = np.flatnonzero(~missing.to_numpy(zero_copy_only=False))
        inner = pc.utf8_trim(pc.replace_substring(cells.take(rows), ",", " "), "[] \n")
        lists = pc.ascii_split_whitespace(inner)
        lengths, width = pc.list_value_length(lists).to_numpy(), field.width or 1
        out = np.full((self.rows, width), np.nan)
        try:
            if (ragged := np.flatnonzero(lengths != width)).size:
                raise CellError(int(ragged[0]) * width, "")
            out[rows] = (
                NumberParser(".", expects_point=True).parse(lists.flatten()).reshape(-1, width)
            )
        except CellError as error:
            row = rows[error.index // width]
            raise InputError(
                f"{self.where(row)}: column {quote(field.name)} holds {quote(cells[row].as_py())}, "
                f"which is not a list of {width} numbers. Write every list out in full, with no ..."
            ) from None
        return out

    def _scalars(self, fields: Sequence[Field]) -> NDArray[np.float64]:
        cells = self._take(fields, self.numerals)
        try:
            return self._parser.parse(cells).reshape(-1, self.rows).T
        except CellError as error:
            j, row = divmod(error.index, self.rows)
            problem = str(error)
            if len(fields) > 1 and not any(map(is_number, cells[row :: self.rows].to_pylist())):
                problem = (
                    "is not a number, nor is the rest of the row. If it is a second header or a "
                    "row of units, delete it: the table needs one header line."
                )
            cell = f"column {quote(fields[j].name)} holds {quote(cells[error.index].as_py())}"
            raise refusal(f"{self.where(row)}: {cell}, which ", problem) from None
