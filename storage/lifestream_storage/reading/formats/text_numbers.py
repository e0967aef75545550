"""Text cells as numbers."""

from __future__ import annotations

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lifestream_storage.messages import Message, Option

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
