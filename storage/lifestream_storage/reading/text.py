"""CSV and TSV files. Cells stay text until their column's role says what they are."""

from __future__ import annotations

import csv
import gzip
import io
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from lifestream_storage.errors import InputError
from lifestream_storage.limits import MAX_FEATURES, check_features
from lifestream_storage.reading.cells import MISSING, CellError, NumberParser, is_number
from lifestream_storage.reading.files import File
from lifestream_storage.reading.layout import find_layout
from lifestream_storage.reading.messages import quote
from lifestream_storage.reading.source import Block, Field, Kind, Source

_BLOCK_CHARACTERS = 4 << 20
_SAMPLE_LINES = 200
_SETTLE_SECONDS = 1.0
_TOTALS = ("total", "totals", "grand total", "sum", "average")


class TextSource(Source):
    is_text = True

    def __init__(self, file: File, decimal: str | None) -> None:
        super().__init__(file.label)
        self._file = file
        self._parser = NumberParser(decimal)
        with self._open() as stream:
            lines = stream.readlines(1 << 20)[:_SAMPLE_LINES]
            if lines and (width := max(map(lines[0].count, ",;\t")) + 1) > MAX_FEATURES + 100:
                check_features(self.label, width)
            lines += islice(stream, max(0, 8 - len(lines)))
        if any("\0" in line for line in lines):
            raise InputError(
                f"{self.label} holds NUL bytes, so it is damaged or not UTF-8 text. Save it again "
                "as CSV in UTF-8."
            )
        self._layout = layout = find_layout(self.label, lines)
        self.notes += layout.notes
        self.is_bare = layout.names is None
        self.fields = []
        for j, name in enumerate(layout.names or [f"x{j}" for j in range(layout.width)]):
            cells = [row[j] for row in layout.sample if j < len(row)]
            if name or any(cells):
                kind, example = _kind(cells)
                self.fields.append(Field(name or f"Unnamed: {j}", j, kind, example=example))

    @contextmanager
    def _open(self) -> Iterator[TextIO]:
        with self._file.open(buffer_size=_BLOCK_CHARACTERS) as raw:
            data: Any = gzip.GzipFile(fileobj=raw) if self.label.lower().endswith(".gz") else raw
            try:
                with io.TextIOWrapper(data, encoding="utf-8-sig") as stream:
                    yield stream
            except UnicodeDecodeError as error:
                raise InputError(
                    f"{self.label} is not UTF-8 text. Save it again as CSV in UTF-8."
                ) from error

    def blocks(self, fields: Sequence[Field], rows: int) -> Generator[Block, None, None]:
        width, start = self._layout.width, 0
        ending: list[str] = []
        with self._open() as stream:
            done = sum(1 for _ in islice(stream, self._layout.skip))
            while lines := stream.readlines(_BLOCK_CHARACTERS):
                if not lines[-1].endswith("\n"):
                    self._let_writer_continue()
                records, numbers, count = self._split(lines, stream, done)
                done += count
                cells, numbers = self._rectangle(records, numbers)
                for first in range(0, len(numbers), rows):
                    piece = cells.slice(first * width, rows * width)
                    yield _TextBlock(self, start + first, piece, numbers[first : first + rows])
                start += len(numbers)
                ending = cells[-2 * width :].to_pylist() or ending
        last = ending[-width:]
        if word := next((c for c in last if c.lower() in _TOTALS and ending.count(c) == 1), None):
            self.note(
                f"the last row says {quote(word)}, and was read as data. If it sums up the other "
                "rows, delete it."
            )

    def _let_writer_continue(self) -> None:
        """A fresh file that ends in mid-line may be growing. Give that the time to show."""
        if self._file.path is not None:
            age = time.time() - self._file.path.stat().st_mtime
            time.sleep(min(_SETTLE_SECONDS, max(0.0, _SETTLE_SECONDS - age)))

    def _split(
        self, lines: list[str], rest: TextIO, done: int
    ) -> tuple[pa.Array, NDArray[np.int64], int]:
        """Rows as lists of cells, the line of each, and the number of lines used."""
        separator = self._layout.separator
        if not any('"' in line for line in lines):
            records = pc.split_pattern(pa.array(lines, pa.string()), separator)
            return records, done + 1 + np.arange(len(lines)), len(lines)
        # A quoted cell may run past the last of these lines, or lack its closing quote. The
        # line after the end of the file is swallowed only in that case.
        ended: list[bool] = []
        reader = csv.reader(
            chain(lines, rest, _mark_end(ended)), delimiter=separator, skipinitialspace=True
        )
        rows, numbers = [], []
        while (used := reader.line_num) < len(lines):
            try:
                rows.append(next(reader))
            except csv.Error:
                ended.append(True)
            if ended:
                raise InputError(
                    f"{self.label}, line {done + used + 1}: a quote opens and does not close. If "
                    "the file is cut short, export it again; otherwise close the quote."
                )
            numbers.append(done + used + 1)
        return pa.array(rows, pa.list_(pa.string())), np.array(numbers), used

    def _rectangle(
        self, records: pa.Array, lines: NDArray[np.int64]
    ) -> tuple[pa.Array, NDArray[np.int64]]:
        """Trimmed cells in row-major order, without blank rows or separators that end a row."""
        width = self._layout.width
        cells = pc.utf8_trim_whitespace(records.flatten())
        offsets = records.offsets.to_numpy()
        starts, counts = offsets[:-1], np.diff(offsets)
        filled = np.concatenate([[0], np.cumsum(pc.binary_length(cells).to_numpy())])
        keep = filled[offsets[1:]] > filled[starts]
        if keep.all() and (counts == width).all():
            return cells, lines
        needed = self.fields[-1].position + 1
        spills = filled[offsets[1:]] > filled[starts + np.minimum(counts, width)]
        if (ragged := np.flatnonzero(keep & ((counts < needed) | spills))).size:
            row = ragged[0]
            advice = (
                "Put quotes around cells that hold the separator, decimal commas included."
                if counts[row] > width
                else "If the file is cut short or still being written, run again when it is "
                "complete; otherwise complete or delete the line."
            )
            raise InputError(
                f"{self.label}, line {lines[row]}: expected {width} cells and found "
                f"{counts[row]}, starting with {quote(cells[starts[row]].as_py())}. {advice}"
            )
        within = np.minimum(np.arange(width), counts[keep, None] - 1)
        return cells.take((starts[keep, None] + within).ravel()), lines[keep]

    def parse(self, cells: pa.Array) -> NDArray[np.float64]:
        undecided = self._parser.mark is None
        values = self._parser.parse(cells)
        if undecided and self._parser.is_guess and self._layout.separator == ";":
            self.note(
                "took the points in numbers such as 1.234 as decimal points. If "
                "they set off thousands, pass --decimal ,"
            )
        return values


def _mark_end(ended: list[bool]) -> Iterator[str]:
    ended.append(True)
    yield ""


def _kind(cells: Sequence[str]) -> tuple[Kind, str | None]:
    """What most cells are, so that one bad cell is reported as such and not as a text column."""
    present = [cell for cell in cells if cell.lower() not in MISSING]
    if present and all(cell.lower() in ("true", "false") for cell in present):
        return "bool", None
    text = [cell for cell in present if not is_number(cell)]
    return ("text", text[0]) if 2 * len(text) > len(present) else ("number", None)


class _TextBlock(Block):
    def __init__(
        self, source: TextSource, start: int, cells: pa.Array, lines: NDArray[np.int64]
    ) -> None:
        super().__init__(source.label, start, len(lines))
        self._source, self._cells, self._lines = source, cells, lines
        self._width = len(cells) // len(lines)

    def where(self, row: int) -> str:
        return f"{self.label}, row {self.start + row + 1} (line {self._lines[row]})"

    def _take(self, fields: Sequence[Field]) -> pa.Array:
        positions = np.array([field.position for field in fields])
        return self._cells.take((np.arange(self.rows)[:, None] * self._width + positions).ravel())

    def values(self, field: Field) -> pa.Array:
        return self._take([field])

    def numbers(self, fields: Sequence[Field], dtype: DTypeLike) -> NDArray[Any]:
        cells = self._take(fields)
        try:
            return self._source.parse(cells).reshape(self.rows, -1).astype(dtype, copy=False)
        except CellError as error:
            row, j = divmod(error.index, len(fields))
            problem = str(error)
            whole_row = cells.slice(row * len(fields), len(fields)).to_pylist()
            if len(fields) > 1 and not any(map(is_number, whole_row)):
                problem = (
                    "is not a number, nor is the rest of the row. If it is a second header or a "
                    "row of units, delete it: the table needs one header line."
                )
            raise InputError(
                f"{self.where(row)}: column {quote(fields[j].name)} holds "
                f"{quote(cells[error.index].as_py())}, which {problem}"
            ) from None
