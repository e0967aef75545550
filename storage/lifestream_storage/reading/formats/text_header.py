"""Where the table lies in a text file: its separator, its header and its first row.

Neither `csv.Sniffer` nor DuckDB's sniffer finds these under titles and among blank rows.
"""

from __future__ import annotations

import csv
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from lifestream_storage.errors import InputError
from lifestream_storage.reading.formats.text_cells import MISSING, is_number
from lifestream_storage.reading.messages import no_rows

Record = tuple[int, list[str]]
"""The line on which a row ends, and its cells."""


@dataclass(frozen=True)
class Header:
    separator: str
    names: list[str] | None
    """The header's cells, or None if the file has no header."""
    width: int
    skip: int
    """The lines before the first row of data."""
    sample: list[list[str]]
    """The first rows of data."""
    notes: list[str]


def find_header(label: str, lines: Sequence[str], separators: str) -> Header:
    """The header of a file that begins with `lines`, and has one of these separators."""
    separator, records = _split(lines, separators)
    if not records:
        raise no_rows(label)
    if separator == " ":
        records = _without_comments(records)
    if (" " in separators or lines[-1].startswith('"')) and _has_row_names(records):
        records[0][1].insert(0, "")
    at = _header_index(records)
    line, header = records[at]
    sample = [cells for _, cells in records[at + 1 :]]
    notes = []
    if at:
        above = f"{at} lines" if at > 1 else "the line"
        notes.append(f"{label}: took line {line} as the header, and skipped {above} above it.")
    numeric = [j for j in range(len(header)) if _holds_numbers(sample or [header], j)]
    cells = [header[j] for j in numeric if header[j].lower() not in MISSING]
    if cells and all(map(is_number, cells)):
        if _are_names(cells, [[row[j] for j in numeric if j < len(row)] for row in sample[:5]]):
            notes.append(f"{label}: took the numbers on line {line} as the columns' names.")
        elif at:
            raise InputError(
                f"{label}, line {line}: the rows start here with {len(header)} cells, but line "
                f"{records[at - 1][0]} does not name that many columns. Give the file one header "
                "line with a name for every column."
            )
        else:
            note = f"{label} has no header line, so its columns are named x0, x1 and so on."
            return Header(separator, None, len(header), line - 1, [header, *sample], [note])
    return Header(separator, header, len(header), line, sample, notes)


def _records(lines: Sequence[str], separator: str) -> list[Record]:
    lines = [line.rstrip() for line in lines] if separator == " " else lines
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    records = []
    with suppress(csv.Error):  # Under the wrong separator, a long line is one oversized cell.
        records += [(line, cells) for line, cells in rows if any(cells)]
    return records


def _split(lines: Sequence[str], separators: str) -> tuple[str, list[Record]]:
    """The separator that cuts the most lines into one number of cells, and the rows by it."""
    single = [line.strip() for line in lines if line.strip()]
    if single and not any(separator in single[0] for separator in separators):
        rest = single[1:]
        if all(is_number(cell) or cell.lower() in MISSING for cell in rest):
            return "\t", _records(lines, "\t")  # One column, in which a comma is a decimal mark.
    last = single[-1].split() if single and " " in separators and "\t" not in single[-1] else []
    if len(last) > 1 and all(is_number(cell) and cell[-1] != "," for cell in last):
        return " ", _records(lines, " ")  # Likewise.
    present = [s for s in separators if any(s in line for line in lines)] or separators[:1]
    return max(((s, _records(lines, s)) for s in present), key=lambda way: _regularity(way[1]))


def _regularity(records: Sequence[Record]) -> int:
    return max(Counter(len(cells) for _, cells in records if len(cells) > 1).values(), default=0)


def _without_comments(records: list[Record]) -> list[Record]:
    """Drop the leading lines that start with #, but for a header as `numpy.savetxt` writes it."""
    start = next((i for i, (_, cells) in enumerate(records) if not cells[0].startswith("#")), 0)
    (line, last), first = records[start - 1], records[start][1]
    names = list(filter(None, [last[0].lstrip("#"), *last[1:]]))
    is_header = start and len(names) == len(first) and any(map(is_number, first))
    return [(line, names), *records[start:]] if is_header else records[start:]


def _has_row_names(records: Sequence[Record]) -> bool:
    """Whether each row starts with its own name, for which R writes no cell in the header."""
    header, *rows = (cells for _, cells in records)
    return (
        len({row[0] for row in rows}) == len(rows)
        and not all(map(is_number, header))
        and any(row[-1] for row in rows)
        and all(len(row) == len(header) + 1 for row in rows)
    )


def _header_index(records: Sequence[Record]) -> int:
    """The first row that spans the table, unlike a title or a line of export details."""
    widths = Counter(len(cells) for _, cells in records[len(records) // 2 :])
    width = max(widths, key=lambda w: (widths[w], w))
    body = [cells for _, cells in records if len(cells) == width]
    used = [j for j in range(width) if any(cells[j] for cells in body)]
    for at, (_, cells) in enumerate(records):
        if len(cells) > used[-1]:
            filled = [bool(cells[j]) for j in used]
            if 2 * sum(filled) > len(used) or (len(used) > 1 and all(filled[1:])):
                return at
    return 0


def _holds_numbers(rows: Sequence[list[str]], j: int) -> bool:
    return any(j < len(row) and is_number(row[j]) for row in rows[:20])


def _are_names(cells: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Whether numbers are names: 0, 1, 2 as pandas writes, or a rising axis such as wavelengths."""
    if list(cells) == [str(j) for j in range(len(cells))]:
        return True
    return len(cells) >= 8 and _rises(cells) and not any(map(_rises, rows))


def _rises(cells: Sequence[str]) -> bool:
    try:
        return all(a < b for a, b in pairwise(float(cell.replace(",", ".")) for cell in cells))
    except ValueError:
        return False
