"""Excel workbooks. A sheet is read as its text would be, so that titles and totals are found."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from lifestream_storage.errors import InputError
from lifestream_storage.reading.files import File
from lifestream_storage.reading.formats.text import TextSource
from lifestream_storage.reading.messages import names, no_rows, quote


class ExcelSource(TextSource):
    """The largest visible sheet."""

    separators = "\t"

    def __init__(self, location: str) -> None:
        with File(location).open() as stream:
            book = CalamineWorkbook.from_filelike(stream)
            sheets = {
                sheet.name: book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
                for sheet in book.sheets_metadata
                if (sheet.typ, sheet.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
            }
        sheets = {name: rows for name, rows in sheets.items() if rows}
        if not sheets:
            raise no_rows(location)
        chosen = max(sheets, key=lambda name: sum(map(len, sheets[name])))
        rows = sheets.pop(chosen)
        csv.writer(text := io.StringIO(), delimiter="\t").writerows(map(_cells, rows))
        self._text = text.getvalue()
        super().__init__(location)
        header = [cell for cell in self._header.names or () if cell]
        for name, other in sheets.items():
            if header and header in ([c.strip() for c in _cells(row) if c] for row in other[:20]):
                raise InputError(
                    f"{location}: the sheets {quote(chosen)} and {quote(name)} have the same "
                    "columns, and only one can be read. Save each as its own file, or join them."
                )
        if sheets:
            self.note(f"read the sheet {quote(chosen)}, and not {names(list(sheets))}.")

    @contextmanager
    def _open(self) -> Iterator[TextIO]:
        yield io.StringIO(self._text, newline=None)


def _cells(row: Sequence[object]) -> list[str]:
    """Excel has only floats, and shows the state 7.0 as 7."""
    return [str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in row]
