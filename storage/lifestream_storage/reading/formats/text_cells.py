"""Cells of text, which become numbers only when they are asked for as such."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import DTypeLike, NDArray

from lifestream_storage.errors import InputError
from lifestream_storage.messages import Message, Option
from lifestream_storage.reading.messages import quote, refusal
from lifestream_storage.reading.source import Block, Field

MISSING = frozenset(
    {"", "na", "n/a", "<na>", "nan", "nat", "null", "none", "?", "-", ".", "\\n"}
    | {"#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
"""How tools write a missing number, in lower case."""
PADDED = re.compile(r"0[0-9]+")
"""A code such as 007, which is not the number 7."""

_EXPONENT = r"(e[+-]?[0-9]+)?"
_SPACES = "[ '’\u00a0\u202f]"
_ANY_NUMBER = re.compile(
    rf"[+\-−]?(([0-9]{{1,3}}(([.,]|{_SPACES})[0-9]{{3}})+|[0-9]+)([.,][0-9]*)?|[.,][0-9]+)"
    rf"{_EXPONENT}|[+-]?inf(inity)?",
    re.IGNORECASE,
)
_PLAIN = rf"^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+){_EXPONENT}|inf|infinity|nan)$"
_NAME_MARK = Message(Option("decimal", ","), " or ", Option("decimal", "."))


def is_number(cell: str) -> bool:
    """Whether a cell is a number under some decimal mark."""
    return _ANY_NUMBER.fullmatch(cell) is not None


class CellError(Exception):
    """The cell at `index` is no number. The message completes "holds X, which..."."""

    def __init__(self, index: int, *problem: str | Option) -> None:
        super().__init__(Message(*problem))
        self.index = index


def _match(cells: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def _either_way(cells: pa.Array, mark: str) -> NDArray[np.bool_]:
    """The cells, such as 1,234, in which `mark` could set off decimals or thousands."""
    return _match(cells, rf"^[+-]?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}$")


def _ambiguous(cells: NDArray[np.bool_], mark: str) -> CellError:
    problem = f"is ambiguous: the {mark!r} may set off decimals or thousands. "
    return CellError(int(cells.argmax()), problem, "Pass ", _NAME_MARK)


class NumberParser:
    """Reads one file's numbers. Unless it is given, the first block with a mark decides it."""

    def __init__(self, mark: str | None, *, expects_point: bool) -> None:
        self.mark = mark
        self._expects_point = expects_point
        self._given = mark is not None

    def parse(self, cells: pa.Array) -> NDArray[np.float64]:
        if self.mark is None:
            self._settle(cells)
        try:
            return self._parse_tidy(cells)
        except pa.ArrowInvalid:
            return self._parse_untidy(pc.replace_substring(pc.utf8_lower(cells), "−", "-"))

    def _parse_tidy(self, cells: pa.Array) -> NDArray[np.float64]:
        """Numbers as pandas and R write them, at a fraction of the cost of the patterns."""
        if self.mark == ",":
            # A point is no decimal mark here, so it must make the cast fail.
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.float64()).to_numpy()
        missing = pc.is_in(cells, pa.array(["", "NA"]))
        return pc.if_else(missing, "nan", cells).cast(pa.float64()).to_numpy()

    def _settle(self, cells: pa.Array) -> None:
        marked = cells.filter(_match(cells, "[.,][0-9]"))
        if self._expects_point:  # A sample will do, as a cell that disagrees is refused later.
            marked = marked[:: len(marked) // 20_000 + 1]
        points = _match(marked, r"^[^.]*\.[^.,]*$") & ~_either_way(marked, ".")
        commas = _match(marked, r"^[^,]*,[^.,]*$") & ~_either_way(marked, ",")
        if commas.sum() > points.sum():
            self.mark = ","
        elif len(marked):
            if (
                not (self._expects_point or points.any())
                and (unsure := _either_way(cells, ".")).any()
            ):
                raise _ambiguous(unsure, ".")
            self.mark = "."

    def _parse_untidy(self, cells: pa.Array) -> NDArray[np.float64]:
        mark = self.mark or "."
        other = "," if mark == "." else "."
        cells = pc.if_else(pc.is_in(cells, pa.array(MISSING)), "nan", cells)
        cells = pc.if_else(pc.equal(cells, "true"), "1", cells)
        cells = pc.if_else(pc.equal(cells, "false"), "0", cells)
        group = f"([{other}]|{_SPACES})"
        grouped = _match(cells, rf"^[+-]?[1-9][0-9]{{0,2}}({group}[0-9]{{3}})+([{mark}][0-9]*)?$")
        tidy = cells
        if grouped.any():
            if not self._given and (unsure := _either_way(cells, other)).any():
                raise _ambiguous(unsure, other)
            tidy = pc.if_else(grouped, pc.replace_substring_regex(cells, group, ""), cells)
        stray = pc.match_substring(tidy, other).to_numpy(zero_copy_only=False)
        if mark == ",":
            tidy = pc.replace_substring(tidy, ",", ".")
        if (bad := stray | ~_match(tidy, _PLAIN)).any():
            index = int(bad.argmax())
            if stray[index] and is_number(cells[index].as_py()):
                problem = f"is not a number when the decimal mark is {mark!r}. "
                raise CellError(index, problem, "Use one mark throughout, and pass ", _NAME_MARK)
            problem = "is not a number. Write it like -1.5, with no brackets or units, "
            others = "empty it, or pass ", Option("categorical"), " or ", Option("exclude")
            raise CellError(index, problem, *others, " for the column.")
        return tidy.cast(pa.float64()).to_numpy()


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
