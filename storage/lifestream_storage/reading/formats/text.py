"""CSV and TSV files. Cells stay text until their column's role says what they are."""

from __future__ import annotations

import csv
import gzip
import io
import re
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain, islice
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from lifestream_storage.errors import InputError
from lifestream_storage.limits import MAX_FEATURES, check_features
from lifestream_storage.reading.files import File
from lifestream_storage.reading.formats.text_cells import (
    MISSING,
    PADDED,
    NumberParser,
    TextBlock,
    is_number,
)
from lifestream_storage.reading.formats.text_header import find_header
from lifestream_storage.reading.messages import quote
from lifestream_storage.reading.source import Field, Kind, Source

_BLOCK_CHARACTERS = 4 << 20
_SAMPLE_LINES = 200
_SETTLE_SECONDS = 1.0
_TOTALS = ("total", "totals", "grand total", "sum", "average")

_Rows = tuple[pa.Table, NDArray[np.int64], int]
"""Cells as text, the line of the chunk on which each row starts, and the lines that were used."""


class TextSource(Source):
    is_text = True
    separators = "\t;|,"
    """A tie goes to the earlier, as a comma may be a decimal mark and the others may not."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._file = File(location)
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
        self._header = header = find_header(self.label, lines, self.separators)
        self.notes += header.notes
        self.is_bare = header.names is None
        self.fields = []
        for j, name in enumerate(header.names or [f"x{j}" for j in range(header.width)]):
            cells = [row[j] for row in header.sample if j < len(row)]
            if name or any(cells):
                kind, example, length = _kind(cells)
                name = name or f"Unnamed: {j}"
                self.fields.append(Field(name, j, kind, width=length, example=example))
        self._refuse_units()

    def _refuse_units(self) -> None:
        """A row of units may hold only dashes, which would pass for missing values."""
        first = next(iter(self._header.sample), [])
        if "-" in first and set(first) <= {"", "-"} and len(self.fields) > 1:
            raise InputError(
                f"{self.label}: the row under the header holds no value: "
                f"{quote(self._header.separator.join(first))}. It looks like a row of units, so "
                "delete it."
            )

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

    def blocks(self, fields: Sequence[Field], rows: int) -> Generator[TextBlock, None, None]:
        # pyarrow's cost for each column of a chunk would dominate if a wide one had few rows.
        size = min(max(_BLOCK_CHARACTERS, 1024 * self._header.width), 4 * _BLOCK_CHARACTERS)
        start, earlier = 0, ""
        with self._open() as stream:
            done = sum(1 for _ in islice(stream, self._header.skip))
            ahead = stream.readline()
            while ahead:
                text = "".join([ahead, stream.read(size), stream.readline()])
                if not text.endswith("\n"):
                    self._let_writer_continue()
                cells, lines, used = self._parse_regular(text) or self._parse(text, stream, done)
                lines, done = lines + done, done + used
                if not (ahead := stream.readline()) and len(lines):
                    self._refuse_totals(earlier + text, lines[-1])
                for first in range(0, len(lines), rows):
                    some = cells.slice(first, rows)
                    yield TextBlock(
                        self.label, self._parser, start + first, some, lines[first : first + rows]
                    )
                start, earlier = start + len(lines), text[-100_000:]

    def _refuse_totals(self, text: str, line: int) -> None:
        above, _, last = text.rstrip(f"{self._header.separator} \n").rpartition("\n")
        for cell in last.split(self._header.separator):
            word = cell.strip(' "')
            if above and word.lower() in _TOTALS and not re.search(rf"\b{word}\b", above):
                raise InputError(
                    f"{self.label}, line {line}: the last row looks like a row of totals: "
                    f"{quote(last)}. Delete it or, if it is data, move it up."
                )

    def _let_writer_continue(self) -> None:
        """A fresh file that ends in mid-line may be growing. Give that the time to show."""
        if self._file.path is not None:
            age = time.time() - self._file.path.stat().st_mtime
            time.sleep(min(_SETTLE_SECONDS, max(0.0, _SETTLE_SECONDS - age)))

    def _parse_regular(self, text: str) -> _Rows | None:
        """Parse with pyarrow, if every line is one whole row."""
        separator, data = self._header.separator, text.encode()
        if b'"' in data and (
            data.count(b'"') % 2 or f'{separator} "' in text or '\n "' in f"\n{text}"
        ):
            return None
        names = list(map(str, range(self._header.width)))
        with suppress(pa.ArrowInvalid):
            cells = pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=names
                ),
                pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
            count = np.count_nonzero(np.frombuffer(data, np.uint8)[:-1] == ord("\n")) + 1
            ends = [pc.utf8_trim_whitespace(cells[self.fields[j].position]) for j in (0, -1)]
            is_blank = pc.and_(*(pc.equal(end, "") for end in ends))
            if len(cells) == count and not pc.any(is_blank).as_py():
                return cells, np.arange(1, count + 1), int(count)
        return None

    def _parse(self, text: str, rest: TextIO, done: int) -> _Rows:
        """Parse with `csv`, which allows blank rows, spare separators and spaces before quotes."""
        lines, width = io.StringIO(text).readlines(), self._header.width
        # A quoted cell may run past these lines. If it runs to the NUL, its quote never closed.
        reader = csv.reader(
            chain(lines, rest, "\0"), delimiter=self._header.separator, skipinitialspace=True
        )
        rows, numbers = [], []
        while (line := reader.line_num + 1) <= len(lines):
            row = ["\0"]
            with suppress(csv.Error):
                row = next(reader)
            if row and row[-1].endswith("\0"):
                raise InputError(
                    f"{self.label}, line {done + line}: a quote opens and does not close. If "
                    "the file is cut short, export it again; otherwise close the quote."
                )
            if not any(map(str.strip, row)):
                continue
            if len(row) <= self.fields[-1].position or any(map(str.strip, row[width:])):
                advice = (
                    "Put quotes around cells that hold the separator, decimal commas included."
                    if len(row) > width
                    else "If the file is cut short or still being written, run again when it is "
                    "complete; otherwise complete or delete the line."
                )
                raise InputError(
                    f"{self.label}, line {done + line}: expected {width} cells and found "
                    f"{len(row)}, starting with {quote(row[0].strip())}. {advice}"
                )
            rows.append(row)
            numbers.append(line)
        columns = {str(j): pa.array(cells) for j, cells in enumerate(zip(*rows, strict=False))}
        return pa.table(columns), np.array(numbers, np.int64), reader.line_num

    @cached_property
    def _parser(self) -> NumberParser:
        return NumberParser(self.decimal, expects_point=self._header.separator != ";")


class SpacedTextSource(TextSource):
    """Text whose cells may also be set apart by runs of spaces."""

    separators = TextSource.separators + " "


def _kind(cells: Sequence[str]) -> tuple[Kind, str | None, int | None]:
    """What most cells are, so that one bad cell is reported as such and not as a text column.

    Also gives an example of text, and the length of a list such as `[1, 2]`.
    """
    present = [cell for cell in cells if cell.lower() not in MISSING]
    if not present:
        return "number", "", None
    if all(cell.lower() in ("true", "false") for cell in present):
        return "bool", None, None
    if present[0].startswith("[") and present[0].endswith("]"):
        values = present[0][1:-1].replace(",", " ").split()
        if len(values) > 1 and any(map(is_number, values)):
            return "number", None, len(values)
    # An accountant's (1.5) and 1.5- are numbers, which the parser will ask to have rewritten.
    text = [cell for cell in present if not (is_number(cell) or is_number(cell.strip("()-")))]
    example = next(chain(text, filter(PADDED.fullmatch, present)), None)
    return "text" if 2 * len(text) > len(present) else "number", example, None
