"""Excel workbooks. A sheet is read as its text would be, so that titles and totals are found."""

from __future__ import annotations

import csv
import io
import posixpath
import re
import zipfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import islice, product
from typing import IO, Any, TextIO
from xml.etree import ElementTree

from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from lifestream_storage.errors import InputError
from lifestream_storage.reading.files import File
from lifestream_storage.reading.formats.text import TextSource
from lifestream_storage.reading.formats.text_cells import TextBlock
from lifestream_storage.reading.messages import names, no_rows, quote
from lifestream_storage.reading.source import Field


class ExcelSource(TextSource):
    """The largest visible sheet."""

    separators = "\t"

    def __init__(self, location: str) -> None:
        with File(location).open() as stream:
            book = CalamineWorkbook.from_filelike(stream)
            opened = {
                sheet.name: book.get_sheet_by_name(sheet.name, load_merged_cells=True)
                for sheet in book.sheets_metadata
                if (sheet.typ, sheet.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
            }
            sheets = {n: rows for n, s in opened.items() if (rows := s.to_python(False))}
            if not sheets:
                raise no_rows(location)
            chosen = max(sheets, key=lambda name: sum(map(len, sheets[name])))
            self._uncomputed = _uncomputed(stream, chosen)
        self._cells: list[list[Any]] = sheets.pop(chosen)
        self._text = _as_text(self._cells)
        super().__init__(location)
        lines = islice(io.StringIO(self._text, newline=None), self._header.skip)
        self._first_row = sum(1 for _ in csv.reader(lines, delimiter="\t"))
        # A merged cell gives its value to all that it covers. Titles and headers are left alone.
        ranges = opened[chosen].merged_cell_ranges or ()
        if merged := [corners for corners in ranges if corners[0][0] >= self._first_row]:
            self._unmerge(merged)
            self._text = _as_text(self._cells)
            super().__init__(location)
        header = [cell for cell in self._header.names or () if cell]
        for name, other in sheets.items():
            if header and header in ([_shown(c).strip() for c in row if c] for row in other[:20]):
                raise InputError(
                    f"{location}: the sheets {quote(chosen)} and {quote(name)} have the same "
                    "columns, and only one can be read. Save each as its own file, or join them."
                )
        if sheets:
            self.note(f"read the sheet {quote(chosen)}, and not {names(list(sheets))}.")

    def _unmerge(self, ranges: Sequence[tuple[tuple[int, int], tuple[int, int]]]) -> None:
        cells = self._cells
        for (top, left), (bottom, right) in ranges:
            rows, columns = range(len(cells)), range(len(cells[0]))
            for i, j in product(rows[top : bottom + 1], columns[left : right + 1]):
                cells[i][j] = cells[top][left]

    @contextmanager
    def _open(self) -> Iterator[TextIO]:
        yield io.StringIO(self._text, newline=None)

    def blocks(self, fields: Sequence[Field], rows: int) -> Generator[TextBlock, None, None]:
        for field in fields:
            row, address = self._uncomputed.get(field.position, (-1, ""))
            if row >= self._first_row:
                raise InputError(
                    f"{self.label}, cell {address}: the formula in column {quote(field.name)} has "
                    "no stored value. Open the workbook in a spreadsheet program, and save it."
                )
        if self.decimal != ",":
            yield from super().blocks(fields, rows)
            return
        # The mark is that of numbers typed as text. Numeric cells get it too, but not as labels.
        twin = copy(self)
        twin._text = _as_text(self._cells, ",")
        both = super().blocks(fields, rows), TextSource.blocks(twin, fields, rows)
        for block, with_commas in zip(*both, strict=True):
            block.numerals = with_commas.numerals
            yield block


def _as_text(rows: Sequence[Sequence[object]], mark: str = ".") -> str:
    writer = csv.writer(text := io.StringIO(), delimiter="\t")
    writer.writerows([_shown(cell, mark) for cell in row] for row in rows)
    return text.getvalue()


def _shown(cell: object, mark: str = ".") -> str:
    """Excel has only floats, and shows the state 7.0 as 7."""
    return str(cell).removesuffix(".0").replace(".", mark) if isinstance(cell, float) else str(cell)


def _uncomputed(stream: IO[bytes], sheet: str) -> dict[int, tuple[int, str]]:
    """For each column with formulas that have no stored value, the last one's row and address.

    Libraries write such formulas, and calamine gives them as empty cells.
    """
    with zipfile.ZipFile(stream) as book:
        listed = ElementTree.fromstring(book.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        entry = next(entry for entry in listed if entry.get("name") == sheet)
        link = next(value for key, value in entry.items() if key.endswith("}id"))
        links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
        target = next(one.attrib["Target"] for one in links if one.get("Id") == link)
        xml = book.read(posixpath.join("/xl", target)[1:])
    cells = {}
    if re.search(rb"[<:]f[ >]", xml):
        for cell in ElementTree.fromstring(xml).iterfind(".//{*}c[{*}f]"):
            address = re.fullmatch(r"([A-Z]+)(\d+)", cell.get("r", ""))
            if address and not cell.findtext("{*}v") and cell.get("t") != "str":
                column = sum((ord(c) - 64) * 26**i for i, c in enumerate(address[1][::-1])) - 1
                cells[column] = int(address[2]) - 1, address[0]
    return cells
