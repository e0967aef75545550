"""Time columns, and the hours, days or months that they fall in."""

from __future__ import annotations

import re
import warnings
import zoneinfo
from datetime import datetime, timedelta
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lifestream_storage.batch import Labels
from lifestream_storage.errors import InputError
from lifestream_storage.messages import Option, joined
from lifestream_storage.reading.columns import Column, Matrix
from lifestream_storage.reading.formats.arrow import plain
from lifestream_storage.reading.formats.text_cells import MISSING
from lifestream_storage.reading.messages import cause, quote, refusal
from lifestream_storage.reading.source import Block, Source

SERIAL = "serial"
"""The format of a spreadsheet's dates: days since 30 December 1899, with any time as a fraction."""
_RECENT_SERIALS = 25_569, 54_789  # 1970 to 2050
_ZONE = r"^(?P<time>.*[0-9mM]) (?P<zone>[A-Z]{3,5})$"
_ISO = "ISO8601"
_UNITS = {"hour": "h", "day": "D", "month": "M"}
_ADVICE = "Write times in ISO 8601, such as 2024-03-01 or 2024-03-01T14:30:00Z."


class TimeReader:
    """Reads a time column, in the format that fits its first block. `known` is tried first."""

    def __init__(self, source: Source, column: Column, known: str | None, is_first: bool) -> None:
        first = source.head([column.field if column.field.constant is None else source.fields[0]])
        known = known or _serial_format(source, column, first, is_first)
        self._column = column
        self._format = _ISO
        self._whole = False
        values = plain(column.values(first))
        self.is_number = column.field.kind == "number"
        if known == SERIAL:
            known = SERIAL if self.is_number else None
        elif not self.is_number and column.field.kind == "text":
            values = self._without_zones(first, values)[0]
            known = known and known.removesuffix(" %Z")
        if known == SERIAL:
            self._format, self.is_number = SERIAL, False
        elif known and column.field.kind in ("number", "text") and _fits(source, values, known):
            self._format, self.is_number = known, False
        elif self.is_number and pa.types.is_string(values.type):
            # Fractions may follow whole numbers, so floats are safer unless they would round.
            self._whole = pc.all(pc.match_substring_regex(values, r"^(-?\d{16,19})?$")).as_py()
        elif self.is_number:
            self._whole = pa.types.is_integer(values.type)
        elif column.field.kind == "text" and not column.field.period:
            self._format = self._find_format(source, values, known)
        elif column.field.kind not in ("time", "text"):
            problem = f"{source.label}: column {quote(column.name)} holds no times or numbers. "
            raise refusal(problem, "Name another with ", Option("time_column"), ".")

    @property
    def format(self) -> str | None:
        """None for ISO 8601, and for a column that holds no text."""
        return None if self._format == _ISO else self._format

    def _find_format(self, source: Source, values: pa.Array, known: str | None) -> str:
        texts = _texts(values)
        if not texts or not np.isnat(_parse(texts[:1], _ISO)[0]):
            return _ISO
        readings = {format_: _parse(texts, format_) for format_ in _formats_like(texts[0])}
        if not readings:
            return known or _ISO  # Reading then names the cell.
        fewest = min(np.isnat(times).sum() for times in readings.values())
        best, *rivals = (f for f, times in readings.items() if np.isnat(times).sum() == fewest)
        if known:  # written another way, but surely with the day and month in the same order
            alike = [f for f in (best, *rivals) if _order(f) == _order(known)]
            best, *rivals = alike or (best, *rivals)
        if any("%m" in rival for rival in rivals):
            raise refusal(
                f"{source.label}: the dates in column {quote(self._column.name)}, such as "
                f"{quote(texts[0])}, are ambiguous: the day or the month may come first. Pass ",
                joined(" or ", [Option("date_format", f) for f in (best, *rivals)]),
            )
        source.note(f"read {quote(self._column.name)} as {best}.")
        return best

    def read(self, block: Block) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """The times, and which of them are missing."""
        if self.is_number and not self._whole:
            numbers = Matrix([self._column], np.float64).read(block)[:, 0]
            return numbers, ~np.isfinite(numbers)
        values = plain(self._column.values(block))
        if self.is_number:
            if not pa.types.is_integer(values.type):
                values = pc.if_else(pc.equal(values, ""), None, values)
            missing = values.is_null().to_numpy(zero_copy_only=False)
            return values.cast(pa.int64()).fill_null(0).to_numpy(), missing
        if self._format == SERIAL:
            days = np.clip(Matrix([self._column], np.float64).read(block)[:, 0], -1e6, 1e6)
            since = np.round(days * 86_400_000).astype("timedelta64[ms]")
            times = _nanoseconds(np.datetime64("1899-12-30") + since)
        elif self._column.field.kind == "time":
            times = _nanoseconds(values.to_numpy(zero_copy_only=False))
        elif frequency := self._column.field.period:
            import pandas as pd

            starts = pd.PeriodIndex(values.to_pylist(), freq=frequency).start_time
            times = _nanoseconds(starts.to_numpy())
        else:
            local, offsets = self._without_zones(block, values)
            times = _parse(local.to_numpy(zero_copy_only=False), self._format) - offsets
        missing = np.isnat(times)
        for row in np.flatnonzero(missing).tolist():
            if values[row].is_valid and not _is_missing(text := str(values[row])):
                raise InputError(
                    f"{block.where(row)}: column {quote(self._column.name)} holds {quote(text)}, "
                    f"which is not a time from 1678 to 2261 in the column's format. {_ADVICE}"
                )
        return times, missing

    def _without_zones(self, block: Block, values: pa.Array) -> tuple[pa.Array, NDArray[Any]]:
        """The times less any zone's name, such as CEST, and how far each is ahead of UTC."""
        values, offsets = values.cast(pa.string()), np.zeros(len(values), "timedelta64[s]")
        parts = pc.extract_regex(values, _ZONE)
        zones = pc.struct_field(parts, "zone")
        for zone in zones.unique().drop_null().to_pylist():
            named = pc.equal(zones, zone).fill_null(False)
            if len(meanings := _zone_offsets().get(zone, set())) > 1:
                row = pc.index(named, True).as_py()
                raise InputError(
                    f"{block.where(row)}: the zone {zone} in column {quote(self._column.name)} is "
                    "ambiguous, as several zones have that name. Write its offset, such as -06:00."
                )
            for offset in meanings:
                offsets[named.to_numpy(zero_copy_only=False)] = offset
                values = pc.if_else(named, pc.struct_field(parts, "time"), values)
        return values, offsets


@cache
def _zone_offsets() -> dict[str, set[timedelta | None]]:
    """What each abbreviation has meant lately, in winter and summer, by the tz database."""
    offsets: dict[str, set[timedelta | None]] = {}
    for zone in map(zoneinfo.ZoneInfo, zoneinfo.available_timezones()):
        for time in (datetime(2024, month, 15, tzinfo=zone) for month in (1, 7)):
            offsets.setdefault(time.tzname() or "", set()).add(time.utcoffset())
    return offsets


def _serial_format(source: Source, column: Column, first: Block, is_first: bool) -> str | None:
    """`SERIAL` if a store's first table has a column named as dates, with recent day numbers."""
    if column.field.kind != "number":
        return None
    numbers, (low, high) = Matrix([column], np.float64).read(first), _RECENT_SERIALS
    if np.isnan(numbers).all() or (numbers < low).any() or (numbers > high).any():
        return None
    if is_first and "date" in column.name.lower().replace("update", ""):
        source.note(f"read {quote(column.name)} as a spreadsheet's serial dates.")
        return SERIAL
    if is_first:
        took = f"took {quote(column.name)} as plain numbers. If they are a spreadsheet's dates, "
        source.note(took, "start a new store with ", Option("date_format", SERIAL))
    return None


def _texts(values: pa.Array) -> list[str]:
    return [t for t in values.unique().cast(pa.string()).to_pylist() if not _is_missing(t)]


def _fits(source: Source, values: pa.Array, format_: str) -> bool:
    """Whether there are times, and all of them are in this format."""
    texts = _texts(values)
    try:
        return bool(texts) and not np.isnat(_parse(texts, format_)).any()
    except (ValueError, re.error) as error:
        problem = f" is not a format such as %d/%m/%Y ({cause(error)})."
        raise refusal(f"{source.label}: ", Option("date_format", format_), problem) from None


def _order(format_: str) -> list[str]:
    return re.findall("%[dm]", format_)


def _formats_like(text: str) -> list[str]:
    """The formats of a whole date that fit this text, with the day or the month first."""
    from pandas.tseries.api import guess_datetime_format

    # pandas guesses no year of two digits and no afternoon hour, and takes May for a long name.
    text, short = re.subn(r"^(\d\d?[/.-]\w+[/.-])(\d\d)\b", r"\g<1>20\2", text)
    text = re.sub(r"(?i)\d+(:\S+) [AP]M", r"1\1 AM", text)
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(text, dayfirst) or "" for dayfirst in (False, True)]
    whole = [f for f in guesses if re.match(r"(?!%m\.).*%d.*%Y", f)]  # 2.1.2024 is in January
    formats = [f.replace("%Y", "%y") if short else f for f in whole]
    return list(dict.fromkeys([*formats, *(f.replace("%B", "%b") for f in formats)]))


def _is_missing(text: str | None) -> bool:
    return text is None or text.strip().lower() in MISSING


def _parse(texts: Any, format_: str) -> NDArray[np.datetime64]:
    import pandas as pd

    times = pd.to_datetime(texts, format=format_, utc=True, errors="coerce")
    return _nanoseconds(times.tz_localize(None).to_numpy())


def _nanoseconds(times: NDArray[np.datetime64]) -> NDArray[np.datetime64]:
    """In nanoseconds, with NaT where NumPy would silently wrap around."""
    inside = (times >= np.datetime64("1678-01-01")) & (times < np.datetime64("2262-01-01"))
    return np.where(inside, times, np.datetime64("NaT", "D")).astype("datetime64[ns]")


def periods(times: NDArray[np.datetime64], period: str) -> Labels:
    """Each time's period in UTC, named as in 2024-03-01T14, 2024-03-01, 2024-W09 or 2024-03."""
    if period == "week":  # NumPy's begin on Thursday, the day that decides a week's ISO year
        weeks = (times.astype("datetime64[D]") + 3).astype("datetime64[W]")
        thursdays, codes = np.unique(weeks, return_inverse=True)
        return Labels(codes.astype(np.int32), tuple(f"{day:%G-W%V}" for day in thursdays.tolist()))
    starts, codes = np.unique(times.astype(f"datetime64[{_UNITS[period]}]"), return_inverse=True)
    return Labels(codes.astype(np.int32), tuple(map(str, starts)))
