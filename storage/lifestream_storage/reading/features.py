"""A block's features as one array, in which a gap is NaN and a level is its code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lifestream_storage.levels import Levels, level_codes
from lifestream_storage.limits import MAX_LEVELS
from lifestream_storage.reading.columns import Column, Matrix
from lifestream_storage.reading.kinds import OTHER_LEVELS, Use
from lifestream_storage.reading.labels import to_levels
from lifestream_storage.reading.messages import excluding, quote, refusal
from lifestream_storage.reading.source import Block
from lifestream_storage.roles import Roles


class FeatureReader:
    """Reads these columns. Those that are empty, or that the source lacks, are not read."""

    def __init__(self, uses: Mapping[Column, Use], roles: Roles) -> None:
        common = roles.common_levels or {}
        self._common = {
            j: set(common[n]) for j, n in enumerate(roles.features or ()) if n in common
        }
        self._met: dict[int, set[str]] = defaultdict(set)
        self.columns = columns = list(uses)
        self.stored = [column for column in columns if uses[column] != "empty"]
        self._codes: dict[int, dict[float, str]] = {
            j: {} for j, column in enumerate(columns) if uses[column] == "category"
        }
        self._places = [j for j, c in enumerate(columns) if uses[c] == "numbers"]
        numeric = [columns[j] for j in self._places]
        least = 4 if self._codes or not numeric else 2
        self.dtype = np.dtype(f"f{max([least, *(column.field.itemsize for column in numeric)])}")
        self._numbers = Matrix(numeric, self.dtype, roles.missing_values) if numeric else None

    @property
    def levels(self) -> Levels:
        """Those of the blocks so far."""
        return {j: tuple(codes.values()) for j, codes in self._codes.items()}

    def read(self, block: Block) -> NDArray[Any]:
        if self._numbers and len(self._places) == len(self.columns):
            return self._numbers.read(block)
        out = np.full((block.rows, len(self.columns)), np.nan, self.dtype)
        if self._numbers:
            out[:, self._places] = self._numbers.read(block)
        for j in self._codes:
            found = to_levels(self.columns[j].values(block))
            out[:, j] = np.append(self._register(block, j, found.names), np.nan)[found.codes]
        return out

    def _register(self, block: Block, j: int, names: Sequence[str]) -> NDArray[np.float32]:
        known, name = self._codes[j], self.columns[j].name
        self._met[j].update(names)
        if common := self._common.get(j):
            names = [level if level in common else OTHER_LEVELS for level in names]
        codes = level_codes(names)
        for code, level in zip(codes.tolist(), names, strict=True):
            if known.setdefault(code, level) != level:
                raise refusal(
                    f"{block.label}: the levels {quote(level)} and {quote(known[code])} of column "
                    f"{quote(name)} happen to share a code. Rename either."
                )
        if len(self._met[j]) > MAX_LEVELS:
            problem = f"{block.label}: the category {quote(name)} has over {MAX_LEVELS:,} levels. "
            raise refusal(problem, "Group them, or start a new store with ", excluding([name]))
        return codes
