"""What a summary keeps of the rows that it left out for a gross value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lifestream.core.moments import Moments
from lifestream.core.wording import counted

_NAMED = 5


@dataclass(frozen=True)
class GrossValues:
    """How many rows hold one, and where the first few are."""

    rows: int = 0
    cells: tuple[tuple[int, int, int], ...] = ()
    """Each is a shard's number (0 for an array), a row of it and a column."""

    @classmethod
    def of(cls, cells: Sequence[Sequence[int]]) -> GrossValues:
        """From one cell of each such row."""
        first = sorted(map(tuple, cells))[:_NAMED]
        return cls(len(cells), tuple((shard, row, column) for shard, row, column in first))

    def __add__(self, other: GrossValues) -> GrossValues:
        cells = sorted({*self.cells, *other.cells})[:_NAMED]
        return GrossValues(self.rows + other.rows, tuple(cells))

    def notes(
        self,
        columns: Sequence[str],
        place: Callable[[int, int], str] = lambda shard, row: f"row {row}",
        *,
        learned: bool = False,
    ) -> list[str]:
        """What to tell the user. `place` names a shard's row; `learned` says a fit kept them."""
        if not self.rows:
            return []
        cells = [f"{str(columns[c])!r} in {place(shard, row)}" for shard, row, c in self.cells]
        more = "; and others" * (self.rows > len({cell[:2] for cell in self.cells}))
        fate = "With shrinkage 0, the fit takes in" if learned else "Left out"
        return [
            f"{fate} {counted(self.rows, 'row')} with a gross value, far from all others in its "
            f"column: {'; '.join(cells)}{more}."
        ]


@dataclass(frozen=True, eq=False)
class GrossRows:
    """Where the gross rows are, and their moments, so that an exact fit can put them back."""

    values: GrossValues
    moments: Moments | None = None
    """Without any rows that are too large to square."""

    def __add__(self, other: GrossRows) -> GrossRows:
        a, b = self.moments, other.moments
        return GrossRows(self.values + other.values, a + b if a and b else a or b)
